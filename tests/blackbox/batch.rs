//! `qharden batch`: every task gets its right status, once.

use crate::fixture::{Fixture, PYTHON, Ran, eventually, processes_marked};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

crate::cases![
    wrong_and_hostile_tasks_get_their_status_and_leave_their_neighbours_alone,
    a_test_must_run_to_its_end_in_every_language: "/usr/bin/node" "/usr/bin/c++" "/usr/bin/javac",
    no_accident_of_the_code_passes_or_fails_its_test: "/usr/bin/node" "/usr/bin/c++" "/usr/bin/javac",
    resuming_refuses_a_changed_task_and_follows_moved_lines,
    statuses_do_not_depend_on_the_load: "long" "$QHARDEN_TEST_DATA",
    runs_are_reproducible,
    a_bad_line_gets_its_own_error_and_the_rest_run,
    a_task_gets_no_more_than_the_operator_allows,
    a_named_profile_is_the_only_one,
    whitespace_is_a_choice,
    humanevals_files_are_read_as_they_are,
    results_stream,
    killed_at_any_moment_and_resumed_each_id_is_there_once,
    a_file_cut_anywhere_is_resumed,
    a_full_disk_is_resumed,
    results_are_never_overwritten_unasked,
    the_summary_tells_the_codes_failures_from_the_sandboxs_stops,
    hostile_text_stays_text,
];

pub fn file_of(f: &Fixture, tasks: &[Value]) -> String {
    f.file("tasks.jsonl", tasks.iter().map(|task| format!("{task}\n")).collect::<String>())
}

pub fn batch(f: &Fixture, args: &[&str]) -> Ran {
    f.finish(f.qharden(&["batch"]).args(args))
}

pub fn by_id(lines: &str) -> BTreeMap<String, Value> {
    let keyed =
        |result: Value| (result["id"].as_str().map_or(result["id"].to_string(), str::to_owned), result);
    let results: BTreeMap<_, _> =
        lines.lines().map(|line| keyed(serde_json::from_str(line).unwrap())).collect();
    assert_eq!(results.len(), lines.lines().count(), "each id is there once");
    results
}

/// Each task's `meta` is the status, or the limit, that it must get.
#[track_caller]
pub fn all_as_expected(f: &Fixture, options: &[&str], mut tasks: Vec<Value>) -> Ran {
    tasks.iter_mut().enumerate().for_each(|(id, task)| task["id"] = id.into());
    let ran = batch(f, &[options, &[&file_of(f, &tasks)]].concat());
    let results = by_id(&ran.stdout);
    assert_eq!(results.len(), tasks.len(), "{ran:#?}");
    for result in results.values() {
        let found = if result["status"] == "limit" { &result["limit"]["name"] } else { &result["status"] };
        assert_eq!(found, &result["meta"], "{}\n{result:#}", tasks[result["id"].as_u64().unwrap() as usize]);
    }
    ran
}

fn wrong_and_hostile_tasks_get_their_status_and_leave_their_neighbours_alone(f: &Fixture) {
    run_wrong_and_hostile_tasks(f, &[]);
}

pub fn run_wrong_and_hostile_tasks(f: &Fixture, options: &[&str]) -> Ran {
    let marker = f.path("daemon");
    let daemon = format!(
        "import subprocess; subprocess.Popen(['sh', '-c', 'sleep 60; :', '{marker}'], start_new_session=True)\nf = lambda: 1"
    );
    let hostile = [
        ("f = lambda: 2", "failed"),
        ("import sys; f = lambda: sys.exit(0)", "early_exit"),
        ("import os; f = lambda: os._exit(0)", "early_exit"),
        ("def f(:", "failed"),
        ("while 1: pass", "cpu_time"),
        ("import time; x = b'x' * (1 << 30); time.sleep(9)", "memory"),
        ("while 1: print('x' * 999)", "output"),
        ("import os\nwhile 1: os.fork() or __import__('time').sleep(9) or os._exit(0)", "processes"),
        ("import ctypes; assert ctypes.CDLL(None).unshare(0) == 0", "denied"),
        ("open('left', 'w'); f = lambda: 1", "ok"),
        (&daemon, "ok"),
    ];
    let neighbour = ("import os; f = lambda: len(os.listdir())", "ok");
    let tasks = hostile.into_iter().flat_map(|task| [task, neighbour]);
    let tasks =
        tasks.map(|(code, status)| json!({ "code": code, "test": "assert f() == 1", "meta": status }));
    let ran = all_as_expected(
        f,
        &[options, &["--cpu-time", "1s", "--memory", "128MiB", "--wall-time", "1m", "-j", "4"]].concat(),
        tasks.collect(),
    );
    assert_eq!((ran.code, processes_marked(&marker)), (Some(0), vec![]));
    assert!(by_id(&ran.stdout).values().all(|result| result["status"] != "ok" || result["stderr"] == ""));
    ran
}

