//! A run is charged for all its own doing and for nothing else, however briefly it lasts and however busy the host is.

use crate::batch::all_as_expected;
use crate::fixture::{Fixture, PRELUDE, Ran, eventually, processes_marked};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

crate::cases![
    a_granted_file_is_not_the_programs,
    what_a_neighbour_writes_is_not_the_runs,
    writes_that_no_counter_shows_are_charged,
    a_large_grant_is_measured_with_the_run_held_still,
    removing_a_file_of_the_hosts_costs_nothing,
    orphans_cannot_keep_init_from_its_deadline,
    a_wait_in_c_is_not_interrupted_by_its_own_child: "/usr/bin/cc",
    a_mapped_file_is_not_memory,
    temporary_files_that_fit_are_no_breach,
    a_programs_own_file_limit_is_not_the_ceiling,
    the_core_limit_cannot_be_lowered,
    a_hog_among_sixty_four_is_stopped_before_it_ends: "long",
    a_mixed_set_gets_the_same_verdicts_under_load: "long",
    a_thousand_mixed_tasks_get_the_same_verdicts_under_load: "$QHARDEN_TEST_SLOW",
];

pub const POSTURES: [&str; 2] = ["--posture hardened", "--posture confined"];

pub fn under(f: &Fixture, options: &str, code: &str) -> Ran {
    f.python(&Vec::from_iter(options.split_whitespace()), &format!("{PRELUDE}\n{code}"))
}

fn a_granted_file_is_not_the_programs(f: &Fixture) {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    f.own(folder.path());
    std::fs::File::create(folder.path().join("table")).unwrap().set_len((1 << 20) + 1).unwrap();
    for grant in ["--ro", "--rw"] {
        let options = format!("{grant} {} --file-size 1MiB", folder.path().display());
        under(f, &options, "for name in 'ab': open(name, 'wb').write(bytes(MiB))\ntime.sleep(0.1)")
            .is(0, "ok");
    }
}

/// Runs `code` once `meanwhile` is done, which happens while the run is under way.
fn beside(f: &Fixture, options: &str, code: &str, meanwhile: impl FnOnce()) -> Ran {
    let script = f.file("a.py", format!("{PRELUDE}print(); input()\n{code}"));
    let mut command = f.qharden(&["run", "--report", "report.json", "--wall-time", "2m"]);
    let mut child = f.start(command.args(options.split_whitespace()).arg(script).stdin(Stdio::piped()));
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    meanwhile();
    // If the run has been stopped, its report says so.
    let _ = child.stdin.take().unwrap().write_all(b"\n");
    f.collect(child)
}

fn what_a_neighbour_writes_is_not_the_runs(f: &Fixture) {
    let shared = f.folder("shared");
    let in_transit = "a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [0]); time.sleep(0.3)";
    let own = format!("open('{shared}/own', 'wb').write(bytes(MiB)); subprocess.run(['true'])");
    for (posture, (folder, code)) in POSTURES.into_iter().flat_map(|posture| {
        [(".", in_transit), ("shared", &own), ("shared", "exit(3)")].map(|case| (posture, case))
    }) {
        let name = format!("{folder}/neighbours");
        let write = || {
            f.file(&format!("{name}-large"), vec![1; 48 << 20]);
            f.file(&format!("{name}-just-too-long"), vec![1; (16 << 20) + 1]);
        };
        let ran = beside(f, &format!("{posture} --rw shared --disk 32MiB"), code, write);
        assert_eq!(
            ran.report["status"],
            if code == "exit(3)" { "failed" } else { "ok" },
            "{posture} {code}: {ran:#?}"
        );
        f.shell(&format!("rm {name}-*")).prints("");
    }
}

