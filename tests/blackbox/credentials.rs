//! The broker: the upstream gets the secret, and the program does not.

use crate::fixture::Fixture;
use crate::world::{KEY, path_answering};

crate::cases![
    the_openai_client_streams_through_the_broker: "long" "/usr/sbin/ip" "$QHARDEN_TEST_WHEELS",
    the_secret_is_nowhere_in_the_sandbox: "/usr/sbin/ip",
    the_secret_goes_only_where_the_profile_says: "/usr/sbin/ip",
    a_redirect_below_the_upstream_leads_back_through_the_broker: "/usr/sbin/ip",
    no_header_removes_the_secret_or_uncovers_it: "/usr/sbin/ip",
    a_secret_that_is_missing_or_exposed_is_refused,
];

const SECRET: &str = "sk-canary-0123456789";
const PROFILE: &str =
    "[credentials.openai]\nfrom_env = 'OPENAI_API_KEY'\nupstream = 'https://good.test/v1'\nca = './ca.pem'\n";

fn the_openai_client_streams_through_the_broker(f: &Fixture) {
    f.profile(&format!("run.environment = 'ai'\n{PROFILE}methods = ['POST']\npaths = ['/chat', '/go-on']"));
    f.file(
        "requirements.txt",
        format!("--no-index\n-f {}\nopenai", std::env::var("QHARDEN_TEST_WHEELS").unwrap()),
    );
    let code = "import openai
client = openai.OpenAI(max_retries=0)
for chunk in client.chat.completions.create(model='m', messages=[], stream=True):
    print(chunk.choices[0].delta.content)
    client.post('/go-on', cast_to=str)";
    f.file("a.py", code);
    f.in_world(&format!("qharden env create ai && OPENAI_API_KEY={SECRET} run -p profile.toml --wall-time 60s --cpu-time 60s a.py")).prints("one\ntwo\n");
    assert_eq!(
        f.seen("POST good.test/v1/chat"),
        [format!("POST good.test/v1/chat/completions Bearer {SECRET}")]
    );
}

/// The secret is given to it reversed, and is searched for in reversed data.
const SEARCH: &str = r"import ctypes, glob, os, sys, urllib.error, urllib.request
wanted, found = sys.argv[1].encode(), set()
def search(place, data):
    if wanted in data[::-1]: found.add(place)
try: urllib.request.urlopen(urllib.request.Request(os.environ.get('OPENAI_BASE_URL', 'http://good.test') + '/echo', headers={'Range': 'bytes=0-3'}))
except urllib.error.HTTPError as answer:
    search('answer', answer.read() + bytes(answer.headers))
    assert answer.headers.get('Ranged', 'None') == 'None' or 'OPENAI_BASE_URL' not in os.environ
search('environment', b''.join(os.environb.values()))
for place, pattern in [('files', '/etc/*'), ('files', '/tmp/*.key'), ('files', sys.argv[2]), ('proc', '/proc/[0-9]*/environ'), ('proc', '/proc/[0-9]*/cmdline'), ('proc', '/proc/[0-9]*/fd/[3-9]')]:
    for path in filter(os.path.isfile, glob.glob(pattern)):
        try: search(place, open(path, 'rb').read())
        except OSError: pass
for line in open('/proc/self/maps').readlines():
    start, end = (int(word, 16) for word in line.split()[0].split('-'))
    if line.split()[1].startswith('rw'):
        try:
            with open('/proc/self/mem', 'rb', 0) as memory:
                memory.seek(start); search('memory', memory.read(end - start))
        except OSError: pass
print(sorted(found), os.environ['OPENAI_API_KEY'][:8])";

fn the_secret_is_nowhere_in_the_sandbox(f: &Fixture) {
    f.file("a.py", SEARCH);
    let arguments = format!(
        "a.py {} {}",
        String::from_iter(SECRET.chars().rev()),
        f.file("the.key", format!("\u{feff}{SECRET}\r\n"))
    );
    f.in_world(&format!("OPENAI_API_KEY={SECRET} python3 {arguments}"))
        .prints("['environment', 'files', 'memory', 'proc'] sk-canar\n");
    for (source, variable) in [("from_env = 'OPENAI_API_KEY'", SECRET), ("from_file = './the.key'", "")] {
        f.profile(&PROFILE.replace("from_env = 'OPENAI_API_KEY'", source));
        let ran = f.in_world(&format!("OPENAI_API_KEY={variable} run -p profile.toml {arguments}"));
        assert!(!format!("{:?}", ran.prints("[] qharden-\n")).contains(SECRET));
        assert_eq!(f.seen("GET"), [format!("GET good.test/v1/echo Bearer {SECRET}")]);
    }
}