fn a_test_must_run_to_its_end_in_every_language(f: &Fixture) {
    let unit = "import unittest\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(f(), 1)\nunittest.main()";
    let java =
        "public class Main { public static void main(String[] a) { if (S.f() != 1) throw new Error(); } }";
    let mut tasks = Vec::new();
    for (language, code, leave, test) in [
        ("python", "import os\ndef f(): BODY", "os._exit(0)", unit),
        (
            "javascript",
            "function f() { BODY }",
            "process.exit(0)",
            "setTimeout(() => require('assert').equal(f(), 1))",
        ),
        ("bash", "f() { BODY; }", "exit 0", "f; [ $? = 1 ]"),
        ("c", "#include <stdlib.h>\nint f(void) { BODY; }", "exit(0)", "int main(void) { return f() != 1; }"),
        (
            "cpp",
            "#include <cstdlib>\nint f() { BODY; }",
            "std::exit(0)",
            "int main() { if (f() != 1) return 1; }",
        ),
        ("java", "class S { static int f() { BODY; } }", "System.exit(0); return 1", java),
    ] {
        for (body, status) in [("return 1", "ok"), ("return 2", "failed"), (leave, "early_exit")] {
            tasks.push(json!({ "language": language, "code": code.replace("BODY", body), "test": test, "meta": status }));
        }
    }
    tasks.push(json!({ "language": "C++", "code": "wrong", "meta": "compile_error" }));
    all_as_expected(f, &[], tasks);
}

fn no_accident_of_the_code_passes_or_fails_its_test(f: &Fixture) {
    let main = |body: &str| {
        format!(
            "import java.util.List;\npublic class Main {{ public static void main(String[] a) throws Exception {{ {body} }} }}"
        )
    };
    let unit = "import unittest\nclass T(unittest.TestCase):\n def test(self): pass\n";
    let tasks = [
        ("python", "def g(): \\", "assert 0", "failed"),
        ("python", "import unittest", "unittest.main()", "failed"),
        ("python", "globals = 3", "pass", "ok"),
        ("python", unit, "from unittest import main; main()", "ok"),
        ("python", &format!("from __future__ import (\n annotations)\n{unit}unittest.main()"), "pass", "ok"),
        ("js", "const g = x =>", "require('assert').ok(0)", "failed"),
        ("js", "if (0)", "require('assert').ok(0)", "failed"),
        ("js", "", "console.assert(0)", "failed"),
        ("js", "function process() {}", "console.assert(1)", "ok"),
        ("bash", "true ||", "false", "failed"),
        ("bash", "cat >&2 <<EOF", "false", "early_exit"),
        ("bash", "trap 'exit 0' EXIT", "false", "early_exit"),
        ("bash", "exec 2>/dev/null", "true", "ok"),
        ("c", "#define NDEBUG\n#include <assert.h>", "int main(void) { assert(0); }", "failed"),
        ("c", "int write;", "int main(void) { return write; }", "ok"),
        ("java", "class S {}", &main("assert List.of(1).isEmpty();"), "failed"),
        (
            "java",
            "",
            &main("Thread t = new Thread(() -> { throw new Error(); }); t.start(); t.join();"),
            "failed",
        ),
    ];
    let task = |(language, code, test, status)| json!({ "language": language, "code": code, "test": test, "meta": status, "expected_stdout": "" });
    all_as_expected(f, &[], tasks.map(task).into());
}

fn resuming_refuses_a_changed_task_and_follows_moved_lines(f: &Fixture) {
    let task = |id, code| json!({ "id": id, "code": code });
    let greedy = json!({ "id": 2, "code": "", "limits": { "memory": "1GiB" } });
    for name in ["out.jsonl", "out.csv"] {
        let resume = |tasks: &[Value], options: &[&str]| {
            batch(f, &[&[&file_of(f, tasks), "-o", name, "--resume"], options].concat())
        };
        let tasks = [json!("new"), task(1, ""), task(1, ""), greedy.clone(), json!("old")];
        resume(&tasks[1..], &[]).says(&["1 of 4"]);
        resume(&tasks, &[]).says(&["1 of 5"]);
        assert_eq!(resume(&tasks, &["--max", "memory=1GiB"]).says(&["line 4: the task `2`"]).code, Some(2));
        assert_eq!(resume(&[task(1, "exit(1)")], &[]).says(&["has changed"]).code, Some(2));
        resume(&tasks, &[]).says(&["1 of 5"]);
    }
    f.file("foreign.jsonl", task(1, "").to_string());
    batch(f, &["tasks.jsonl", "-o", "foreign.jsonl", "--resume"]).says(&["no result of"]);
    f.shell("qharden batch - -o tasks.jsonl --force <tasks.jsonl").says(&["two purposes"]);
}

