//! Cold start beside bubblewrap and no sandbox, and what the supervisor itself costs.
//!
//! Run with `cargo bench`. The commands take turns, so that drift in the machine hits all alike.

use procfs::process::Process;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const QHARDEN: &str = env!("CARGO_BIN_EXE_qharden");
const BWRAP: &str = "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
                     --proc /proc --dev /dev --tmpfs /tmp";
const ROUNDS: usize = 500;

fn time(words: &[&str]) -> Option<Duration> {
    let start = Instant::now();
    let status = Command::new(words[0]).args(&words[1..]).env_clear().stdin(Stdio::null()).status().ok()?;
    assert!(status.success(), "{words:?} failed");
    Some(start.elapsed())
}

fn compare(qharden: &str, program: &str) {
    let runners = [
        ("no sandbox", vec![]),
        ("qharden", vec![qharden, "run", "--"]),
        ("bubblewrap", BWRAP.split(' ').collect()),
    ];
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for ((_, prefix), samples) in runners.iter().zip(&mut samples) {
            samples.extend(time(&prefix.iter().copied().chain(program.split(' ')).collect::<Vec<_>>()));
        }
    }
    let medians = samples.map(|mut samples| {
        samples.sort();
        samples.get(samples.len() / 2).map(|median| median.as_secs_f64() * 1000.0)
    });
    println!("{program} (median of {ROUNDS})");
    for ((name, _), median) in runners.iter().zip(medians) {
        let ratio = median.zip(medians[2]).map(|(own, peer)| format!("  {:.2} of bubblewrap", own / peer));
        match median {
            Some(median) => println!("  {name:<11} {median:6.2} ms{}", ratio.unwrap_or_default()),
            None => println!("  {name:<11} not installed"),
        }
    }
}

fn supervisor(qharden: &str, what: &str, line: &str) {
    const SECONDS: u64 = 5;
    let mut command = Command::new(qharden);
    command.args(["run", "--output", "1TiB", "--cpu-time", "1m", "--", "sh", "-c"]);
    let mut child =
        command.arg(format!("{line} & sleep {}", SECONDS + 1)).stdout(Stdio::null()).spawn().unwrap();
    std::thread::sleep(Duration::from_secs(SECONDS));
    let process = Process::new(child.id() as i32).unwrap();
    let peak = process.status().unwrap().vmhwm.unwrap() as f64 / 1024.0;
    let on_cpu: u64 =
        process.tasks().unwrap().flatten().map(|task| task.schedstat().unwrap().sum_exec_runtime).sum();
    assert!(child.wait().unwrap().success());
    println!(
        "supervisor, {what}: {peak:.1} MiB at most, {:.1}% of a core",
        on_cpu as f64 / SECONDS as f64 / 1e7
    );
}

fn main() {
    // A copy elsewhere lets an ordinary user measure a build in a closed home.
    let qharden = std::env::var("QHARDEN").unwrap_or(QHARDEN.to_owned());
    compare(&qharden, "/usr/bin/true");
    compare(&qharden, "/usr/bin/python3 -I -c pass");
    supervisor(&qharden, "quiet program", "true");
    supervisor(&qharden, "output flood", "yes");
}
