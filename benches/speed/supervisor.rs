//! What the supervisor itself costs during a run.

use crate::contest::{command, qharden};
use procfs::process::Process;
use std::process::Stdio;
use std::time::Duration;

const SECONDS: u64 = 5;

pub fn measure() {
    println!("the supervisor over {SECONDS} s");
    for (what, line) in
        [("a quiet program", "true"), ("a busy program", "while :; do :; done"), ("an output flood", "yes")]
    {
        let mut command = command(&qharden("run --output 1TiB --cpu-time 1m -- sh -c"));
        let mut child =
            command.arg(format!("{line} & sleep {SECONDS}.5")).stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_secs(SECONDS));
        let process = Process::new(child.id() as i32).unwrap();
        let peak = process.status().unwrap().vmhwm.unwrap() as f64 / 1024.0;
        let on_cpu: u64 =
            process.tasks().unwrap().flatten().map(|task| task.schedstat().unwrap().sum_exec_runtime).sum();
        assert!(child.wait().unwrap().success());
        println!(
            "  beside {what:<15} {peak:9.1} MiB at most, {:.1}% of a core",
            on_cpu as f64 / SECONDS as f64 / 1e7
        );
    }
}