fn writes_that_no_counter_shows_are_charged(f: &Fixture) {
    let write = "open(f'{OUT}/{i}', 'wb').write(bytes(MiB))";
    let discarding = "action = (ctypes.c_long * 19)(); action[17] = 2; libc.sigaction(17, action, None)"; // SA_NOCLDWAIT
    let in_child =
        format!("if os.fork() == 0: {write}; os._exit(0)\n    try: os.wait()\n    except OSError: pass");
    for (posture, (first, each)) in POSTURES.into_iter().flat_map(|posture| {
        [
            ("", "os.posix_fallocate(os.open(f'{OUT}/{i}', os.O_CREAT | os.O_WRONLY), 0, MiB)"),
            ("", "file = open(f'{OUT}/{i}', 'w+b'); file.truncate(MiB); mmap.mmap(file.fileno(), 0).write(bytes(MiB))"),
            ("", "[open(f'{OUT}/{i}-{n}', 'w') for n in range(30)]; [os.mkdir(f'{OUT}/{i}+{n}') for n in range(200)]"),
            ("", &format!("if os.fork() == 0: os.fork() or {write}; os._exit(0)\n    os.wait(); time.sleep(0.05)")),
            ("signal.signal(signal.SIGCHLD, signal.SIG_IGN)", &in_child),
            (discarding, &in_child),
        ]
        .map(|(first, each)| (posture, (first, each.to_owned())))
    }) {
        let code = format!("OUT = '{}'\n{first}\nfor i in range(16):\n    {each}\ntime.sleep(9)", f.folder("out"));
        let ran = under(f, &format!("{posture} --rw out --disk 4MiB --wall-time 1m"), &code);
        ran.stopped_by("disk");
        assert_eq!(ran.report["signal"], "SIGKILL", "{posture} {each}");
        std::fs::remove_dir_all(f.path("out")).unwrap();
    }
}

/// A walk in steps would take several times as long as this program does to write eight times its ceiling.
fn a_large_grant_is_measured_with_the_run_held_still(f: &Fixture) {
    let project = f.folder("project");
    let link = "import os\nfor n in range(3000):\n open(f'project/{n}', 'w')\n for k in range(20): os.link(f'project/{n}', f'project/{n}-{k}')";
    f.unconfined(link).prints("");
    let code = format!(
        "for n in range(64): open(f'{project}/new{{n}}', 'wb').write(bytes(MiB)); time.sleep(0.005)\ntime.sleep(9)"
    );
    for host in [None, Some("docker")] {
        host.map(|host| f.pretending(host));
        let ran = under(f, "--rw project --disk 8MiB --wall-time 2m", &code);
        assert!(
            ran.stopped_by("disk") > 8 << 20 && !std::fs::exists(f.path("project/new63")).unwrap(),
            "{ran:#?}"
        );
        f.shell("rm project/new*").prints("");
    }
}

fn removing_a_file_of_the_hosts_costs_nothing(f: &Fixture) {
    let log = f.file("shared/log", "");
    let mut writer = std::fs::File::options().append(true).open(&log).unwrap();
    let code = format!("os.unlink('{log}')\nwhile not os.listdir('{}'): time.sleep(0.01)", f.path("shared"));
    let ran = std::thread::scope(|scope| {
        let (log, done) = (&log, f.path("shared/done"));
        scope.spawn(move || {
            eventually("the log is removed", || !std::fs::exists(log).unwrap());
            writer.write_all(&vec![1; 8 << 20]).unwrap();
            drop(writer);
            std::fs::write(done, "").unwrap();
        });
        under(f, "--rw shared --disk 4MiB --wall-time 1m", &code)
    });
    ran.is(0, "ok");

    let input = f.file("shared/input", vec![1; 8 << 20]);
    under(
        f,
        "--rw shared --disk 4MiB",
        &format!("file = open('{input}', 'r+b'); os.unlink('{input}'); time.sleep(0.2)"),
    )
    .is(0, "ok");
}

fn orphans_cannot_keep_init_from_its_deadline(f: &Fixture) {
    let orphans = "for _ in range(600):\n    if os.fork() == 0: os.fork(); os._exit(0)\n    time.sleep(0.001)\ntime.sleep(60)";
    let script = f.file("a.py", format!("{PRELUDE}print(); time.sleep(0.2)\n{orphans}"));
    let options = [
        "run",
        "--rw",
        &f.folder("out"),
        "--wall-time",
        "4s",
        "--processes",
        "2000",
        &script,
        &f.path("marker"),
    ];
    let mut child = f.start(&mut f.qharden(&options));
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let supervisor = nix::unistd::Pid::from_raw(child.id() as i32);
    nix::sys::signal::kill(supervisor, nix::sys::signal::SIGSTOP).unwrap();
    eventually("the program is ended", || {
        processes_marked(&format!("cpu_count=2 a.py {}", f.path("marker"))).is_empty()
    });
    child.kill().and_then(|()| child.wait()).unwrap();
}

