//! `qharden run` as a command: choosing what to run, exit codes, the report, and refusals.

use crate::fixture::{Fixture, PRELUDE, PYTHON};
use serde_json::json;

crate::cases![
    the_readmes_example_runs,
    the_report_has_every_documented_field,
    arguments_after_the_script_are_the_scripts,
    the_first_line_chooses_the_profile,
    a_named_program_is_granted_but_not_its_folder,
    what_cannot_be_started_has_its_own_exit_codes,
    bad_options_exit_125_and_run_nothing,
    a_hidden_file_argument_gets_a_hint,
    a_host_that_lacks_a_layer_is_refused_by_name,
    a_low_hard_limit_is_reported,
];

fn the_readmes_example_runs(f: &Fixture) {
    let example = include_str!("../../examples/hog.py");
    let ran = f.script(&["--memory", "100MiB"], "hog.py", example);
    ran.stopped_by("memory");
    assert!(ran.stdout.starts_with("I can see: "), "{ran:#?}");
}

fn the_report_has_every_documented_field(f: &Fixture) {
    let ran = f.python(&[], "import time; time.sleep(0.1)");
    let report = &ran.is(0, "ok").report;
    assert_eq!(ran.stderr, "");
    for (key, value) in
        [("schema", json!(1)), ("exit_code", json!(0)), ("signal", json!(null)), ("limit", json!(null))]
    {
        assert_eq!(report.get(key), Some(&value));
    }
    assert!(
        report["usage"]["wall_ms"].as_f64().unwrap() >= 100.0
            && report["usage"]["cpu_ms"].as_f64().unwrap() > 0.0
    );
    assert!(report["usage"]["peak_memory_bytes"].as_u64().unwrap() > 1 << 20);
    assert_eq!(
        (&report["enforced"]["posture"], &report["profile"]["name"]),
        (&json!("hardened"), &json!("python"))
    );
    assert!(report["enforced"]["landlock_abi"].as_u64().unwrap() >= 1);
    assert_eq!(report["profile"]["sha256"].as_str().unwrap().len(), 64);
    assert_eq!(report["profile"], f.python(&[], "").report["profile"]);
    assert_ne!(report["profile"], f.python(&["--memory", "1GiB"], "").report["profile"]);
    serde_json::from_value::<qharden::Report>(report.clone()).unwrap();
}

fn arguments_after_the_script_are_the_scripts(f: &Fixture) {
    f.file("args.py", "import sys; print(sys.argv[1:])");
    f.run(&["args.py", "--memory", "1", "--", "a b", "-h"]).prints("['--memory', '1', '--', 'a b', '-h']\n");
    f.run(&["args.py", "--", "a"]).prints("['--', 'a']\n");
    f.run(&["args.py", "--help"]).prints("['--help']\n");
    f.run(&["--env", "A=b=c", "--", "sh", "-c", "echo $A $0 $1", "--", "--ro"]).prints("b=c -- --ro\n");
}

fn the_first_line_chooses_the_profile(f: &Fixture) {
    for (first_line, code, profile) in [
        ("#!/usr/bin/env python3", "print(1)", "python"),
        ("#!/bin/sh", "echo 1", "shell"),
        ("#!/usr/bin/awk -f", "BEGIN { print 1 }", "default"),
    ] {
        let ran = f.script(&[], "script", &format!("{first_line}\n{code}\n"));
        assert_eq!(ran.prints("1\n").report["profile"]["name"], profile);
    }
    f.script(&[], "notes.txt", "print(1)").is(125, "error").says(&["-p"]);
    f.script(&["-p", "python"], "notes.txt", "print(1)").prints("1\n");
}

fn a_named_program_is_granted_but_not_its_folder(f: &Fixture) {
    f.install("/usr/bin/ls".as_ref(), "ls");
    f.run(&["--", "./ls", &f.path("")]).prints("ls\n");
    f.run(&["ls", &f.path("")]).prints("ls\n");
    f.run(&["--ro", ".", "--", "./ls"]).prints("");
    f.run(&["-p", &f.profile("filesystem.read = ['.']"), "--", "./ls"])
        .is(126, "error")
        .says(&["filesystem.execute"]);
}

