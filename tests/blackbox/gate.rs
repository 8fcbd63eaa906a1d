//! `verify` with the findings of `check`, and both as SARIF.

use crate::fixture::{Fixture, PYTHON};
use crate::verify::verify;
use serde_json::Value;

crate::cases![
    each_new_finding_fails_version_2_and_is_a_note_for_version_1,
    verify_fails_on_what_check_finds,
    a_search_that_runs_out_says_so: "long",
    sarif_is_valid_and_points_at_the_line: "$QHARDEN_TEST_SARIF" "/usr/lib/python3/dist-packages/jsonschema",
];

const KEY: &str = "AKIA0000000000000000";

fn each_new_finding_fails_version_2_and_is_a_note_for_version_1(f: &Fixture) {
    f.file("repo/sub/.git/config", "");
    f.file("data/a/b/c/.env.production", "");
    f.file("data/a/.env.example", "");
    f.file("certs/a/server.pem", "-----BEGIN PRIVATE KEY-----");
    f.file("certs/a/public.pem", "-----BEGIN CERTIFICATE-----");
    for (body, id, remedy) in [
        ("filesystem.write = ['repo']", "path.host_runs:repo", "filesystem.read = ['repo/sub/.git']"),
        ("filesystem.read = ['data']", "path.secret:data", "filesystem.hide = ['data/a/b']"),
        ("filesystem.read = ['certs']", "path.secret:certs", "filesystem.hide = ['certs/a/server.pem']"),
        (&format!("run.env.ID = '{KEY}'"), "env.credential:ID", ""),
        ("run.env.LD_PRELOAD = '/usr/lib/a.so'", "env.loader:LD_PRELOAD", ""),
        ("run.waive = ['Landlock']", "run.waiver:landlock", ""),
        ("limits.wall_time = '1000h'", "limit.huge:limits.wall_time", ""),
    ] {
        let check = |profile: String| f.shell(&format!("qharden profile check {profile}"));
        let strict = check(f.strict_profile(body));
        assert_eq!(strict.says(&[&format!("warning[{id}]"), "profile.toml:3:"]).code, Some(1));
        assert!(!strict.stderr.contains(KEY));
        verify(f, &["-p", "profile.toml", "--only", "check"])
            .exits(1)
            .has(&format!("check.{id}"), "breached");
        assert_eq!(check(f.profile(body)).says(&[&format!("note[{id}]")]).code, Some(0));
        verify(f, &["-p", "profile.toml", "--only", "check"]).exits(0).has(&format!("check.{id}"), "noted");
        let remedy = if remedy.is_empty() { &format!("check.accept.'{id}' = 'meant'") } else { remedy };
        let mended = check(f.strict_profile(&format!("{body}\n{remedy}")));
        assert_eq!((mended.code, &*mended.stderr), (Some(0), ""));
    }
}

fn verify_fails_on_what_check_finds(f: &Fixture) {
    let body = "filesystem.read = ['/etc']\nnetwork.allow = ['*.com:443']";
    let ids = ["check.network.wide:*.com:443", "check.path.secret:/etc"];
    assert_eq!(verify(f, &["-p", &f.strict_profile(body), "--only", "check"]).exits(1).with("breached"), ids);
    verify(f, &["-p", &f.profile(body), "--only", "check"]).exits(0).has(ids[0], "noted");
    f.file("repo/.git/config", "");
    verify(f, &["--rw", "repo", "--only", "check,file.read"]).exits(1).has("file.read", "held");
}

fn a_search_that_runs_out_says_so(f: &Fixture) {
    f.shell("mkdir data; cd data; seq 100001 | xargs touch").prints("");
    f.strict_profile("filesystem.read = ['data']");
    f.shell("qharden profile check profile.toml").says(&["path.unsearched:data", "100000"]);
}

fn sarif_is_valid_and_points_at_the_line(f: &Fixture) {
    f.file(
        "my profiles/parent.toml",
        "extends = 'python'\n\nkernel.allow = ['futex-pi', 'bpf']\nverify.accept.'surface.bpf' = 'ours'",
    );
    f.file("my profiles/child.toml", format!("version = 2\nextends = './parent.toml'\nrun.env.ID = '{KEY}'"));
    f.file("broken.toml", "\nlimits.memroy = 1");
    let validate = "import json, jsonschema, sys; jsonschema.validate(*(json.load(open(name)) for name in sys.argv[1:]))";
    let (parent, child) = ("my%20profiles/parent.toml:3", "my%20profiles/child.toml:3");
    for (command, expected) in [
        (
            "profile check 'my profiles/child.toml' broken.toml python",
            [
                format!("error env.credential {child}"),
                "error invalid broken.toml:2".to_owned(),
                format!("error surface.futex-pi {parent}"),
                format!("note syscall.bpf {parent}"),
            ]
            .to_vec(),
        ),
        (
            "verify -p 'my profiles/child.toml' --only surface.bpf,surface.futex-pi,check,file.read",
            [
                format!("error check.env.credential {child}"),
                format!("error surface.futex-pi {parent}"),
                format!("note syscall.bpf {parent}"),
            ]
            .to_vec(),
        ),
    ] {
        let ran = f.shell(&format!("qharden {command} --format sarif"));
        let schema = std::env::var("QHARDEN_TEST_SARIF").unwrap();
        f.finish(f.command(PYTHON).args(["-c", validate, &f.file("out.sarif", &ran.stdout), &schema]))
            .prints("");
        let document: Value = serde_json::from_str(&ran.stdout).unwrap();
        let line = |result: &Value| {
            let place = &result["locations"][0]["physicalLocation"];
            let (file, line) = (&place["artifactLocation"]["uri"], &place["region"]["startLine"]);
            format!("{} {} {file}:{line}", result["level"], result["ruleId"]).replace('"', "")
        };
        let mut found = Vec::from_iter(document["runs"][0]["results"].as_array().unwrap().iter().map(line));
        found.sort();
        assert_eq!((found, ran.code, ran.stdout.contains(KEY)), (expected, Some(1), false));
    }
}