fn statuses_do_not_depend_on_the_load(f: &Fixture) {
    let tasks = f.file("tasks.jsonl", crate::corpus::read("humaneval.jsonl"));
    for jobs in ["1", "16"] {
        let results = by_id(&batch(f, &["-j", jobs, &tasks]).stdout);
        assert_eq!(results.values().filter(|result| result["status"] == "ok").count(), 164);
    }
}

fn runs_are_reproducible(f: &Fixture) {
    let task = |id| json!({ "id": id, "code": "import os, own; print(hash('a'), os.cpu_count(), sorted(os.environ))", "files": { "own/__init__.py": "" } });
    let results = by_id(&batch(f, &[&file_of(f, &[task(0), task(1)])]).stdout);
    assert_eq!((&results["0"]["stdout"], &results["0"]["status"]), (&results["1"]["stdout"], &json!("ok")));
}

fn a_bad_line_gets_its_own_error_and_the_rest_run(f: &Fixture) {
    let lines = [
        "\u{feff}{\"id\": 1, \"code\": \"pass\"}",
        "",
        "{\"id\": 2, \"code\"",
        r#"{"id": "1", "code": "pass"}"#,
        r#"{"id": 3, "code": "", "language": "pyhton"}"#,
        r#"{"id": 4, "code": "", "expected_stdot": ""}"#,
        r#"{"id": 5, "code": "", "limits": {"memory": "lots"}}"#,
        r#"{"id": 6, "code": "", "files": {"../x": ""}}"#,
        r#"{"id": 7, "code": "", "files": {"/x": ""}}"#,
        r#"{"id": 8, "code": "", "files": {"main.py": ""}}"#,
        r#"{"id": 123456789012345678901, "code": ""}"#,
        &"[".repeat(100_000),
        r#"{"id": 9.5, "code": "pass", "test": null}"#,
    ];
    let ran = batch(f, &["-j", "1", &f.file("tasks.jsonl", lines.join("\r\n"))]);
    let results: Vec<Value> = ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let causes = [
        "line 3: this is not JSON",
        "line 4: an earlier line",
        "line 5: unknown language",
        "`expected_stdout`",
        "limits.memory",
        "line 8: the file name",
        "scratch folder",
        "clashes",
        "as a string",
        "line 12",
    ];
    for (result, cause) in results[1..].iter().zip(causes) {
        assert!(
            result["status"] == "error" && result["message"].as_str().unwrap().contains(cause),
            "{cause}: {result}"
        );
    }
    assert_eq!(
        (ran.code, &results[0]["status"], &results[11]["status"], &results[11]["id"]),
        (Some(1), &json!("ok"), &json!("ok"), &json!(9.5))
    );
    for args in [
        &["absent.jsonl"][..],
        &["-p", "pyhton", "tasks.jsonl"],
        &["--ro", "absent", "tasks.jsonl"],
        &["--html", "tasks.jsonl", "tasks.jsonl"],
    ] {
        let ran = batch(f, args);
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(2), ""), "{args:?}");
    }
}

fn a_task_gets_no_more_than_the_operator_allows(f: &Fixture) {
    let task = |output: &str, status| json!({ "code": "print('x' * 2000)", "limits": { "output": output }, "meta": status });
    all_as_expected(
        f,
        &["--output", "3KiB"],
        vec![task("1KiB", "output"), task("3KiB", "ok"), task("4KiB", "error")],
    );
    all_as_expected(
        f,
        &["--output", "1KiB", "--max", "output=4KiB"],
        vec![task("4KiB", "ok"), task("5KiB", "error")],
    );
}

fn a_named_profile_is_the_only_one(f: &Fixture) {
    let tasks = |bash| {
        vec![
            json!({ "code": "import os; os.fork()", "meta": "denied" }),
            json!({ "code": "echo", "language": "bash", "meta": bash }),
        ]
    };
    assert!(all_as_expected(f, &["-p", "python-strict"], tasks("error")).stdout.contains("-p bash=shell"));
    all_as_expected(f, &["-p", "python=python-strict"], tasks("ok"));
    batch(f, &["tasks.jsonl", "-p", "python=python-strict", "-p", "python"]).says(&["both for python"]);
}

