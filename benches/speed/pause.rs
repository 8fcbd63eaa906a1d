//! Pausing and resuming workspaces whose commands are busy.

use crate::contest::median;
use procfs::process::Process;
use qharden::{Job, Limit, Policy, Sandbox, Workspace};
use std::time::{Duration, Instant};

const PAUSED: usize = 100;
const BUSY: &str = "touch started; while :; do :; done & while :; do :; done";

/// Of this process and all below it.
fn nanoseconds_on_cpu(pid: i32) -> u64 {
    let of_task = |task: procfs::process::Task| {
        let below: u64 =
            task.children().unwrap().into_iter().map(|child| nanoseconds_on_cpu(child as i32)).sum();
        below
            + if task.tid == std::process::id() as i32 {
                0
            } else {
                task.schedstat().unwrap().sum_exec_runtime
            }
    };
    Process::new(pid).unwrap().tasks().unwrap().flatten().map(of_task).sum()
}

pub fn measure() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    getrlimit(RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(RLIMIT_NOFILE, most, most)).unwrap();
    let mut policy = Policy::load("default").unwrap();
    let sandbox = Sandbox::new(policy.set_limit(Limit::CpuTime, "1m").unwrap()).unwrap();
    let workspaces = Vec::from_iter((0..PAUSED).map(|_| sandbox.workspace().unwrap()));
    std::thread::scope(|scope| {
        for workspace in &workspaces {
            scope.spawn(|| workspace.run(&Job::command("sh").args(["-c", BUSY])).unwrap());
            while workspace.get("started").is_err() {
                std::thread::sleep(Duration::from_millis(1));
            }
            workspace.pause().unwrap();
        }
        let timed = |action: fn(&Workspace) -> Result<(), qharden::Error>, workspace| {
            std::thread::sleep(Duration::from_millis(5));
            let start = Instant::now();
            action(workspace).map(|()| start.elapsed().as_secs_f64() * 1000.0).unwrap()
        };
        let turns = workspaces
            .iter()
            .map(|workspace| (timed(Workspace::resume, workspace), timed(Workspace::pause, workspace)));
        let (resumes, pauses): (Vec<_>, Vec<_>) = turns.unzip();
        println!("a workspace with two busy processes ({PAUSED} times)");
        for (name, times) in [("pause", pauses), ("resume", resumes)] {
            let worst = times.iter().copied().fold(0.0, f64::max);
            println!("  {name:<22} {:9.2} ms, and at worst {worst:.2}", median(times));
        }
        std::thread::sleep(Duration::from_millis(100));
        let before = nanoseconds_on_cpu(std::process::id() as i32);
        std::thread::sleep(Duration::from_secs(5));
        let used = nanoseconds_on_cpu(std::process::id() as i32) - before;
        println!("  {PAUSED} paused, over 5 s   {:9.2} ms of processor time", used as f64 / 1e6);
        workspaces.iter().for_each(Workspace::close);
    });
}
