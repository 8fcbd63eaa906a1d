//! Nothing survives a run, however it ends.

use crate::fixture::{Fixture, eventually, processes_marked};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::Duration;

crate::cases![
    daemons_end_with_the_run,
    sigkill_at_any_moment_leaves_nothing,
    a_scratch_folder_on_the_host_is_removed_whatever_is_in_it,
    interrupts_end_the_run_and_leave_a_report,
    a_stopped_supervisor_does_not_lift_the_wall_time,
];

const POSTURES: [&str; 4] = ["hardened", "confined", "namespaced", "bounded"];
/// Leaves a daemon that carries `$0` on its command line, and prints the scratch folder.
const DAEMON: &str = "setsid sh -c 'trap \"\" TERM HUP; sleep 30; :' \"$0\" >/dev/null 2>&1 </dev/null & pwd";

fn first_line(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim_end().to_owned()
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

fn daemons_end_with_the_run(f: &Fixture) {
    let marker = f.path("daemon");
    let line = format!("{DAEMON}; sleep 0.1");
    f.finish(f.command("sh").args(["-c", &line, &marker]));
    let survivors = processes_marked(&marker);
    assert_eq!(survivors.len(), 1, "the control's daemon outlives its parent");
    nix::sys::signal::killpg(Pid::from_raw(survivors[0]), Signal::SIGKILL).unwrap();
    eventually("the control's daemon ends", || processes_marked(&marker).is_empty());

    for posture in POSTURES {
        f.run(&["--posture", posture, "--", "sh", "-c", &line, &marker]).is(0, "ok");
        assert_eq!(processes_marked(&marker), [0; 0], "{posture}");
    }
}

fn sigkill_at_any_moment_leaves_nothing(f: &Fixture) {
    let (marker, line) = (f.path("killed"), format!("{DAEMON}; sleep 30"));
    let temp = f.folder("temp");
    for posture in POSTURES {
        let start = || {
            f.start(
                f.qharden(&["run", "--posture", posture, "--", "sh", "-c", &line, &marker])
                    .env("TMPDIR", &temp),
            )
        };
        for delay in 0..80 {
            let mut child = start();
            std::thread::sleep(Duration::from_micros(delay * 300));
            child.kill().unwrap();
            child.wait().unwrap();
        }
        let mut child = start();
        let scratch = first_line(&mut child);
        assert!(processes_marked(&marker).len() >= 3, "qharden, init and the program are visible");
        child.kill().unwrap();
        child.wait().unwrap();
        eventually("every process ends", || processes_marked(&marker).is_empty());
        assert!(posture == "hardened" || !std::fs::exists(scratch).unwrap());
        assert_eq!(std::fs::read_dir(&temp).unwrap().count(), 0);
    }
    assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains("qharden"));
}

fn a_scratch_folder_on_the_host_is_removed_whatever_is_in_it(f: &Fixture) {
    let kept = f.file("kept/file", "intact");
    let code = format!(
        "import os\nprint(os.getcwd(), end=''); os.symlink('{}', 'link'); os.makedirs('a/b'); os.chmod('a', 0)\n\
         for _ in range(3000): os.mkdir('deep'); os.chdir('deep')",
        f.path("kept")
    );
    let ran = f.python(&["--posture", "bounded", "--disk", "100GiB"], &code);
    assert!(!std::fs::exists(&ran.is(0, "ok").stdout).unwrap());
    assert!(std::fs::exists(kept).unwrap());
}

fn interrupts_end_the_run_and_leave_a_report(f: &Fixture) {
    let (marker, line) = (f.path("interrupted"), format!("trap '' INT TERM; {DAEMON}; sleep 30"));
    // A test runner in the background may have been started with SIGINT ignored.
    let restore = "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])";
    for cause in [Signal::SIGINT, Signal::SIGTERM] {
        let mut command = f.command(crate::fixture::PYTHON);
        command.args(["-c", restore]).arg(&f.binary).args([
            "run",
            "--report",
            "report.json",
            "--",
            "sh",
            "-c",
            &line,
            &marker,
        ]);
        let mut child = f.start(&mut command);
        first_line(&mut child);
        signal(&child, cause);
        assert_eq!(child.wait().unwrap().signal(), Some(cause as i32));
        assert_eq!(processes_marked(&marker), [0; 0]);
        assert!(f.report()["message"].as_str().unwrap().contains("interrupted"));
    }
}

fn a_stopped_supervisor_does_not_lift_the_wall_time(f: &Fixture) {
    let marker = f.path("stopped");
    let line = ["run", "--wall-time", "1s", "--", "sh", "-c", "echo; sleep 60; :", &marker];
    let mut child = f.start(&mut f.qharden(&line));
    first_line(&mut child);
    signal(&child, Signal::SIGSTOP);
    eventually("only qharden and init are left", || processes_marked(&marker).len() == 2);
    signal(&child, Signal::SIGCONT);
    assert_eq!(child.wait().unwrap().code(), Some(124));
}