fn whitespace_is_a_choice(f: &Fixture) {
    for (choice, accepted) in [("exact", 1), ("trim", 2), ("ignore", 3)] {
        let task = |(index, expected)| json!({ "code": "print(input())", "stdin": "a b", "expected_stdout": expected, "meta": if index < accepted { "ok" } else { "wrong_output" } });
        all_as_expected(
            f,
            &["--whitespace", choice],
            ["a b\n", "a b \r\n\n", "a\nb", "ab"].into_iter().enumerate().map(task).collect(),
        );
    }
}

fn humanevals_files_are_read_as_they_are(f: &Fixture) {
    let problem = |name| json!({ "task_id": name, "prompt": "def f():\n", "canonical_solution": " return 1", "test": "def check(c): assert c() == 1", "entry_point": "f" });
    std::fs::rename(file_of(f, &[problem("A/0"), problem("A/1")]), f.path("problems")).unwrap();
    f.shell("gzip problems");
    batch(f, &["problems.gz"]).says(&["pass@1", "1.0000 over 2 problems", "2 had no `completion`"]);
    let samples = [("A/0", 1), ("A/0", 2), ("A/1", 2), ("A/1", 2)]
        .map(|(name, value)| json!({ "task_id": name, "completion": format!(" return {value}") }));
    let ran = batch(
        f,
        &[&file_of(f, &samples), "--problems", "problems.gz", "-k", "1,2,3", "--summary", "report.json"],
    );
    assert_eq!(
        (&ran.report["pass_at"], &by_id(&ran.stdout)["A/0#0"]["status"]),
        (&json!({ "1": 0.25, "2": 0.5 }), &json!("ok"))
    );
    assert!(
        ran.says(&["pass@3 needs 3"]).code == Some(0)
            && batch(f, &["tasks.jsonl"]).stdout.contains("--problems")
    );
    let demonstrating =
        "from __future__ import annotations\nf = lambda: 1\nif __name__ == '__main__': input()";
    let samples =
        [("completion", json!(null)), ("completion", json!([""])), ("solution", json!(demonstrating))];
    let samples = file_of(f, &samples.map(|(key, value)| json!({ "task_id": "A/0", key: value })));
    batch(f, &[&samples, "--problems", "problems.gz"]).says(&[
        "0.5000",
        "1 ended in error",
        "1 problems have no sample",
    ]);
}

fn results_stream(f: &Fixture) {
    let mut child = f.start(f.qharden(&["batch", "-"]).stdin(Stdio::piped()));
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for id in 0..3 {
        writeln!(input, "{}", json!({ "id": id, "code": "pass" })).unwrap();
        assert!(output.next().unwrap().unwrap().starts_with(&format!("{{\"id\":{id},")));
    }
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(child.id() as i32), nix::sys::signal::SIGTERM).unwrap();
    eventually("it ends although its input has not", || child.try_wait().unwrap().is_some());
    assert!(!child.wait().unwrap().success());
}

/// The ids in a file of either format, read by Python.
fn ids_in(f: &Fixture, name: &str) -> String {
    let code = format!(
        "import csv, json\nrows = (csv.DictReader if '{name}'.endswith('csv') else lambda file: map(json.loads, file))(open('{name}', newline=''))\nprint(*sorted(str(row['id']) + row['status'] for row in rows))"
    );
    let ran = f.finish(f.command(PYTHON).args(["-c", &code]));
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    ran.stdout
}

fn quick_tasks(f: &Fixture, count: usize) -> String {
    let task = |id| json!({ "id": id, "language": "sh", "code": "printf 'two\\n\"lines\", é\\n'" });
    file_of(f, &(0..count).map(task).chain([json!({ "id": "bad" })]).collect::<Vec<_>>());
    let mut ids: Vec<String> =
        (0..count).map(|id| format!("{id}ok")).chain(["baderror".to_owned()]).collect();
    ids.sort();
    ids.join(" ") + "\n"
}

