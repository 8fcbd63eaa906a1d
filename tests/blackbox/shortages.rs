//! The host's trouble is no result of a task.

use crate::batch::{batch, by_id, file_of};
use crate::fixture::{Fixture, Ran, eventually};
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;

crate::cases![
    few_descriptors_or_processes_mean_fewer_at_once,
    a_task_that_a_shortage_has_hit_runs_again: "/usr/bin/strace",
    a_passing_refusal_of_namespaces_does_not_last: "/usr/bin/strace",
    errors_and_starved_results_can_be_run_again,
    a_signal_ends_qharden_while_nobody_reads,
    a_full_results_disk_is_named,
];

fn sleepers(f: &Fixture, count: usize) {
    let code = "for n in 1 2 3 4 5 6; do sleep 0.05 & done; wait";
    file_of(f, &Vec::from_iter((0..count).map(|id| json!({ "id": id, "language": "sh", "code": code }))));
}

#[track_caller]
fn all_ok(ran: &Ran, count: usize) -> Vec<Value> {
    let results = Vec::from_iter(by_id(&ran.stdout).into_values());
    assert_eq!(
        results.iter().filter(|result| result["status"] == "ok" && result["stderr"] == "").count(),
        count,
        "{ran:#?}"
    );
    results
}

fn few_descriptors_or_processes_mean_fewer_at_once(f: &Fixture) {
    sleepers(f, 40);
    // In a user namespace, so that the processes of other tests do not count.
    for (limit, cause) in [("-n 128", "`ulimit -n` is 128"), ("-u 100", "`ulimit -u` is 100")] {
        let apart = if f.user == crate::fixture::User::Root { "" } else { "unshare -c" };
        let line = format!(
            "{apart} bash -c 'ulimit {limit}; exec qharden batch -q -j 64 -p shell --processes 16 tasks.jsonl'"
        );
        all_ok(f.shell(&line).says(&["at once and not 64", cause]), 40);
    }
}

/// The calls of each thread and each process are counted apart.
fn with_faults(f: &Fixture, fault: &str) -> Ran {
    let call = fault.split(':').next().unwrap();
    f.shell(&format!(
        "strace -f -o /dev/null -e trace={call} -e inject={fault} qharden batch -q -j 1 tasks.jsonl"
    ))
}

fn a_task_that_a_shortage_has_hit_runs_again(f: &Fixture) {
    file_of(f, &Vec::from_iter((0..4).map(|id| json!({ "id": id, "code": "" }))));
    for fault in ["socketpair:error=EMFILE:when=2..3", "pidfd_open:error=ENOMEM:when=2"] {
        let ran = with_faults(f, fault);
        all_ok(ran.says(&["run again"]), 4);
        assert!(!ran.stderr.contains("namespaces"), "{ran:#?}");
    }
}

fn a_passing_refusal_of_namespaces_does_not_last(f: &Fixture) {
    let postures = |fault: &str| {
        file_of(f, &Vec::from_iter((0..3).map(|id| json!({ "id": id, "language": "sh", "code": "" }))));
        let results = all_ok(&with_faults(f, fault), 3);
        Vec::from_iter(
            results.iter().map(|result| result["enforced"]["posture"].as_str().unwrap().to_owned()),
        )
    };
    // Only the spawner calls `clone` more than twice.
    assert_eq!(postures("clone:error=EPERM:when=3"), ["hardened"; 3]);
    assert_eq!(postures("clone:error=EPERM:when=3..4"), ["hardened"; 3]);
    // Refused from the start, and then no longer.
    let script = "echo 0 > /proc/sys/user/max_user_namespaces
        task() { echo '{\"id\": '$1', \"code\": \"\"}' >&${COPROC[1]}; head -n 1 <&3; }
        coproc qharden batch -q -j 1 -; exec 3<&${COPROC[0]}
        task 0; echo 999 > /proc/sys/user/max_user_namespaces; sleep 1.1; task 1; task 2; kill $COPROC_PID";
    if f.user == crate::fixture::User::Ordinary {
        // The setting is that of a user namespace of the test's own.
        let ran = f.shell(&format!("unshare -r bash {}", f.file("script", script)));
        let results = all_ok(&ran, 3);
        assert_eq!(
            Vec::from_iter(results.iter().map(|result| &result["enforced"]["posture"])),
            ["confined", "hardened", "hardened"]
        );
    }
}

fn errors_and_starved_results_can_be_run_again(f: &Fixture) {
    let gate = f.folder("gate");
    let waits = format!("import os, time\nos.listdir('{gate}') or time.sleep(60)");
    let tasks = [
        json!({ "id": "good", "code": "import os; print(os.urandom(8).hex())" }),
        json!({ "id": "slow", "code": waits, "limits": { "wall_time": "3s" } }),
        json!({ "id": "greedy", "code": "", "limits": { "memory": "1GiB" } }),
    ];
    file_of(f, &tasks);
    let names = ["out.jsonl", "out.csv"];
    let run = |name: &str, more: &[&str]| {
        batch(f, &[&["tasks.jsonl", "--ro", "gate", "-j", "999", "-o", name], more].concat())
    };
    names.iter().for_each(|name| _ = run(name, &[]).says(&["1 of 3", "--retry starved"]));
    f.file("gate/open", "");
    for name in names {
        let good = || f.shell(&format!("grep good {name}")).stdout;
        let before = good();
        run(name, &["--resume"]).says(&["1 of 3"]);
        f.shell(&format!(
            "head -n 1 tasks.jsonl | qharden batch - --ro gate -o {name} --resume --retry starved"
        ))
        .says(&["1 earlier results stay", "1 of 3"]);
        run(name, &["--resume", "--retry", "starved"]).says(&["2 of 3"]);
        let ran = run(name, &["--resume", "--retry", "error,starved", "--max", "memory=1GiB"]);
        assert_eq!((ran.says(&["3 of 3"]).code, good()), (Some(0), before));
        f.shell(&format!("grep -c -e slow -e greedy {name}")).prints("2\n");
    }
}

fn a_signal_ends_qharden_while_nobody_reads(f: &Fixture) {
    file_of(f, &Vec::from_iter((0..8).map(|id| json!({ "id": id, "code": "print(200000 * 'x')" }))));
    f.file("a.py", "import time; print(500000 * 'x'); time.sleep(9)");
    let (batch, run) = (["batch", "tasks.jsonl"], ["run", "a.py"]);
    for (args, signal) in
        [(batch, Signal::SIGTERM), (batch, Signal::SIGINT), (batch, Signal::SIGHUP), (run, Signal::SIGTERM)]
    {
        let (_unread, pipe) = std::io::pipe().unwrap();
        let mut command = f.command("env");
        command.arg("--default-signal").arg(&f.binary).args(args);
        let mut child = f.start(command.stdout(pipe.try_clone().unwrap()).stderr(pipe.try_clone().unwrap()));
        let mut writable = [nix::poll::PollFd::new(pipe.as_fd(), nix::poll::PollFlags::POLLOUT)];
        eventually("the pipe is full", || nix::poll::poll(&mut writable, 0u8) == Ok(0));
        kill(nix::unistd::Pid::from_raw(child.id() as i32), signal).unwrap();
        eventually("it ends", || child.try_wait().unwrap().is_some());
        assert_eq!(child.wait().unwrap().signal(), Some(signal as i32));
    }
}

fn a_full_results_disk_is_named(f: &Fixture) {
    sleepers(f, 16);
    assert_eq!(
        batch(f, &["tasks.jsonl", "-j", "16", "-o", "/dev/full"]).says(&["No space left"]).code,
        Some(2)
    );
}
