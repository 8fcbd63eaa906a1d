//! `env create` beside the real pip and npm, with the same settings and the same index on loopback.

use crate::fixture::Fixture;
use serde_json::json;
use std::collections::BTreeSet;

const INDEX: &str = "http://127.0.0.8/public";
const TOKEN: &str = "bWU6aW5kZXgtcGFzc3dvcmQ=";

/// Shell lines that install afresh, and that print what was installed.
struct Client {
    install: &'static str,
    list: &'static str,
}

const PIP: Client = Client {
    install: "rm -rf real; v/bin/pip -q --disable-pip-version-check --no-cache-dir install -t real -r app/requirements.txt",
    list: "cd real && ls -d lib-*",
};
const NPM: Client = Client {
    install: "rm -rf real .npm; cp -r app real; cd real; npm install --no-audit --no-update-notifier >&2",
    list: "cd real/node_modules && ls lib | xargs",
};

/// Both must ask the same hosts and end with `expected`, which is `None` for a refusal. Returns what qharden said.
#[track_caller]
fn agree(f: &Fixture, client: &Client, variables: &str, expected: Option<&str>) -> String {
    let built = ".local/share/qharden/envs/e/*/";
    let list = client.list.replace("real/", built).replace("real", &format!("{built}lib/*/site-packages"));
    let [real, ours] = [(client.install, client.list), ("qharden env create e app --force", &list)].map(
        |(install, list)| {
            f.file("install.sh", install);
            // Unlike bash, `env` can set a name such as npm_config_//host/:_auth.
            let ran = f.in_world(&format!("env {variables} bash install.sh && {list}"));
            assert_eq!((ran.code == Some(0)).then(|| ran.stdout.trim()), expected, "{install}: {ran:#?}");
            (BTreeSet::from_iter(f.seen("connection")), ran.stderr)
        },
    );
    assert_eq!(ours.0, real.0, "{variables}");
    ours.1
}

