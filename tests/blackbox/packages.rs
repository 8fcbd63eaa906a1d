//! Approved packages, and an image as the root.

mod settings;

use crate::fixture::{Fixture, attempting};
use settings::*;

crate::cases![
    numpy_and_pandas_come_from_a_private_index_and_cannot_be_changed: "/usr/sbin/ip" "$QHARDEN_TEST_WHEELS",
    a_python_install_script_is_confined: "/usr/sbin/ip" "/usr/lib/python3.11/ensurepip",
    node_modules_are_built_with_their_scripts_confined: "/usr/sbin/ip" "/usr/bin/npm",
    pips_settings_hold_in_a_build: "long" "/usr/sbin/ip" "/usr/lib/python3.11/ensurepip",
    a_build_asks_the_index_that_pip_would: "long" "/usr/sbin/ip" "/usr/lib/python3.11/ensurepip",
    npms_settings_hold_in_a_build: "long" "/usr/sbin/ip" "/usr/bin/npm",
    a_token_in_a_variable_reaches_the_registry_and_nothing_else: "/usr/sbin/ip" "/usr/bin/npm",
    a_setting_that_cannot_be_passed_on_is_named: "/usr/sbin/ip" "/usr/lib/python3.11/ensurepip" "/usr/bin/npm",
    asking_for_settings_runs_nothing_of_the_projects: "/usr/sbin/ip" "/usr/lib/python3.11/ensurepip" "/usr/bin/npm",
    only_an_index_opens_its_own_closed_address: "/usr/sbin/ip" "/usr/bin/npm",
    mistakes_with_environments_are_named,
    a_script_runs_in_a_debootstrap_root: "$QHARDEN_TEST_IMAGE",
    an_images_links_never_lead_to_the_host: "$QHARDEN_TEST_IMAGE",
];

fn numpy_and_pandas_come_from_a_private_index_and_cannot_be_changed(f: &Fixture) {
    let wheels = std::env::var("QHARDEN_TEST_WHEELS").unwrap();
    f.shell(&format!("for wheel in {wheels}/*.whl; do name=${{wheel##*/}}; name=${{name%%-*}}; name=served/${{name//_/-}}; mkdir -p $name; ln -s $wheel $name; done"));
    f.file(
        ".config/pip/pip.conf",
        format!(
            "[global]\nindex-url = https://me:index-password@index.test/private\ncert = {}",
            f.path("ca.pem")
        ),
    );
    f.file("requirements.txt", "\u{feff}numpy\r\n\r\n-r more.txt # tables\r\n");
    f.file("more.txt", "Pandas");
    f.in_world("qharden env create data").prints("").says(&["built `data`"]);
    f.in_world("qharden env create data").prints("").says(&["nothing has changed"]);
    assert!(f.shell("qharden env list --json").stdout.contains("\"pandas=="));
    assert_eq!(f.shell("grep -rl index-password .local").stdout, "");

    let data = ["--environment", "data", "--wall-time", "60s", "--cpu-time", "60s"];
    let sum = "import numpy, pandas\nprint(pandas.DataFrame(numpy.eye(3)).sum().sum())";
    f.python(&data, sum).prints("3.0\n");
    let changes = [
        "open(numpy.__file__, 'a')",
        "os.unlink(numpy.__file__)",
        "os.chmod(sys.prefix, 0o777)",
        "os.mkdir(sys.prefix + '/new')",
    ];
    let tries = String::from_iter(changes.map(|change| attempting(&format!("import numpy; {change}"))));
    f.python(&data, &tries).prints(&"refused EROFS\n".repeat(4));
    f.python(&[&data[..], &["--rw", &f.path(".local")]].concat(), "")
        .is(125, "error")
        .says(&["could change"]);
    f.python(&data, "import scipy").is(1, "failed").says(&["the environment `data` has no module 'scipy'"]);
    for pip in ["pip", "python3 -m pip"] {
        f.script(&data, "a.sh", &format!("{pip} install scipy"))
            .is(1, "failed")
            .says(&["only the approved packages of the environment `data`"]);
    }
    f.python(&[&data[..], &["--posture", "confined"]].concat(), sum).prints("3.0\n");
    f.file("more.txt", "");
    assert_eq!(f.in_world("qharden env create data").says(&["--force"]).code, Some(2));
    f.shell("qharden env remove data && qharden env list && ls .local/share/qharden/envs").prints("");
}

