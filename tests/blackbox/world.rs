//! Runs things beside the resolver and the servers of `world.py`.

use crate::fixture::{Fixture, PYTHON, Ran};

/// The value of `KEY` for [`Fixture::through_proxy`].
pub const KEY: &str = "left-half/right-half";

/// The path at which a server sends these bytes after `HTTP/1.1 `, with the request's `Authorization` for `KEY`.
pub fn path_answering(answer: &str) -> String {
    let digits = format!("HTTP/1.1 {answer}").into_bytes().into_iter().map(|byte| format!("{byte:02x}"));
    format!("/raw/{}", String::from_iter(digits))
}

impl Fixture {
    /// A line of bash, in which `run` is `qharden run` with a report and trust in the world's authority.
    pub fn in_world(&self, line: &str) -> Ran {
        let trust = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"]
            .map(|key| format!("--env {key}=$PWD/ca.pem"));
        let run =
            format!("run() {{ qharden run --report report.json --ro ca.pem {} \"$@\"; }}", trust.join(" "));
        let mut command = self.command(PYTHON);
        command.args([
            &self.file("world.py", include_str!("world.py")),
            "bash",
            "-c",
            &format!("{run}\n{line}"),
        ]);
        self.finish(command.env("PATH", format!("{}:/usr/bin:/bin", self.path(""))))
    }

    /// Sends each text to the proxy of a run with this profile, and returns all that comes back on its connection.
    pub fn through_proxy<const N: usize>(&self, profile: &str, texts: [impl AsRef<str>; N]) -> [String; N] {
        let code = "import json, socket, sys
def answer(text):
    with socket.create_connection(('127.0.0.1', 888)) as proxy:
        proxy.sendall(text.encode())
        return proxy.makefile('rb').read().decode()
print(json.dumps([answer(text) for text in json.load(sys.stdin)]))";
        self.profile(profile);
        self.file("a.py", code);
        self.file(
            "texts.json",
            serde_json::to_vec(&Vec::from_iter(texts.iter().map(AsRef::as_ref))).unwrap(),
        );
        let ran = self.in_world(&format!("KEY={KEY} run -p profile.toml --wall-time 60s a.py < texts.json"));
        serde_json::from_str::<Vec<String>>(&ran.is(0, "ok").stdout).unwrap().try_into().unwrap()
    }

    /// What the world's servers saw of the last command, as lines that start so.
    pub fn seen(&self, start: &str) -> Vec<String> {
        let all = std::fs::read_to_string(self.path("seen.txt")).unwrap();
        all.lines().filter(|line| line.starts_with(start)).map(str::to_owned).collect()
    }
}
