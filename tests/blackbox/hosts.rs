//! Hosts that refuse something: qharden works there with no flags, and says what is weaker.

use crate::fixture::{Fixture, PRELUDE};
use crate::verify::{SMALL, verify};
use serde_json::{Value, json};

crate::cases![
    run_learn_and_verify_work_in_docker,
    run_learn_and_verify_work_on_ubuntu,
    run_learn_and_verify_work_with_a_masked_proc,
    run_learn_and_verify_work_under_another_listener,
    run_learn_and_verify_work_in_docker_under_another_listener,
    run_learn_and_verify_work_under_low_hard_limits,
    python_corpus_passes_in_docker: "long" "$QHARDEN_TEST_DATA" "/usr/lib/python3/dist-packages/numpy",
    qharden_runs_inside_qharden,
    the_fallback_is_told_and_can_be_forbidden,
    a_promise_that_cannot_be_kept_is_refused_until_waived,
    without_landlock_and_namespaces_nothing_runs,
    doctor_names_each_gap_and_its_fix,
];

fn all_work(f: &Fixture, posture: &str) {
    let script = f.file("a.py", "import subprocess; subprocess.run(['echo', input()])");
    let input = std::fs::File::open(f.file("input", "hello\n")).unwrap();
    let ran =
        f.finish(f.qharden(&["run", "--open-files", "500", "--report", "report.json", &script]).stdin(input));
    assert_eq!(ran.prints("hello\n").report["enforced"]["posture"], posture);
    assert_ne!(ran.report["enforced"]["weaker"], json!([]));

    let script = f.file("b.py", "import json, sqlite3; print(1)");
    let learned = f.finish(&mut f.qharden(&["learn", "-o", "out.toml", &script]));
    assert_eq!(learned.code, Some(0), "{learned:#?}");
    f.run(&["-p", "out.toml", &script]).prints("1\n");

    let verified = verify(f, &["-p", &f.profile(&format!("{SMALL}open_files = 300"))]);
    assert!(verified.exits(0).with("held").len() > 170, "{:?}", verified.with("masked"));
    if posture == "confined" && !ran.report["enforced"]["weaker"].to_string().contains("listener") {
        let is_about_existence = |id: &&str| {
            ["file.stat", "grant.sibling:", "namespace."].iter().any(|start| id.starts_with(start))
        };
        assert_eq!(verified.with("exposed").into_iter().find(|id| !is_about_existence(id)), None);
    }
}

fn run_learn_and_verify_work_in_docker(f: &Fixture) {
    all_work(f.pretending("docker"), "confined");
}

fn run_learn_and_verify_work_on_ubuntu(f: &Fixture) {
    all_work(f.pretending("ubuntu"), "confined");
}

fn run_learn_and_verify_work_with_a_masked_proc(f: &Fixture) {
    all_work(f.pretending("masked"), "confined");
}

fn run_learn_and_verify_work_under_another_listener(f: &Fixture) {
    all_work(f.pretending("listener"), "hardened");
}

fn run_learn_and_verify_work_in_docker_under_another_listener(f: &Fixture) {
    all_work(f.pretending("listener,docker"), "confined");
}

fn run_learn_and_verify_work_under_low_hard_limits(f: &Fixture) {
    all_work(f.pretending("low_limits"), "hardened");
    let hoard = "import time\nfiles = []\ntry:\n while 1: files.append(open('/dev/null'))\nexcept OSError: time.sleep(5)";
    f.python(&["--open-files", "500"], hoard).says(&["lowered to 254"]).stopped_by("open_files");
}

fn python_corpus_passes_in_docker(f: &Fixture) {
    let python =
        ["humaneval.jsonl", "bigcodebench.jsonl", "runtime-features.jsonl"].map(crate::corpus::read).concat();
    let lines: Vec<&str> = python.lines().filter(|line| line.contains("\"language\": \"python\"")).collect();
    crate::corpus::all_pass(f.pretending("docker"), &lines.join("\n"));
}