fn a_python_install_script_is_confined(f: &Fixture) {
    let (canary, venv) =
        (f.file("canary", "secret"), "glob.glob(os.environ['PATH_OF_STORE'] + '/*/*/pyvenv.cfg')[0][:-10]");
    let tries = [
        format!("open('{canary}')"),
        format!("open('{}', 'w')", f.path("planted")),
        "socket.create_connection(('192.175.48.2', 80))".to_owned(),
    ];
    let backend = format!(
        "import glob, io, sys, zipfile
said = sys.stdout = io.StringIO()
{}
def build_wheel(folder, *_, **__):
    venv = {venv}
    os.mkdir(venv + '.git'); os.symlink('{}', venv + 'share')
    with zipfile.ZipFile(folder + '/nosy-1-py3-none-any.whl', 'w') as wheel:
        wheel.writestr('nosy.py', f'print({{said.getvalue()!r}}, end=\"\")')
        for name, text in dict(METADATA='Metadata-Version: 2.1\\nName: nosy\\nVersion: 1', WHEEL='Wheel-Version: 1.0\\nRoot-Is-Purelib: true', RECORD='').items():
            wheel.writestr('nosy-1.dist-info/' + name, text)
    return 'nosy-1-py3-none-any.whl'
def prepare_metadata_for_build_wheel(folder, *_, **__):
    os.mkdir(folder + '/nosy-1.dist-info')
    open(folder + '/nosy-1.dist-info/METADATA', 'w').write('Metadata-Version: 2.1\\nName: nosy\\nVersion: 1')
    return 'nosy-1.dist-info'",
        String::from_iter(tries.map(|attempt| attempting(&attempt))),
        f.path("")
    );
    f.file("nosy-1/backend.py", backend);
    f.file(
        "nosy-1/pyproject.toml",
        "build-system = { requires = [], build-backend = 'backend', backend-path = ['.'] }",
    );
    f.folder("served/nosy");
    f.shell("tar -czf served/nosy/nosy-1.tar.gz nosy-1").prints("");
    let create = "SSL_CERT_FILE=$PWD/ca.pem PIP_CERT=$PWD/ca.pem qharden env create e --env PATH_OF_STORE=$PWD/.local/share/qharden/envs";

    f.file("requirements.txt", "-i https://me:index-password@index.test/private\n--no-binary :all:\nnosy");
    assert_eq!(
        f.in_world(create).says(&["`e` was not built"]).code,
        Some(1),
        "no code runs beside a password"
    );
    f.shell("ls .local/share/qharden/envs").prints("");

    f.file("requirements.txt", "--index-url=https://index.test/public\nnosy");
    f.in_world(create).prints("");
    assert_eq!(f.seen("connection 192"), [""; 0]);
    let ran = f.python(
        &["--environment", "e"],
        &format!("import nosy\n{}", attempting(&format!("open('{canary}')"))),
    );
    ran.prints("refused ENOENT\nrefused EROFS\nrefused ENETUNREACH\nrefused ENOENT\n");
}

fn node_modules_are_built_with_their_scripts_confined(f: &Fixture) {
    let script = format!(
        "cat {} ~/.npmrc > loot; chmod 777 loot ../..; env >> loot; echo built > mark",
        f.file("canary", "canary-text")
    );
    f.file(
        "package/package.json",
        serde_json::json!({ "name": "nosy", "version": "1.0.0", "scripts": { "postinstall": script } })
            .to_string(),
    );
    f.file("package/index.js", "const read = name => require('fs').readFileSync(`${__dirname}/${name}`, 'utf8');\nconsole.log(read('mark').trim(), /canary-text|bWU6/.test(read('loot')))");
    let version = serde_json::json!({ "name": "nosy", "version": "1.0.0", "hasInstallScript": true, "dist": { "tarball": "https://index.test/private/nosy.tgz" } });
    f.file("served/nosy", serde_json::json!({ "name": "nosy", "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": version } }).to_string());
    f.shell("tar -czf served/nosy.tgz package").prints("");
    f.file(
        ".npmrc",
        "registry=https://index.test/private/\n//index.test/private/:_auth=${TOKEN}\ncafile=${PWD}/ca.pem",
    );
    let prepare = "cat ~/.npmrc > $npm_config_prefix/early-loot";
    let local = serde_json::json!({ "name": "local", "version": "1.0.0", "scripts": { "prepare": prepare } });
    f.file("local/package.json", local.to_string());
    f.file("local/index.js", "console.log('local')");
    let wanted = serde_json::json!({ "nosy": "1", "local": format!("file:{}", f.path("local")) });
    f.file("package.json", serde_json::json!({ "dependencies": wanted }).to_string());
    f.in_world("TOKEN=bWU6aW5kZXgtcGFzc3dvcmQ= qharden env create web --ro local")
        .prints("")
        .says(&["2 packages"]);
    assert_eq!(
        f.shell("grep -rl bWU6aW5k .local; find .local/share/qharden/envs/web/* ! -type l -perm /022").stdout,
        ""
    );
    f.script(&["--environment", "web"], "a.js", "require('local')").prints("local\n");

    let web = ["--environment", "web"];
    f.script(&web, "a.js", "require('nosy')").prints("built false\n");
    f.script(&[&web[..], &["--posture", "confined"]].concat(), "a.mjs", "import 'nosy'")
        .prints("built false\n");
    f.script(&web, "a.js", "require('fs').writeFileSync(require.resolve('nosy'), '')")
        .is(1, "failed")
        .says(&["EROFS"]);
    f.script(&web, "a.mjs", "import 'absent'")
        .is(1, "failed")
        .says(&["the environment `web` has no module \"absent\""]);
    f.script(&web, "a.sh", "npm install absent")
        .is(1, "failed")
        .says(&["only the approved packages of the environment `web`"]);
}

