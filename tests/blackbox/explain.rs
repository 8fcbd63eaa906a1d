//! `run --explain` names what only the program is told.

use crate::fixture::{Fixture, PRELUDE, Ran};

crate::cases![
    a_hidden_path_comes_with_the_line_that_allows_it,
    each_missing_right_is_told_apart,
    a_backstop_and_the_network_are_named,
    routine_probing_is_left_out: "/usr/bin/node" "/usr/bin/cc",
    the_verdict_is_that_of_an_ordinary_run,
];

fn explained(ran: &Ran) -> Vec<String> {
    let all = ran.report["explained"].as_array().unwrap_or_else(|| panic!("{ran:#?}"));
    all.iter().map(|denial| denial["name"].as_str().unwrap().to_owned()).collect()
}

fn a_hidden_path_comes_with_the_line_that_allows_it(f: &Fixture) {
    let (optional, needed) = (f.file("optional", ""), f.file("data/\x1btable", "1"));
    let code = format!(
        "import os\nos.path.exists('{optional}'); os.path.exists('{optional}.absent')\nopen({})",
        serde_json::json!(needed)
    );
    let ran = f.python(&["--explain"], &code);
    assert_eq!(explained(ran.is(1, "failed")), [needed, optional]);
    let line = ran.stderr.lines().find(|line| line.starts_with("qharden: likely cause")).unwrap();
    let entry = line.split_once(" add ").unwrap().1.split_once(" to filesystem.read").unwrap().0;
    f.python(&["-p", &f.profile(&format!("filesystem.read = [{entry}]"))], &code).is(0, "ok");

    f.python(&["--explain"], "open('optional')").says(&["starts in an empty folder"]);
}

fn each_missing_right_is_told_apart(f: &Fixture) {
    let (data, out) = (f.folder("data"), f.folder("out"));
    f.shell("cp /usr/bin/true data/tool");
    for (attempt, fix) in [
        (format!("open('{data}/new', 'w')"), format!("\"{data}\" to filesystem.write")),
        (format!("open('{out}/new', 'w')"), format!("\"{out}\" to filesystem.write")),
        (format!("subprocess.run(['{data}/tool'])"), format!("\"{data}/tool\" to filesystem.execute")),
        (
            "import shutil; shutil.copy('/usr/bin/true', 'x'); subprocess.run(['./x'])".to_owned(),
            "execute_scratch".to_owned(),
        ),
    ] {
        f.python(&["--explain", "--ro", "data"], &format!("{PRELUDE}{attempt}"))
            .says(&["likely cause", &fix]);
    }
}

fn a_backstop_and_the_network_are_named(f: &Fixture) {
    let far_write = "file = open('f', 'wb', 0); file.seek(1 << 30); file.write(b'x')";
    f.python(&["--explain"], far_write).says(&["`file_size`", "EFBIG", "--file-size"]);
    // The run's own network namespace has no route, so nothing is sent.
    let ran = f.python(&["--explain"], "import socket; socket.gethostbyname('name.invalid')");
    assert_eq!(explained(&ran), ["a name lookup"]);
}

fn routine_probing_is_left_out(f: &Fixture) {
    for (name, code) in [
        (
            "a.py",
            "import json, os, subprocess, time; time.localtime(); os.path.expanduser('~root'); subprocess.run(['true']); exit(1)",
        ),
        ("a.js", "process.exit(1)"),
        ("a.sh", "ls -l / | sort > /dev/null; date; exit 1"),
        ("a.c", "int main(void) { return 1; }"),
    ] {
        let ran = f.script(&["--explain"], name, code);
        assert_eq!(explained(ran.is(1, "failed").says(&["refused nothing"])), [""; 0]);
    }
}

fn the_verdict_is_that_of_an_ordinary_run(f: &Fixture) {
    f.python(&["--explain", "--memory", "64MiB"], "import time; x = b'x' * (200 << 20); time.sleep(5)")
        .stopped_by("memory");
    let ran = f.python(&["--explain"], &format!("{PRELUDE}print(libc.unshare(0))"));
    assert_eq!(ran.prints("-1\n").says(&["refused: `unshare`"]).denied("unshare"), 1);
    f.python(&["--explain", "--posture", "bounded"], "").is(125, "error");
}