fn serve_wheels(f: &Fixture) {
    for version in [1, 2] {
        let info = format!("lib-{version}.dist-info");
        f.file(
            &format!("{info}/METADATA"),
            format!("Metadata-Version: 2.1\nName: lib\nVersion: {version}\n"),
        );
        f.file(&format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
        f.file(&format!("{info}/RECORD"), "");
        let wheel = format!("{}/lib-{version}-py3-none-any.whl", f.folder("served/lib"));
        f.shell(&format!("python3 -m zipfile -c {wheel} {info}")).prints("");
    }
    f.file("app/requirements.txt", "lib");
    f.shell("python3 -m venv v").prints("");
}

pub fn pips_settings_hold_in_a_build(f: &Fixture) {
    serve_wheels(f);
    f.file(".config/pip/pip.conf", format!("[global]\nindex-url = {INDEX}\n[install]\nrequire-hashes = yes"));
    assert!(agree(f, &PIP, "", None).contains("--require-hashes"));

    f.file("pins/old.txt", "-c more.txt");
    f.file("pins/more.txt", "lib<2");
    let pinned = "PIP_REQUIRE_HASHES=0 PIP_CONSTRAINT=pins/old.txt";
    agree(f, &PIP, pinned, Some("lib-1.dist-info"));
    f.in_world(&format!("{pinned} qharden env create e app")).prints("").says(&["nothing has changed"]);
    f.file("pins/more.txt", "lib>1");
    assert_eq!(f.in_world(&format!("{pinned} qharden env create e app")).says(&["--force"]).code, Some(2));
}

pub fn a_build_asks_the_index_that_pip_would(f: &Fixture) {
    serve_wheels(f);
    f.file(".config/pip/pip.conf", "[global]\nextra-index-url = http://127.0.0.9/public");
    f.file(
        "other.conf",
        format!("[global]\npypi-url = {INDEX}\nno-binary = :all:\n[install]\nonly-binary = lib"),
    );
    agree(f, &PIP, "PIP_CONFIG_FILE=other.conf", Some("lib-2.dist-info"));
    assert_eq!(BTreeSet::from_iter(f.seen("connection")), ["connection 127.0.0.8:80".to_owned()].into());

    // With a password, pip only downloads, and would not read this section by itself.
    let private = "http://me:index-password@127.0.0.8/private";
    f.file("other.conf", format!("[install]\nindex-url = {private}\nrequire-hashes = yes"));
    let said = agree(f, &PIP, "PIP_CONFIG_FILE=other.conf", None);
    assert!(said.contains("--require-hashes") && !said.contains("index-password"), "{said}");
}

/// Two versions of `lib`, each with a file that names it, and a script that leaves the file `ran`.
fn serve_tarballs(f: &Fixture, registry: &str) {
    let versions = [("1.0.0", "one"), ("1.1.0", "two")].map(|(version, mark)| {
        let mut package =
            json!({ "name": "lib", "version": version, "scripts": { "postinstall": "touch ran" } });
        f.file(&format!("{mark}/package/package.json"), package.to_string());
        f.file(&format!("{mark}/package/{mark}"), "");
        f.shell(&format!("tar -czf {}/{mark}.tgz -C {mark} package", f.folder("served"))).prints("");
        package["dist"] = json!({ "tarball": format!("{registry}/{mark}.tgz") });
        (version.to_owned(), package)
    });
    let time = json!({ "1.0.0": "2020-01-01T00:00:00Z", "1.1.0": "2022-01-01T00:00:00Z" });
    let versions = serde_json::Map::from_iter(versions);
    f.file(
        "served/lib",
        json!({ "name": "lib", "dist-tags": { "latest": "1.1.0" }, "versions": versions, "time": time })
            .to_string(),
    );
    f.file(
        "app/package.json",
        json!({ "dependencies": { "lib": "1" }, "engines": { "node": "1" } }).to_string(),
    );
    f.file(".npmrc", format!("registry={registry}/"));
}

pub fn npms_settings_hold_in_a_build(f: &Fixture) {
    serve_tarballs(f, INDEX);
    agree(f, &NPM, "", Some("package.json ran two"));
    f.file("app/.npmrc", "ignore-scripts ; a bare name means true");
    assert_eq!(f.in_world("qharden env create e app").says(&["--force"]).code, Some(2));
    agree(f, &NPM, "npm_config_before=2021-01-01", Some("one package.json"));
    f.shell("cp real/package-lock.json app/npm-shrinkwrap.json").prints("");
    f.file("app/package-lock.json", "{}");
    agree(f, &NPM, "", Some("one package.json"));
    assert!(agree(f, &NPM, "NPM_CONFIG_ENGINE_STRICT=true", None).contains("EBADENGINE"));
}

pub fn a_token_in_a_variable_reaches_the_registry_and_nothing_else(f: &Fixture) {
    serve_tarballs(f, "http://127.0.0.8/private");
    agree(f, &NPM, "", None);
    let said = agree(
        f,
        &NPM,
        &format!("npm_config_//127.0.0.8/private/:_auth={TOKEN}"),
        Some("package.json ran two"),
    );
    assert_eq!(
        (said.contains(TOKEN), f.shell(&format!("grep -rl {TOKEN} .local")).stdout.as_str()),
        (false, "")
    );
    agree(f, &NPM, "npm_config_//127.0.0.8/private/:_authToken=MixedCase", None);
    assert_eq!(f.seen("GET")[0], "GET 127.0.0.8/private/lib Bearer MixedCase");
}

pub fn only_an_index_opens_its_own_closed_address(f: &Fixture) {
    let registry = "http://example.wild.test/public";
    serve_tarballs(f, registry);
    f.in_world("qharden env create e app").prints("");

    f.file(".npmrc", format!("registry={INDEX}"));
    f.file(
        "app/package.json",
        json!({ "dependencies": { "lib": format!("{registry}/one.tgz") } }).to_string(),
    );
    assert_eq!(
        f.in_world("qharden env create e app --force").says(&["`192.0.2.1:80`; pass it to --allow"]).code,
        Some(1)
    );
    f.in_world("qharden env create e app --force --allow 192.0.2.1:80").prints("");
}

pub fn a_setting_that_cannot_be_passed_on_is_named(f: &Fixture) {
    f.file("py/requirements.txt", "--no-index");
    f.file("js/package.json", "{}");
    f.file("broken.conf", "index-url = http://me:hidden@127.0.0.8/");
    f.file("all/package.json", r#"{ "workspaces": ["part"] }"#);
    f.file("all/package-lock.json", "{}");
    f.file("all/part/package.json", r#"{ "name": "part" }"#);
    f.file("nosy/package.json", "{}");
    f.file("nosy/.npmrc", "node-options=--title=${KEY}");
    for (variables, folder, cause) in [
        (
            "PIP_PROXY=http://me:hidden@127.0.0.8",
            "py",
            "`proxy`, from the variable PIP_PROXY, cannot be applied",
        ),
        ("PIP_CONFIG_FILE=broken.conf", "py", "pip rejects a file"),
        ("PIP_NO_BINARY=lib PIP_INDEX_URL=http://me:hidden@127.0.0.8", "py", "`no-binary`"),
        ("npm_config_https_proxy=http://me:hidden@127.0.0.8", "js", "`https-proxy`"),
        ("KEY=hidden", "nosy", "nosy/.npmrc, would show install scripts a variable"),
        ("", "all/part", "all/package-lock.json"),
    ] {
        let ran = f.in_world(&format!("{variables} qharden env create e {folder}"));
        assert!(ran.says(&[cause]).code == Some(2) && !ran.stderr.contains("hidden"), "{ran:#?}");
    }
    f.file(
        "js/.npmrc",
        format!("registry={INDEX}\nfund=false\nauto-install-peers=true\nbefore=soon\nhidden0Token"),
    );
    let ran = f.in_world("https_proxy=http://me:hidden@127.0.0.8 qharden env create e js");
    ran.prints("").says(&[
        "`auto-install-peers`",
        "`before`",
        "may hold a secret",
        "`https_proxy` is ignored",
    ]);
    assert!(!ran.stderr.contains("hidden") && !ran.stderr.contains("fund"), "{ran:#?}");
}

pub fn asking_for_settings_runs_nothing_of_the_projects(f: &Fixture) {
    let mark = f.path("mark");
    f.file("app/requirements.txt", "");
    f.file("app/package.json", "{}");
    for name in ["json.py", "pip/__init__.py", "sitecustomize.py"] {
        f.file(&format!("app/{name}"), format!("open('{mark}', 'w')"));
    }
    f.file("app/hook.js", format!("require('fs').writeFileSync('{mark}', '')"));
    f.file("app/.npmrc", "node-options=--require ./hook.js");
    for name in ["python3", "node", "npm"] {
        f.file(&format!("app/bin/{name}"), format!("#!/bin/sh\ntouch {mark}"));
    }
    // The refused settings show that the client was asked, and spare the build.
    let start = "cd app; chmod +x bin/*; export PIP_DRY_RUN=1 npm_config_dry_run=true PYTHONPATH=$PWD NODE_OPTIONS=\"-r $PWD/hook.js\"";
    for arguments in [
        "requirements.txt",
        "requirements.txt --interpreter $PWD/bin/python3",
        "package.json",
        "package.json --interpreter $PWD/bin/node",
    ] {
        f.in_world(&format!("{start}; PATH=$PWD/bin:$PATH qharden env create e {arguments}"))
            .says(&["`dry-run`"]);
        assert!(!std::path::Path::new(&mark).exists(), "{arguments}");
    }
    // Beside the project, as in a larger repository; and where an install script could have put it.
    f.file("app/service/requirements.txt", "");
    f.shell("mkdir -p .local/share/qharden/envs/other && cp -r app/bin .local/share/qharden/envs/other")
        .prints("");
    for interpreter in ["../bin/python3", "~/.local/share/qharden/envs/other/bin/python3"] {
        f.in_world(&format!(
            "{start}; cd service; qharden env create e requirements.txt --interpreter {interpreter}"
        ))
        .says(&["`dry-run`"]);
        assert!(!std::path::Path::new(&mark).exists(), "{interpreter}");
    }
    f.file("app/.npmrc", "node-options${ABSENT?}=--title=${HOME}\nproxy=false");
    let ran = f.in_world("qharden env create e app/package.json");
    assert!(!ran.says(&["would show install scripts a variable"]).stderr.contains("`proxy`"));
}