fn what_cannot_be_started_has_its_own_exit_codes(f: &Fixture) {
    f.run(&["absent.py"]).is(127, "error").says(&["absent.py"]);
    f.run(&["ls"]).is(127, "error").says(&["put `--` before it"]);
    f.run(&["--", "absent"]).is(127, "error").says(&["PATH"]);
    f.run(&["--", "./absent"]).is(127, "error");
    f.python(&["--interpreter", "/absent/python"], "").is(127, "error");
    f.run(&["--", &f.file("plain", "text")]).is(126, "error");
    f.run(&["--", "/usr"]).is(126, "error");
}

fn bad_options_exit_125_and_run_nothing(f: &Fixture) {
    f.folder("data");
    for (options, fragment) in [
        ("--memory 5MiBs", "did you mean `MiB`"),
        ("--wall-time 10", "needs a unit"),
        ("--processes 0", "out of range"),
        ("--ro dada", "did you mean `data`"),
        ("--rw /", "root is private"),
        ("--ro /tmp", "scratch folder"),
        ("--env UNSET", "not set"),
        ("--posture hardend", "did you mean `hardened`"),
        ("-p pyhton", "did you mean `python`"),
        ("--memroy 1GiB", "--memory"),
        ("--report absent/report.json", "cannot write"),
    ] {
        let ran = f.python(&options.split(' ').collect::<Vec<_>>(), "print('ran')");
        assert_eq!((ran.says(&[fragment]).code, ran.stdout.as_str()), (Some(125), ""), "{options}");
    }
    assert_eq!(f.run(&[]).code, Some(125));
}

fn a_hidden_file_argument_gets_a_hint(f: &Fixture) {
    f.file("notes", "text");
    f.run(&["--", "cat", "notes"]).is(1, "failed").says(&["cannot see `notes`", "--ro"]);
    f.run(&["--ro", "notes", "--", "cat", &f.path("notes")]).prints("text");
}

/// Each layer is taken away by a filter that answers as a host without it does.
fn a_host_that_lacks_a_layer_is_refused_by_name(f: &Fixture) {
    for (number, errno, fragment) in [
        (libc::SYS_landlock_create_ruleset, libc::ENOSYS, "lacks Landlock"),
        (libc::SYS_landlock_restrict_self, libc::EPERM, "apply Landlock"),
        (libc::SYS_clone, libc::EPERM, "user namespaces"),
        (libc::SYS_fsopen, libc::EPERM, "private root"),
        (libc::SYS_seccomp, libc::EINVAL, "lacks seccomp"),
    ] {
        let wrapper = format!(
            "{PRELUDE}
filter = (ctypes.c_uint64 * 4)(0x20, {number} << 32 | 1 << 24 | 0x15, (0x50000 | {errno}) << 32 | 6, 0x7fff0000 << 32 | 6)
libc.prctl(38, 1, 0, 0, 0); call({}, 1, 0, (ctypes.c_uint64 * 2)(4, ctypes.addressof(filter)))
os.execv(sys.argv[1], sys.argv[1:])",
            libc::SYS_seccomp
        );
        let line = ["run", "--posture", "hardened", "--report", "report.json", "--", "echo", "ran"];
        let ran = f.finish(f.command(PYTHON).args(["-c", &wrapper]).arg(&f.binary).args(line));
        assert_eq!(ran.is(125, "error").says(&[fragment]).stdout, "");
    }
}

fn a_low_hard_limit_is_reported(f: &Fixture) {
    let ran =
        f.shell("ulimit -n 100; qharden run --report report.json --open-files 500 -- sh -c 'ulimit -n'");
    assert!(ran.prints("100\n").report["enforced"]["weaker"].to_string().contains("open_files"));
}