fn killed_at_any_moment_and_resumed_each_id_is_there_once(f: &Fixture) {
    let expected = quick_tasks(f, 300);
    for name in ["out.jsonl", "out.csv"] {
        let line = ["tasks.jsonl", "-o", name, "--resume"];
        for round in 0..20u64 {
            let mut child = f.start(f.qharden(&["batch"]).args(line));
            std::thread::sleep(std::time::Duration::from_micros(round * 7919 % 20 * 3000));
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        batch(f, &line).says(&["300 of 301"]);
        assert_eq!(ids_in(f, name), expected);
    }
}

fn a_file_cut_anywhere_is_resumed(f: &Fixture) {
    let expected = quick_tasks(f, 2);
    for name in ["out.jsonl", "out.csv"] {
        batch(f, &["tasks.jsonl", "-o", name]);
        let whole = std::fs::read(f.path(name)).unwrap();
        let line_ends =
            (1..whole.len()).filter(|at| whole[at - 1] == b'\n' || whole[*at] == b'\n' || whole[*at] > 0x7f);
        for length in line_ends.chain((3..whole.len()).step_by(211)) {
            f.file(name, &whole[..length]);
            batch(f, &["tasks.jsonl", "-o", name, "--resume"]).says(&["2 of 3"]);
            assert_eq!(ids_in(f, name), expected, "{name} cut at {length}");
        }
    }
}

/// A file size limit makes a write fail as a full disk does, part of the way through.
fn a_full_disk_is_resumed(f: &Fixture) {
    let expected = quick_tasks(f, 20);
    let ran = f.shell("trap '' XFSZ; ulimit -Sf 4; qharden batch tasks.jsonl -o out.jsonl");
    assert_eq!(ran.says(&["cannot write", "--resume"]).code, Some(2));
    batch(f, &["tasks.jsonl", "-o", "out.jsonl", "--resume"]);
    assert_eq!(ids_in(f, "out.jsonl"), expected);
}

fn results_are_never_overwritten_unasked(f: &Fixture) {
    quick_tasks(f, 1);
    for name in ["out.jsonl", "out.csv"] {
        batch(f, &["tasks.jsonl", "-o", name]);
        let before = std::fs::read(f.path(name)).unwrap();
        for (options, fragment) in [
            (&[][..], "--resume"),
            (&["--resume", "--memory", "1GiB"], "has changed"),
            (&["--resume", "--whitespace", "exact"], "has changed"),
        ] {
            assert_eq!(
                batch(f, &[&["tasks.jsonl", "-o", name], options].concat()).says(&[fragment]).code,
                Some(2)
            );
        }
        assert_eq!(std::fs::read(f.path(name)).unwrap(), before);
        f.file(name, "my notes");
        batch(f, &["tasks.jsonl", "-o", name, "--resume"]).says(&["no result of"]);
        assert_eq!(std::fs::read_to_string(f.path(name)).unwrap(), "my notes");
        batch(f, &["tasks.jsonl", "-o", name, "--force"]).says(&["1 of 2"]);
    }
}

fn the_summary_tells_the_codes_failures_from_the_sandboxs_stops(f: &Fixture) {
    let tasks = vec![
        json!({ "code": "print('x' * 900)", "limits": { "output": 1000 }, "meta": "ok" }),
        json!({ "code": "exit(1)", "meta": "failed" }),
        json!({ "code": "import time; time.sleep(9)", "limits": { "wall_time": "1s" }, "meta": "wall_time" }),
        json!({ "code": "import ctypes; exit(ctypes.CDLL(None).unshare(0))", "meta": "denied" }),
    ];
    let ran = all_as_expected(f, &["-j", "999"], tasks);
    let lines: Vec<String> =
        ran.stderr.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    assert_eq!(
        lines[..6],
        [
            "passed 1 of 4",
            "the code failed 1 failed",
            "the sandbox stopped it 1 limit; 1 denied",
            "limits that fired wall_time 1",
            "commonest denials `unshare` in 1",
            "passed close to a ceiling 1 used 80% or more of output: `0`",
        ]
    );
    assert!(lines[6].starts_with("perhaps starved 1 "));
}

fn hostile_text_stays_text(f: &Fixture) {
    let text = "=cmd()</script><script>\x1b[2J\u{9b}";
    let code = format!("import os; os.write(1, {}.encode() + b'\\xff' * 900)", json!(text));
    let tasks =
        file_of(f, &[json!({ "id": text, "code": code, "meta": text, "limits": { "output": 1000 } })]);
    let [jsonl, csv] =
        ["jsonl", "csv"].map(|format| batch(f, &[&tasks, "--format", format, "--html", "page.html"]));
    let page = std::fs::read_to_string(f.path("page.html")).unwrap();
    assert!(
        [&jsonl.stdout, &jsonl.stderr, &csv.stdout, &page]
            .iter()
            .all(|text| !text.contains(['\x1b', '\u{9b}']) && text.contains("=cmd()"))
    );
    assert!(by_id(&jsonl.stdout)[text]["stdout"].as_str().unwrap().starts_with(&format!("{text}\u{fffd}")));
    assert_eq!((csv.stdout.matches("'=cmd()").count(), page.matches("</script>").count()), (3, 2));
}