fn a_wait_in_c_is_not_interrupted_by_its_own_child(f: &Fixture) {
    let code = "#include <signal.h>\n#include <sys/wait.h>\n#include <unistd.h>\nvoid note(int signal) {}
        int main(void) { sigaction(SIGCHLD, &(struct sigaction){ .sa_handler = note }, 0);
        for (int n = 0; n < 500; n++) { int child = fork(); if (!child) _exit(0); if (waitpid(child, 0, 0) < 0) return 1; } }";
    f.script(&["--wall-time", "2m"], "a.c", code).is(0, "ok");
}

fn a_mapped_file_is_not_memory(f: &Fixture) {
    let table = f.file("data/table", vec![1; 96 << 20]);
    let code = format!("mmap.mmap(os.open('{table}', 0), 0, prot=mmap.PROT_READ).find(b'x'); os._exit(0)");
    let tasks = vec![json!({ "code": format!("{PRELUDE}{code}"), "meta": "ok" }); 16];
    all_as_expected(f, &["-j", "16", "--ro", "data", "--memory", "40MiB", "--wall-time", "2m"], tasks);
}

fn temporary_files_that_fit_are_no_breach(f: &Fixture) {
    let fill = "file.write(bytes(3 * MiB)); file.flush()";
    let tasks = [
        format!("for _ in range(20): file = tempfile.TemporaryFile(); {fill}"),
        format!("for file in [tempfile.TemporaryFile() for _ in range(12)]: {fill}; file.close()"),
        format!("out = open('out', 'wb')\nwith tempfile.TemporaryFile() as file: {fill}\nfile = out; {fill}"),
        format!(
            "file = open('f', 'wb'); reader = open('f', 'rb'); os.unlink('f'); {fill}; file.close(); assert len(reader.read()) == 3 * MiB"
        ),
        format!("for _ in range(20): file = open('f', 'wb'); {fill}; os.unlink('f'); file.close()"),
        "file = os.open('.', os.O_TMPFILE | os.O_RDWR); os.write(file, b'x')".to_owned(),
    ];
    let tasks = Vec::from_iter(
        tasks.iter().cycle().take(20).map(|code| json!({ "code": format!("{PRELUDE}{code}"), "meta": "ok" })),
    );
    for posture in POSTURES {
        let options = format!("{posture} -j 20 --disk 4MiB --wall-time 2m");
        all_as_expected(f, &Vec::from_iter(options.split(' ')), tasks.clone());
    }
}

fn a_programs_own_file_limit_is_not_the_ceiling(f: &Fixture) {
    f.run(&["--", "sh", "-c", "ulimit -f 1; exec dd if=/dev/zero of=f bs=4k count=2"])
        .is(128 + libc::SIGXFSZ, "failed");
}

fn the_core_limit_cannot_be_lowered(f: &Fixture) {
    let lower = "before = resource.getrlimit(4); resource.setrlimit(4, (0, 0)); print(before == resource.getrlimit(4))";
    for posture in POSTURES {
        under(f, posture, lower).prints("True\n");
    }
}

