//! cgroup v2. These need a cgroup that the tests may fill, which only a guest of tests/matrix has.

use crate::fixture::{Fixture, PRELUDE, Ran, User, eventually};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

crate::cases![
    a_delegated_cgroup_enforces_and_counts: "$QHARDEN_TEST_CGROUP",
    a_share_of_a_processor_slows_a_run: "$QHARDEN_TEST_CGROUP",
    a_cgroup_that_a_killed_qharden_left_is_removed: "$QHARDEN_TEST_CGROUP",
    a_cgroup_that_is_not_ours_is_left_alone: "$QHARDEN_TEST_CGROUP",
    a_named_cgroup_that_does_not_work_is_an_error,
];

/// As systemd delegates one.
fn delegated(f: &Fixture, name: &str) -> PathBuf {
    let unique = format!("{}-{name}", f.home().file_name().unwrap().display());
    let path = Path::new(&std::env::var("QHARDEN_TEST_CGROUP").unwrap()).join(unique);
    fs::create_dir(&path).unwrap();
    ["", "cgroup.procs", "cgroup.subtree_control"].iter().for_each(|file| f.own(&path.join(file)));
    if f.user == User::Root {
        f.unconfined(&format!("import os; os.setxattr('{}', 'trusted.delegate', b'1')", path.display()))
            .prints("");
    }
    path
}

fn start_in(f: &Fixture, cgroup: &Path, line: &str) -> Child {
    let mut child = f.start(f.command("sh").args(["-c", &format!("read _; {line}")]).stdin(Stdio::piped()));
    fs::write(cgroup.join("cgroup.procs"), child.id().to_string()).unwrap();
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    child
}

fn run_in(f: &Fixture, cgroup: &Path, options: &str, code: &str) -> Ran {
    f.file("a.py", format!("{PRELUDE}{code}"));
    let line = format!("exec ./qharden run --report report.json --wall-time 2m --cpu-time 2m {options} a.py");
    f.collect(start_in(f, cgroup, &line))
}

fn runs(cgroup: &Path) -> usize {
    fs::read_dir(cgroup)
        .unwrap()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("qharden-run-"))
        .count()
}

fn a_delegated_cgroup_enforces_and_counts(f: &Fixture) {
    for posture in ["hardened", "confined"] {
        let run = |name: &str, options: &str, code: &str| {
            let cgroup = delegated(f, &format!("{posture}-{name}"));
            let ran = run_in(f, &cgroup, &format!("--posture {posture} --memory 48MiB {options}"), code);
            assert_eq!(
                (ran.report["enforced"]["limits"]["memory"].as_str(), runs(&cgroup)),
                (Some("cgroup"), 0),
                "{ran:#?}"
            );
            ran
        };
        let observed = run("hog", "", "held = b'x' * (400 * MiB)").stopped_by("memory");
        assert!(observed < 53 << 20, "{observed}");
        let forks = "try:\n for _ in range(9): os.fork() or os._exit(0)\nexcept OSError: [os.wait() for _ in range(3)]";
        assert_eq!(run("forks", "--processes 4", forks).stopped_by("processes"), 5);
        let files = "for name in 'abcd':\n with open(name, 'wb') as file: [file.write(bytes(MiB)) for _ in range(15)]";
        run("files", "", files).is(0, "ok");
    }
}

fn a_share_of_a_processor_slows_a_run(f: &Fixture) {
    let ran = run_in(f, &delegated(f, "share"), "--cpus 0.25", "while time.process_time() < 0.6: pass");
    let usage = |key: &str| ran.is(0, "ok").report["usage"][key].as_f64().unwrap();
    assert!(
        usage("cpu_ms") < usage("wall_ms") * 0.35 && ran.report["enforced"]["limits"]["cpus"] == "cgroup",
        "{ran:#?}"
    );
}

fn a_cgroup_that_a_killed_qharden_left_is_removed(f: &Fixture) {
    let top = delegated(f, "stale");
    let (shell, named) = (top.join("shell"), top.join("named"));
    f.shell(&format!(
        "mkdir {} {} && echo +memory +pids > {}/cgroup.subtree_control",
        shell.display(),
        named.display(),
        top.display()
    ))
    .prints("");
    let line = |command: &str| {
        format!("exec ./qharden run --wall-time 5m --cgroup {} -- {command}", named.display())
    };
    let [mut killed, mut living] = [(); 2].map(|()| start_in(f, &shell, &line("sleep 300")));
    eventually("both have a cgroup", || runs(&named) == 2);
    killed.kill().and_then(|()| killed.wait()).unwrap();
    eventually("only the stale one goes", || {
        f.collect(start_in(f, &shell, &line("true"))).code == Some(0) && runs(&named) == 1
    });
    assert!(living.try_wait().unwrap().is_none());
    living.kill().and_then(|()| living.wait()).unwrap();
}

fn a_cgroup_that_is_not_ours_is_left_alone(f: &Fixture) {
    let shared = delegated(f, "shared");
    let ran = f.collect(start_in(f, &shared, "./qharden run --report report.json -- true; ./qharden doctor"));
    assert!(ran.stdout.contains("holds other processes") && ran.stdout.contains("systemd-run"), "{ran:#?}");
    assert_eq!(ran.report["enforced"]["limits"]["memory"], "supervisor");
    assert_eq!(fs::read_to_string(shared.join("cgroup.subtree_control")).unwrap().trim(), "");
}

fn a_named_cgroup_that_does_not_work_is_an_error(f: &Fixture) {
    assert_eq!(
        f.python(&["--cgroup", &f.folder("plain")], "print(1)")
            .is(125, "error")
            .says(&["no cgroup of version 2"])
            .stdout,
        ""
    );
    f.python(&["--cpus", "0"], "").is(125, "error").says(&["such as 0.5"]);
}
