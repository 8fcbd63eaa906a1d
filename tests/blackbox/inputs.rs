//! What people really type and save works, or the message names why not.

use crate::fixture::{Fixture, PYTHON};

crate::cases![
    an_interpreter_can_be_named_in_any_way,
    an_extension_can_be_in_capitals: "/usr/bin/javac" "/usr/bin/node",
    a_scripts_encoding_is_named,
    a_host_that_forbids_clone3_runs_all_the_same,
    a_kernel_that_counts_all_of_a_users_processes_is_allowed_for: "/usr/bin/setarch",
];

fn an_interpreter_can_be_named_in_any_way(f: &Fixture) {
    f.finish(f.command(PYTHON).args(["-m", "venv", "--without-pip", "venv"])).prints("");
    f.file("src/a.py", "import sys; print(sys.prefix)");
    f.file("src/own.toml", "extends = 'python'\nrun.interpreter = '../venv/bin/python'");
    for (posture, words) in ["hardened", "confined"].into_iter().flat_map(|posture| {
        [
            "--interpreter ../venv a.py",
            "--interpreter ../src/../venv/bin/python a.py",
            "-p own.toml a.py",
            "--interpreter ../venv -- python - < a.py",
            "--interpreter ../venv -- ../venv/bin/python - < a.py",
        ]
        .map(|words| (posture, words))
    }) {
        f.shell(&format!("cd src && qharden run --posture {posture} {words}"))
            .prints(&format!("{}\n", f.path("venv")));
    }
}

fn an_extension_can_be_in_capitals(f: &Fixture) {
    let java = "public class Main { public static void main(String[] a) { System.out.println(1); } }";
    f.script(&[], "Main.JAVA", java).prints("1\n");
    f.script(&[], "a.MJS", "import fs from 'fs'; console.log(1)").prints("1\n");
}

fn a_scripts_encoding_is_named(f: &Fixture) {
    f.script(&[], "a.sh", "if true; then\r\n echo a\r\nfi\r\n").is(2, "failed").says(&["CRLF"]);
    f.script(&[], "a.sh", "\u{feff}echo a\necho b\n").is(0, "ok").says(&["byte order mark"]);
    assert_eq!(f.script(&[], "a.py", "\u{feff}print(1)\r\n").prints("1\n").stderr, "");
    let wide = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    f.run(&[&f.file("a.py", wide("\u{feff}print(1)"))]).says(&["UTF-16"]);
    for start in ["", "\u{feff}"] {
        f.file("tasks.jsonl", wide(&format!("{start}{{\"id\": 1, \"code\": \"\"}}\r\n")));
        for line in ["batch tasks.jsonl", "learn -o out.toml --tasks tasks.jsonl"] {
            assert_eq!(f.shell(&format!("qharden {line}")).says(&["UTF-16"]).code, Some(2));
        }
    }
    f.file("tasks.jsonl", r#"{"id": 1, "language": "sh", "code": "true\r\n"}"#);
    assert!(f.shell("qharden batch tasks.jsonl").stdout.contains("CRLF"));
}

fn a_host_that_forbids_clone3_runs_all_the_same(f: &Fixture) {
    f.pretending("old_docker")
        .python(&[], "import threading; threading.Thread(target=print).start()")
        .prints("\n");
}

/// As before Linux 5.14.
fn a_kernel_that_counts_all_of_a_users_processes_is_allowed_for(f: &Fixture) {
    let ran = f.shell("setarch --uname-2.6 qharden run --report report.json -- bash -c 'ulimit -u'");
    assert!(ran.stdout.trim().parse::<u64>().unwrap() > 1024, "{ran:#?}");
    assert!(ran.report["enforced"]["weaker"].to_string().contains("before Linux 5.14"));
}