/// Good, wrong, and over each ceiling: directly, and in a way that leaves nothing behind.
fn mixed_tasks(count: usize) -> Vec<Value> {
    let spawn = "children.append(os.fork() or time.sleep(60) or os._exit(0))";
    let in_folder = "with tempfile.TemporaryDirectory() as folder:\n   ";
    let kinds = [
        ("ok", "", "pass"),
        ("ok", "", "with tempfile.TemporaryFile() as file: file.write(bytes(MiB // 2))"),
        ("ok", "", &format!("{in_folder} open(folder + '/a', 'wb').write(bytes(MiB // 2))")),
        ("ok", "", "subprocess.run(['true']); x = b'x' * (16 * MiB)"),
        ("failed", "", "assert 0"),
        ("failed", "", "with tempfile.NamedTemporaryFile() as file: file.write(b'x'); 1 / 0"),
        ("denied", "", "call(SYS_PTRACE, 0, 0, 0, 0)"),
        ("wall_time", "wall_time=500ms", "time.sleep(60)"),
        ("cpu_time", "cpu_time=100ms", "while time.process_time() < 0.2: pass"),
        ("memory", "", "x = b'x' * (80 * MiB)"),
        ("memory", "", "with tempfile.SpooledTemporaryFile() as file: file.write(b'x' * (80 * MiB)); 1 / 0"),
        ("processes", "", &format!("for _ in range(16): {spawn}")),
        (
            "processes",
            "",
            &format!(
                "try:\n    for _ in range(16): {spawn}\nfinally:\n    for pid in children: os.kill(pid, 9); os.waitpid(pid, 0)"
            ),
        ),
        ("open_files", "", "held = [open('/dev/null') for _ in range(128)]"),
        ("open_files", "", "for _ in range(128): os.open('/dev/null', 0)"),
        ("open_files", "", "held = [tempfile.TemporaryFile() for _ in range(128)]"),
        ("file_size", "", "open('a', 'wb').write(bytes(3 * MiB))"),
        ("file_size", "", "with tempfile.TemporaryFile() as file: file.write(bytes(3 * MiB))"),
        ("file_size", "", "with tempfile.NamedTemporaryFile() as file: file.write(bytes(3 * MiB))"),
        ("file_size", "", &format!("{in_folder} open(folder + '/a', 'wb').write(bytes(3 * MiB))")),
        ("disk", "", "for name in 'abcdefgh': open(name, 'wb').write(bytes(MiB))"),
        (
            "disk",
            "",
            &format!("{in_folder} for name in 'abcdefgh': open(folder + '/' + name, 'wb').write(bytes(MiB))"),
        ),
        (
            "disk",
            "",
            "for file in (held := [tempfile.TemporaryFile() for _ in range(8)]): file.write(bytes(MiB))",
        ),
        ("disk", "file_size=16MiB", "with tempfile.TemporaryFile() as file: file.write(bytes(8 * MiB))"),
        (
            "disk",
            "file_size=16MiB",
            "with tempfile.TemporaryFile() as file: os.posix_fallocate(file.fileno(), 0, 8 * MiB)",
        ),
        ("output", "", "print('x' * 8192)"),
    ];
    let task = |(verdict, limit, code): &(&str, &str, &str)| {
        let names = ["ctypes", "subprocess", "tempfile", "time", "os"];
        let imports = String::from_iter(
            names.iter().filter(|name| code.contains(*name)).map(|name| format!("import {name}\n")),
        );
        let start = if code.contains("call(") { PRELUDE } else { &imports };
        let code = format!("{start}MiB, children, SYS_PTRACE = 1 << 20, [], {}\n{code}", libc::SYS_ptrace);
        let limits = serde_json::Map::from_iter(
            limit.split_once('=').map(|(key, value)| (key.to_owned(), json!(value))),
        );
        json!({ "code": code, "limits": limits, "meta": verdict })
    };
    kinds.iter().cycle().take(count).map(task).collect()
}

fn judge_mixed_tasks(f: &Fixture, serial: usize, at_once: usize) {
    let ceilings = "--wall-time 5m --memory 40MiB --processes 8 --file-size 1MiB --disk 4MiB --output 4KiB --max file_size=16MiB";
    for way in ["", "--warm", "--posture confined"] {
        for (jobs, count) in [(1, serial), (64, at_once)] {
            let options = format!("{ceilings} {way} -j {jobs}");
            let ran = all_as_expected(f, &Vec::from_iter(options.split_whitespace()), mixed_tasks(count));
            for result in crate::batch::by_id(&ran.stdout).values().filter(|result| result["status"] == "ok")
            {
                assert!(
                    result["used"].as_object().unwrap().values().all(|share| share.as_f64() <= Some(1.0)),
                    "{result}"
                );
            }
        }
    }
}

fn a_hog_among_sixty_four_is_stopped_before_it_ends(f: &Fixture) {
    let code = "import time\nheld = b'x' * (64 << 20)\ntime.sleep(1)\nprint('ended')";
    for way in ["", "--warm", "--posture confined"] {
        let options = format!("--wall-time 5m --memory 32MiB -j 64 {way}");
        let tasks = vec![json!({ "code": code, "meta": "memory" }); 128];
        let ran = all_as_expected(f, &Vec::from_iter(options.split_whitespace()), tasks);
        assert!(crate::batch::by_id(&ran.stdout).values().all(|result| result["stdout"] == ""), "{ran:#?}");
    }
}

fn a_mixed_set_gets_the_same_verdicts_under_load(f: &Fixture) {
    judge_mixed_tasks(f, 26, 130);
}

fn a_thousand_mixed_tasks_get_the_same_verdicts_under_load(f: &Fixture) {
    judge_mixed_tasks(f, 1000, 1000);
}
