//! What a syscall costs, and what tracing costs.

use crate::contest::{Contest, Words, command, myself, on_path, peers, printed, qharden, words};
use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
use nix::fcntl::{FcntlArg, fcntl};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

const FLOOR: &str = "allow-all and Landlock";

pub fn measure() {
    let program = myself("").remove(0);
    let runners = [("no sandbox", Vec::new()), (FLOOR, myself("as-floor")), ("qharden", qharden("run --"))];
    let runners = Vec::from_iter(runners.into_iter().chain(peers(&program)));
    for (kind, title) in [
        ("allowed", "an allowed call, getppid"),
        ("checked", "a call whose arguments are checked, fcntl"),
        ("refused", "a refused call that is reported, chroot"),
        ("mixed", "a round of open, fstat, read, close, write and fcntl"),
    ] {
        let with_workload = |(name, before): &(&'static str, Words)| {
            (*name, [before.clone(), myself(&format!("as-caller {kind}"))].concat())
        };
        let contestants = Vec::from_iter(runners.iter().map(with_workload));
        Contest { title, unit: "ns", rounds: 401, against: &["no sandbox", FLOOR] }
            .run(&contestants, printed);
    }
}

/// Prints the nanoseconds that one round takes.
pub fn call(kind: &str) {
    let mut sink = File::options().write(true).open("/dev/null").unwrap();
    let (rounds, start) =
        (if kind == "allowed" || kind == "checked" { 30_000 } else { 3000 }, Instant::now());
    for _ in 0..rounds {
        match kind {
            "allowed" => _ = nix::unistd::getppid(),
            "checked" => _ = fcntl(&sink, FcntlArg::F_GETFD).unwrap(),
            "refused" => _ = nix::unistd::chroot("/absent").unwrap_err(),
            _ => {
                let (mut file, mut buffer) = (File::open("/usr/bin/true").unwrap(), [0; 512]);
                file.metadata()
                    .and_then(|_| file.read_exact(&mut buffer))
                    .and_then(|()| sink.write_all(&buffer))
                    .unwrap();
                fcntl(&sink, FcntlArg::F_GETFD).unwrap();
            }
        }
    }
    println!("{}", start.elapsed().as_nanos() as f64 / f64::from(rounds));
}

/// Runs a command under the least that seccomp can cost, and Landlock with the same rights. Those matter: an open
/// looks at every folder up to the root for a rule that allows truncating.
pub fn floor(words: &[&str]) {
    let all = AccessFs::from_all(ABI::V5);
    let readable = path_beneath_rules(["/usr", "/etc", words[0]], AccessFs::from_read(ABI::V5));
    let rules = readable.chain(path_beneath_rules(["/dev/null"], all));
    Ruleset::default()
        .handle_access(all)
        .unwrap()
        .create()
        .unwrap()
        .add_rules(rules)
        .unwrap()
        .restrict_self()
        .unwrap();
    let allow =
        seccompiler::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    seccompiler::apply_filter(&[allow]).unwrap();
    panic!("{}", std::process::Command::new(words[0]).args(&words[1..]).exec());
}

pub fn measure_tracing() {
    let (folder, suite) = (
        tempfile::tempdir_in("/var/tmp").unwrap(),
        words("/usr/bin/python3 -I -m test test_glob test_shutil test_tempfile"),
    );
    let strace = on_path("strace").map(|path| ("strace -f", words(&format!("{path} -f -o /dev/null"))));
    let runners =
        [("no tracer", Vec::new()), ("qharden learn", qharden("learn --force --no-replay -o out.toml --"))];
    let contestants = Vec::from_iter(
        runners.into_iter().chain(strace).map(|(name, before)| (name, [before, suite.clone()].concat())),
    );
    Contest {
        title: "three of CPython's test modules",
        unit: "s",
        rounds: 5,
        against: &["no tracer", "strace -f"],
    }
    .run(&contestants, |words| {
        let start = Instant::now();
        let status = command(words).current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).status();
        assert!(status.unwrap().success(), "{words:?} failed");
        start.elapsed().as_secs_f64()
    });
}