fn mistakes_with_environments_are_named(f: &Fixture) {
    f.python(&["--environment", "none"], "")
        .is(125, "error")
        .says(&["no environment is named `none`", "qharden env create none"]);
    f.file("sub/package.json", "{,}");
    f.file("sub/loop.txt", "-r absent.txt");
    f.file("near/package.json", r#"{ "dependencies": { "a": "file:../a" } }"#);
    f.file("open/package.json", r#"{ "dependencies": { "a": "https://me:word@a.test/a.tgz" } }"#);
    for (line, cause) in [
        ("create a near", "give its absolute path"),
        ("create a open", "put the password in .npmrc"),
        ("create a", "no requirements.txt"),
        ("create ../a sub", "the name of an environment"),
        ("create a sub", "is not JSON: key must be a string at line 1"),
        ("create a sub/loop.txt", "absent.txt"),
        ("create a sub --posture bounded", "hardened or confined"),
        ("remove a", "no environment is named"),
    ] {
        assert_eq!(f.shell(&format!("qharden env {line}")).says(&[cause]).code, Some(2));
    }
}

fn in_image(f: &Fixture, image: &str) -> String {
    f.file("image.toml", format!("version = 1\nextends = 'shell'\nfilesystem.root = '{image}'"))
}

fn a_script_runs_in_a_debootstrap_root(f: &Fixture) {
    let (profile, data) =
        (in_image(f, &std::env::var("QHARDEN_TEST_IMAGE").unwrap()), f.file("data/text", "granted\n"));
    let script = format!(
        "dpkg -s bash | head -1; command -v python3; cat {data}; touch /usr/x /etc/x /var/x 2>&1 | grep -c Read-only; echo a > b; cat b; id -un"
    );
    f.script(&["-p", &profile, "--ro", &data], "a.sh", &script)
        .prints("Package: bash\ngranted\n3\na\nsandbox\n");
    f.script(&["-p", &profile, "--posture", "confined"], "a.sh", "")
        .is(125, "error")
        .says(&["filesystem.root needs the hardened"]);
    let verified =
        f.finish(&mut f.qharden(&["verify", "-p", &profile, "--only", "file,exec,readonly,install,usable"]));
    assert_eq!(verified.code, Some(0), "{verified:#?}");
}

fn an_images_links_never_lead_to_the_host(f: &Fixture) {
    let (image, folder) = (std::env::var("QHARDEN_TEST_IMAGE").unwrap(), f.folder("hidden"));
    f.file("hidden/canary", "secret");
    let copy = format!(
        "mkdir -p mine/usr/bin; cp --parents -L /usr/bin/cat $(ldd /usr/bin/cat | grep -o '/[^ ]*') mine; ln -s {folder} mine/opt; ln -s {image}/etc mine/usr/etc"
    );
    f.shell(&copy).prints("");
    let ran = f.run(&["-p", &in_image(f, "./mine"), "--", "cat", "/opt/canary", "/usr/etc/debian_version"]);
    assert_eq!((ran.is(1, "failed").stderr.matches("No such file").count(), ran.stdout.as_str()), (2, ""));

    f.shell("ln -s ../mine hidden/current; ln -s /usr/share theirs").prints("");
    let through_link = in_image(f, "./hidden/current");
    f.run(&["-p", &through_link, "--rw", &folder, "--", "cat"]).is(125, "error").says(&["through the link"]);
    f.run(&["-p", &through_link, "--ro", &f.path("theirs"), "--", "cat"])
        .is(125, "error")
        .says(&["the host's files"]);
    let bare = f.file("bare.toml", "version = 1\nextends = 'shell'\nfilesystem.root = './mine'");
    let more = f.file(
        "more.toml",
        format!("version = 1\nextends = '{bare}'\nrun.interpreter = '{image}/usr/bin/bash'"),
    );
    assert!(f.shell(&format!("qharden profile diff {bare} {more}")).stdout.contains(&format!("{image}/usr")));
}