fn qharden_runs_inside_qharden(f: &Fixture) {
    let calls = "syscalls.allow = ['seccomp', 'capset', 'landlock_create_ruleset', 'landlock_add_rule', 'landlock_restrict_self', 'openat2', 'prctl']";
    let outer = f.profile(&format!("{calls}\nlimits = {{ processes = 200, open_files = 256 }}"));
    let inner =
        f.run(&["-p", &outer, "--", f.binary.to_str().unwrap(), "run", "--", "sh", "-c", "echo in; ls /"]);
    assert_eq!(inner.says(&["`confined`", "Permission denied"]).stdout, "in\n");
}

fn the_fallback_is_told_and_can_be_forbidden(f: &Fixture) {
    f.pretending("docker");
    let ran = f.run(&["--", "true"]);
    assert_eq!(ran.is(0, "ok").says(&["`confined`", "qharden doctor"]).stderr.lines().count(), 1);
    assert!(ran.report["enforced"]["fallback"].as_str().unwrap().contains("namespaces"));
    assert_eq!(f.run(&["--posture", "confined", "--", "true"]).is(0, "ok").stderr, "");
    for options in [["--posture", "hardened"], ["-p", &f.profile("run.posture = 'hardened'")]] {
        assert_eq!(f.python(&options, "print(1)").is(125, "error").says(&["user namespaces"]).stdout, "");
    }
    f.python(&["-p", &f.profile("run.posture = 'bounded'")], "").is(125, "error").says(&["profile.toml:3"]);
}

fn a_promise_that_cannot_be_kept_is_refused_until_waived(f: &Fixture) {
    f.folder("project/.git");
    for (host, options, promise) in [
        ("docker", &["--rw", "project", "--ro", "project/.git"][..], "nested-grants"),
        ("docker", &["--cpus", "0.5"], "cpus"),
        ("no_landlock", &[], "landlock"),
    ] {
        let refused = f.pretending(host).python(options, "print(1)");
        assert_eq!(refused.is(125, "error").says(&[&format!("--waive {promise}")]).stdout, "");
        let waived = f.python(&[options, &["--waive", promise]].concat(), "print(1)");
        assert!(
            waived.prints("1\n").report["enforced"]["weaker"]
                .to_string()
                .contains(&format!("{promise} (waived)"))
        );
    }
    f.python(&["--waive", "nested"], "").is(125, "error").says(&["nested-grants"]);
}

fn without_landlock_and_namespaces_nothing_runs(f: &Fixture) {
    f.pretending("no_landlock,docker");
    for options in [&[][..], &["--waive", "landlock"], &["--posture", "confined"]] {
        let ran = f.python(options, &format!("{PRELUDE}print('ran')"));
        assert_eq!(ran.is(125, "error").says(&["lacks Landlock", "namespaces"]).stdout, "");
    }
    assert_eq!(f.finish(&mut f.qharden(&["doctor"])).code, Some(1));
}

fn doctor_names_each_gap_and_its_fix(f: &Fixture) {
    let examine = || -> Value {
        serde_json::from_str(&f.finish(&mut f.qharden(&["doctor", "--json"])).stdout).unwrap()
    };
    let check = |diagnosis: &Value, name: &str| {
        diagnosis["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
    };
    let here = examine();
    assert_eq!((&here["posture"], &check(&here, "namespaces")["ok"]), (&json!("hardened"), &json!(true)));
    f.pretending("docker");
    let there = examine();
    assert_eq!((&there["posture"], &check(&there, "namespaces")["ok"]), (&json!("confined"), &json!(false)));
    assert!(check(&there, "namespaces")["fix"].to_string().contains("--security-opt"));
    let text = f.finish(&mut f.qharden(&["doctor"])).stdout;
    assert!(text.contains("posture here is `confined`") && text.contains("weaker: visibility"), "{text}");
    assert!(f.finish(&mut f.qharden(&["doctor", "--apparmor"])).stdout.contains("userns,"));
}
