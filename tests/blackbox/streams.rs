//! stdin, stdout and stderr.

use crate::fixture::{Fixture, eventually, processes_marked};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

crate::cases![
    input_and_output_are_live,
    large_and_binary_data_pass_unchanged,
    a_file_on_stdin_is_still_a_file_and_its_rest_stays_unread,
    the_streams_can_be_reopened_by_name,
    merged_streams_keep_their_order,
    a_reader_that_stalls_does_not_stall_the_ceilings,
    a_reader_that_leaves_gives_sigpipe,
    output_that_cannot_be_written_is_an_error,
    closed_streams_are_harmless,
    the_compiler_leaves_stdin_to_the_program: "/usr/bin/cc",
];

fn input_and_output_are_live(f: &Fixture) {
    let script = f.file("echo.py", "for _ in range(3): print(input().upper())");
    let mut child = f.start(f.qharden(&["run", &script]).stdin(Stdio::piped()));
    let mut replies = BufReader::new(child.stdout.take().unwrap()).lines();
    for word in ["one", "two", "three"] {
        writeln!(child.stdin.as_ref().unwrap(), "{word}").unwrap();
        assert_eq!(replies.next().unwrap().unwrap(), word.to_uppercase());
    }
    assert!(child.wait().unwrap().success());
}

fn large_and_binary_data_pass_unchanged(f: &Fixture) {
    let line = "head -c 20000000 /dev/urandom >data; cat data | qharden run --output 1GiB -- cat | cmp - data && echo same";
    f.shell(line).prints("same\n");
}

fn a_file_on_stdin_is_still_a_file_and_its_rest_stays_unread(f: &Fixture) {
    f.file("lines", "one\ntwo\nthree\n");
    f.file("size.py", "import os; print(os.fstat(0).st_size)");
    f.shell("qharden run size.py <lines").prints("14\n");
    f.shell("{ read a; qharden run -- sh -c 'read b; echo $b'; qharden run -- true; cat; } <lines")
        .prints("two\nthree\n");
}

fn the_streams_can_be_reopened_by_name(f: &Fixture) {
    f.file("lines", "one\n");
    for source in ["cat lines |", "<lines"] {
        f.shell(&format!("{source} qharden run -- sh -c 'cat /dev/stdin >/dev/stdout; : >/dev/stderr'"))
            .prints("one\n");
    }
}

fn merged_streams_keep_their_order(f: &Fixture) {
    let ran = f.shell("qharden run -- sh -c 'for i in $(seq 200); do echo o; echo e >&2; done' 2>&1");
    ran.prints(&"o\ne\n".repeat(200));
}

fn a_reader_that_stalls_does_not_stall_the_ceilings(f: &Fixture) {
    let marker = f.path("stalled");
    let line = ["run", "--output", "1GiB", "--wall-time", "60s", "--cpu-time", "300ms", "--", "sh", "-c"];
    let child = f.start(f.qharden(&line).args(["yes & yes >/dev/null; :", &marker]));
    eventually("the program starts", || processes_marked(&marker).len() >= 3);
    eventually("only qharden is left", || processes_marked(&marker).len() == 1);
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(124));
}

fn a_reader_that_leaves_gives_sigpipe(f: &Fixture) {
    f.shell("qharden run --output 1GiB -- yes | head -1; echo ${PIPESTATUS[0]}").prints("y\n141\n");
}

fn output_that_cannot_be_written_is_an_error(f: &Fixture) {
    f.shell("qharden run --report report.json -- echo lost >/dev/full")
        .is(125, "error")
        .says(&["No space left"]);
}

fn closed_streams_are_harmless(f: &Fixture) {
    f.shell("qharden run --report report.json -- sh -c 'cat; echo a; echo b >&2; exit 7' <&- >&- 2>&-")
        .is(7, "failed");
}

fn the_compiler_leaves_stdin_to_the_program(f: &Fixture) {
    f.file("first.c", "#include <stdio.h>\n#include \"/dev/stdin\"\nint main() { putchar(getchar()); }");
    f.shell("echo x | qharden run first.c").prints("x");
}