fn the_secret_goes_only_where_the_profile_says(f: &Fixture) {
    let code = "import os, sys, urllib.error, urllib.request
for method, path in (word.split(':') for word in sys.argv[1:]):
    try: print(urllib.request.urlopen(urllib.request.Request(os.environ['OPENAI_BASE_URL'] + path, method=method)).status)
    except urllib.error.HTTPError as answer: print(answer.status)";
    f.file("a.py", code);
    let run =
        |requests: &str| f.in_world(&format!("OPENAI_API_KEY={SECRET} run -p profile.toml a.py {requests}"));
    f.profile(&format!("network.allow = ['other.test:443']\n{PROFILE}methods = ['get']\npaths = ['/to/']"));
    let ran = run("GET:/to/https/other.test DELETE:/to/x GET:/tokens GET:/to/../keys GET:/to/%2e%2e/keys");
    assert_eq!(ran.prints("200\n403\n403\n403\n403\n").denied("openai"), 4);
    assert_eq!(
        f.seen("GET"),
        [&format!("GET good.test/v1/to/https/other.test Bearer {SECRET}"), "GET other.test/ None"]
    );
    for untrusted in [PROFILE.replace("good.test", "misnamed.test"), PROFILE.replace("ca = './ca.pem'", "")] {
        f.profile(&untrusted);
        run("GET:/").prints("502\n");
        assert_eq!((f.seen("connection").len(), f.seen("GET").len()), (1, 0));
    }
}

fn a_redirect_below_the_upstream_leads_back_through_the_broker(f: &Fixture) {
    let code = "import os, sys, urllib.error, urllib.parse, urllib.request
for place in sys.argv[1:]:
    try: print(urllib.request.urlopen(os.environ['OPENAI_BASE_URL'] + '/moved/' + urllib.parse.quote(place, '')).status)
    except urllib.error.HTTPError as answer: print(answer.status)";
    f.file("a.py", code);
    f.profile(&format!("network.allow = ['good.test:443']\n{PROFILE}paths = ['/moved', '/new']"));
    let places = "https://good.test/v1/new/1 /v1/new/2 /v1/keys /openai/new/3";
    f.in_world(&format!("OPENAI_API_KEY={SECRET} run -p profile.toml a.py {places}"))
        .prints("200\n200\n403\n200\n");
    let followed = Vec::from_iter(f.seen("GET").into_iter().filter(|line| !line.contains("/moved/")));
    let signed = |number| format!("GET good.test/v1/new/{number} Bearer {SECRET}");
    assert_eq!(followed, [signed(1), signed(2), "GET good.test/openai/new/3 None".to_owned()]);
}

fn no_header_removes_the_secret_or_uncovers_it(f: &Fixture) {
    let paths = [
        "/head".to_owned(),
        path_answering(
            "200 OK\r\nConnection: content-encoding\r\nContent-Encoding: gzip\r\nContent-Length: 0\r\n\r\n",
        ),
        path_answering(
            "103 Hints\r\nEcho: KEY\r\n\r\nHTTP/1.1 302 Found\r\nLocation: /v1/KEY/..\r\nContent-Length: 0\r\n\r\n",
        ),
    ];
    let asked = paths.map(|path| {
        format!("GET /openai{path} HTTP/1.1\r\nConnection: close, authorization, accept-encoding\r\n\r\n")
    });
    let [named, packed, echoed] = f.through_proxy(&PROFILE.replace("OPENAI_API_KEY", "KEY"), asked);
    assert_eq!(f.seen("GET good.test/v1/head"), [format!("GET good.test/v1/head Bearer {KEY}")]);
    assert!(named.contains("\nAccept-Encoding: identity\n"), "{named}");
    assert!(packed.starts_with("HTTP/1.1 502"), "{packed}");
    assert!(echoed.contains("Echo: Bearer ***") && !echoed.contains("half"), "{echoed}");
}

fn a_secret_that_is_missing_or_exposed_is_refused(f: &Fixture) {
    f.file("a.py", "print(1)");
    f.file("data/the.key", SECRET);
    for (source, line, cause) in [
        ("from_env = 'KEY'", "qharden run", "`KEY`, which is not set"),
        ("from_env = 'KEY'", "KEY= qharden run", "which is empty"),
        (
            "from_env = 'KEY'",
            &format!("KEY={SECRET} COPY={SECRET} qharden run --env COPY"),
            "would show the program the secret",
        ),
        ("from_env = 'sk_0123456789abcdefghij'", "qharden run", "the variable that `from_env` names"),
        ("from_env = 'KEY'\nheader = 'Upgrade: {secret}'", "qharden run", "a header is"),
        ("from_env = 'KEY'", "qharden run --allow 127.0.0.1:888", "the proxy's own address"),
        ("from_file = './none.key'", "qharden run", "cannot be read"),
        ("from_file = './data/the.key'", "qharden run --ro data", "which the program can see"),
    ] {
        f.profile(&format!("[credentials.api]\n{source}\nupstream = 'https://good.test'"));
        let ran = f.shell(&format!("{line} --report report.json -p profile.toml a.py"));
        assert!(
            ran.is(125, "error").says(&[cause]).stdout.is_empty() && !format!("{ran:?}").contains(SECRET)
        );
    }
    f.file("sh.toml", "version = 1\nextends = 'shell'\nfilesystem.read = ['./data']");
    let ran = f.shell("echo | qharden batch -p python=profile.toml -p shell=sh.toml -");
    assert_eq!(ran.says(&["which the program can see"]).code, Some(2));
}
