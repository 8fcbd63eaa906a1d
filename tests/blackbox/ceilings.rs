//! Each ceiling stops the whole tree and is named; nothing else is blamed on one.
//!
//! Every hog is bounded, so that it ends by itself if a ceiling fails. Where a test is about accuracy, its hog goes just
//! past the ceiling and waits. How far a racing one gets depends on the scheduler, and is in `cargo bench -- overshoot`.

use crate::fixture::{Fixture, PRELUDE, Ran};

crate::cases![
    wall_time,
    cpu_time_covers_the_whole_tree,
    memory_is_stopped_just_past_its_ceiling,
    memory_has_no_way_around,
    memory_counts_buffers_and_sysv_segments,
    memory_is_use_and_not_address_space,
    processes_and_threads,
    open_files,
    file_size,
    disk,
    disk_and_file_size_cover_writable_grants,
    output_is_cut_at_its_ceiling,
    exactly_the_ceiling_is_allowed,
    own_exits_and_signals_are_not_blamed_on_a_limit,
    the_compiler_has_limits_of_its_own: "/usr/bin/cc",
    the_weaker_postures_have_ceilings_too,
    runtimes_with_their_own_heap_meet_the_memory_ceiling: "/usr/bin/node" "/usr/bin/javac",
];

const MIB: u64 = 1 << 20;

fn under(f: &Fixture, options: &str, code: &str) -> Ran {
    f.python(&options.split_whitespace().collect::<Vec<_>>(), &format!("{PRELUDE}\n{code}"))
}

/// Runs `body` in each of `count` children, which then linger.
fn in_children(count: u32, body: &str) -> String {
    let body = body.replace('\n', "\n        ");
    format!(
        "for _ in range({count}):\n    if os.fork() == 0:\n        {body}\n        time.sleep(5); os._exit(0)\ntime.sleep(5)"
    )
}

fn wall_time(f: &Fixture) {
    let stubborn =
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); print('kept'); time.sleep(30)";
    let ran = under(f, "--wall-time 1s", stubborn);
    ran.says(&["1s", "--wall-time"]).stopped_by("wall_time");
    assert_eq!((ran.stdout.as_str(), &ran.report["signal"]), ("kept\n", &"SIGKILL".into()));
    under(f, "--wall-time 500ms", "os.kill(os.getpid(), signal.SIGSTOP)").stopped_by("wall_time");
}

fn cpu_time_covers_the_whole_tree(f: &Fixture) {
    let burn = "def burn(seconds):\n    while time.process_time() < seconds: pass\n";
    let unwaited = "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n";
    let one_by_one = "for _ in range(3):\n    if os.fork() == 0: burn(0.24); os._exit(0)\n    try: os.wait()\n    except OSError: pass";
    for code in [
        "burn(0.6); time.sleep(5)",
        &in_children(8, "burn(0.08)"),
        one_by_one,
        &format!("{unwaited}{one_by_one}"),
    ] {
        let ran = under(f, "--cpu-time 500ms", &format!("{burn}{code}\ntime.sleep(5)"));
        ran.stopped_by("cpu_time");
        assert_eq!(ran.report["signal"], "SIGKILL", "{code}");
    }
}

fn memory_is_stopped_just_past_its_ceiling(f: &Fixture) {
    let threads = "def hog(): libc.memset(ctypes.c_void_p(libc.malloc(ALL // 4)), 1, ALL // 4); time.sleep(9)\n\
                   libc.malloc.restype = ctypes.c_void_p\nfor _ in range(4): threading.Thread(target=hog).start()";
    for ceiling in [64, 256] {
        for hog in ["x = b'x' * ALL; time.sleep(9)", threads, &in_children(12, "x = b'x' * (ALL // 12)")] {
            let ran = under(f, &format!("--memory {ceiling}MiB"), &format!("ALL = {ceiling} * MiB\n{hog}"));
            ran.stopped_by("memory");
            assert_eq!(ran.report["signal"], "SIGKILL", "{hog}");
        }
    }
}

fn memory_has_no_way_around(f: &Fixture) {
    let fill = "block = b'x' * (8 * MiB); held = []\nfor i in range(16):\n    ";
    let memfd = "m = os.memfd_create('x'); os.write(m, block)";
    let main_thread_gone = "def hog(): time.sleep(0.1); x = b'x' * (136 * MiB); time.sleep(5); os._exit(0)\n\
                            threading.Thread(target=hog).start(); libc.pthread_exit(None)";
    // Pages that no process has resident are estimated from the host's shared memory, which other tests free meanwhile.
    let fill_more = fill.replace("16", "64");
    for hog in [
        &format!("{fill}{memfd}"),
        &format!("a, b = socket.socketpair()\n{fill}{memfd}; socket.send_fds(a, [b'x'], [m]); os.close(m)"),
        &format!("{fill}open(f'/dev/shm/{{i}}', 'wb').write(block)"),
        &format!("{fill}m = mmap.mmap(-1, len(block)); m.write(block); held.append(m)"),
        &format!(
            "{fill_more}m = mmap.mmap(-1, len(block)); m.write(block); m.madvise(mmap.MADV_DONTNEED); held.append(m)"
        ),
        main_thread_gone,
        "m = mmap.mmap(-1, 512 * MiB); signal.signal(signal.SIGCHLD, signal.SIG_IGN)\nfor i in range(512):\n    if os.fork() == 0: m[i * MiB:(i + 1) * MiB] = b'x' * MiB; os._exit(0)\n    try: os.wait()\n    except OSError: pass",
        "for i in range(34000): open(f'/dev/shm/{i}', 'w').close()",
    ] {
        let ran = under(f, "--memory 128MiB --wall-time 1m", &format!("{hog}\ntime.sleep(5)"));
        ran.stopped_by("memory");
        assert_eq!(ran.report["signal"], "SIGKILL", "{hog}");
    }
}

fn memory_counts_buffers_and_sysv_segments(f: &Fixture) {
    let pipes = "for _ in range(700): r, w = os.pipe(); os.write(w, b'x' * 8192); os.close(w)\ntime.sleep(5)";
    under(f, "--memory 32MiB --open-files 1000", pipes).stopped_by("memory");
    let sockets = "held = []\nfor _ in range(300): a, b = socket.socketpair(); a.send(b'x' * 150000); held += [a, b]\ntime.sleep(5)";
    under(f, "--memory 32MiB --open-files 1000", sockets).stopped_by("memory");
    let detached = "libc.shmat.restype = ctypes.c_void_p\nfor _ in range(40):\n    \
                    p = ctypes.c_void_p(libc.shmat(libc.shmget(0, 8 * MiB, 0o600), None, 0)); libc.memset(p, 1, 8 * MiB); libc.shmdt(p)";
    let profile = f.profile("[syscalls]\nallow = ['@sysv-ipc']");
    under(f, &format!("-p {profile} --memory 128MiB"), detached).stopped_by("memory");
}

fn memory_is_use_and_not_address_space(f: &Fixture) {
    let heap = "x = b'x' * (90 * MiB)\n";
    for fits in [
        "a = mmap.mmap(-1, 2048 * MiB); b = mmap.mmap(-1, 2048 * MiB, mmap.MAP_PRIVATE); a[0] = b[0] = 1\nx = b'x' * (90 * MiB); time.sleep(0.1)",
        &format!(
            "{heap}for _ in range(8):\n    if os.fork() == 0: time.sleep(0.3); os._exit(0)\nfor _ in range(8): os.wait()"
        ),
        &format!("{heap}for _ in range(200): subprocess.run(['true'])"),
        "for _ in range(10):\n    with mmap.mmap(-1, 40 * MiB) as m: m.write(b'x' * len(m)); time.sleep(0.03)",
    ] {
        let ran = under(f, "--memory 128MiB", fits);
        let peak = ran.is(0, "ok").report["usage"]["peak_memory_bytes"].as_u64().unwrap();
        assert!((40 * MIB..128 * MIB).contains(&peak), "{fits}: {ran:#?}");
    }
}

fn processes_and_threads(f: &Fixture) {
    let threads = "for _ in range(100): threading.Thread(target=time.sleep, args=[5], daemon=True).start()";
    let swallowed = "try:\n    for _ in range(100):\n        if os.fork() == 0: time.sleep(5); os._exit(0)\nexcept OSError: os._exit(0)";
    for code in [threads, &in_children(100, "pass"), swallowed] {
        assert_eq!(under(f, "--processes 10", code).stopped_by("processes"), 11);
    }
    f.run(&["--processes", "10", "--", "sh", "-c", "for i in $(seq 100); do sleep 5 & done"])
        .stopped_by("processes");
    under(
        f,
        "--processes 10",
        "for _ in range(300): t = threading.Thread(); t.start(); t.join(); time.sleep(0.001)",
    )
    .is(0, "ok");
}

fn open_files(f: &Fixture) {
    for open in ["open('/dev/null')", "socket.socket()", "os.open('/dev/null', 0)", "os.pipe()"] {
        let linger = if open.starts_with("os") { "finally: time.sleep(5)" } else { "finally: pass" };
        let code = format!("held = []\ntry:\n    for _ in range(200): held.append({open})\n{linger}");
        assert!(under(f, "", &code).stopped_by("open_files") <= 66);
    }
    // Too quick for a sample, and the descriptor past the ceiling is touched when few are left.
    let brief = "try:\n    while True: os.dup(0)\nexcept OSError:\n    for n in range(3, 66): os.close(n)\n    os._exit(1)";
    under(f, "", brief).stopped_by("open_files");
    under(f, "", "try: os.close(64)\nfinally: os._exit(1)").is(1, "failed");
    under(f, "", "os.dup2(0, 64); os.close(64)").is(0, "ok");
}

fn file_size(f: &Fixture) {
    for code in [
        "open('big', 'wb').write(b'x' * (3 * MiB))",
        "try: open('big', 'wb').write(b'x' * (3 * MiB))\nexcept OSError: pass",
        "open('big', 'wb').truncate(1 << 40)",
        "f = tempfile.TemporaryFile(); f.write(b'x' * (MiB + 1)); f.flush(); time.sleep(5)",
    ] {
        under(f, "--file-size 1MiB", code).stopped_by("file_size");
    }
    f.run(&["--file-size", "1MiB", "--", "dd", "if=/dev/zero", "of=big", "bs=1M", "count=3"])
        .stopped_by("file_size");
}

fn disk(f: &Fixture) {
    for code in [
        "for i in range(40): open(str(i), 'wb').write(b'x' * MiB)",
        "for i in range(20000): open(str(i), 'w').close()",
        "for i in range(20000): os.mkdir(str(i))",
    ] {
        assert!(under(f, "--disk 8MiB", code).stopped_by("disk") <= 11 * MIB);
    }
}

fn disk_and_file_size_cover_writable_grants(f: &Fixture) {
    let out = f.folder("out");
    f.file("out/already-there", vec![1; 12 << 20]);
    let options = format!("--rw {out} --disk 8MiB --file-size 2MiB");
    under(f, &options, &format!("open('{out}/small', 'w').write('x')")).is(0, "ok");
    under(f, &options, &format!("open('{out}/big', 'wb').write(b'x' * (3 * MiB))")).stopped_by("file_size");
    assert_eq!(std::fs::metadata(f.path("out/big")).unwrap().len(), 2 * MIB + 1);
    under(f, &options, &format!("for i in range(30): open(f'{out}/{{i}}', 'wb').write(b'x' * MiB)"))
        .stopped_by("disk");
    let unnamed = format!(
        "held = [tempfile.TemporaryFile(dir='{out}') for _ in range(30)]\nfor f in held: f.write(b'x' * MiB)\ntime.sleep(5)"
    );
    under(f, &options, &unnamed).stopped_by("disk");
    let only_mapped = format!(
        "for _ in range(100):\n    with tempfile.TemporaryFile(dir='{out}') as f: f.write(b'x' * MiB); f.flush(); libc.mmap(None, 4096, 1, 1, f.fileno(), 0)\ntime.sleep(5)"
    );
    under(f, &options, &only_mapped).stopped_by("disk");
    under(f, &options, &format!("os.mkdir('{out}/closed', 0o300)"));
    under(
        f,
        &options,
        &format!("for i in range(100): open(f'{out}/closed/{{i}}', 'wb').write(b'x' * MiB)\ntime.sleep(5)"),
    )
    .stopped_by("disk");
    f.shell("chmod 700 out/closed").prints("");
}

fn output_is_cut_at_its_ceiling(f: &Fixture) {
    let ran = under(f, "", "for _ in range(10 ** 5): print('x' * 999)");
    ran.stopped_by("output");
    assert_eq!(ran.stdout.len() as u64, MIB);
    let ran = under(f, "--output 1000", "os.write(1, b'o' * 600); os.write(2, b'e' * 600)");
    assert_eq!(ran.stopped_by("output"), 1200);
    assert_eq!(ran.stdout.len() + ran.stderr.lines().next().unwrap().len(), 1000);
}

fn exactly_the_ceiling_is_allowed(f: &Fixture) {
    for (option, code) in [
        ("--output 100", "print('x' * 99)"),
        ("--file-size 1MiB", "open('a', 'wb').write(b'x' * MiB)"),
        ("--disk 4MiB", "for i in range(4): open(str(i), 'wb').write(b'x' * MiB)"),
        ("--processes 5", "for _ in range(4): threading.Thread(target=time.sleep, args=[0.2]).start()"),
        ("--open-files 20", "held = [open('/dev/null') for _ in range(17)]; time.sleep(0.1)"),
        ("--file-size 10 --disk 0", "'the script itself is not charged'"),
    ] {
        under(f, option, code).is(0, "ok");
    }
}

fn own_exits_and_signals_are_not_blamed_on_a_limit(f: &Fixture) {
    for code in [124, 125, 137, 152] {
        let ran = under(f, "", &format!("print('MemoryError: Killed', file=sys.stderr); exit({code})"));
        assert!(ran.is(code, "failed").report["limit"].is_null());
    }
    let by_pidfd = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); signal.pidfd_send_signal(os.pidfd_open(os.getpid()), signal.SIGXFSZ)";
    under(f, "", by_pidfd).is(128 + libc::SIGXFSZ, "failed");
    for signal in
        [libc::SIGKILL, libc::SIGTERM, libc::SIGSEGV, libc::SIGXCPU, libc::SIGXFSZ, libc::SIGSYS, 40]
    {
        let ran = f.run(&["--", "sh", "-c", &format!("kill -{signal} $$")]);
        assert!(ran.is(128 + signal, "failed").says(&["no limit fired"]).report["limit"].is_null());
    }
}

fn the_compiler_has_limits_of_its_own(f: &Fixture) {
    let ran = f.script(
        &["--memory", "4MiB", "--processes", "1", "--disk", "0"],
        "small.c",
        "int main() { return 0; }",
    );
    assert!(
        ran.is(0, "ok").report["compile_usage"]["cpu_ms"].as_f64() > ran.report["usage"]["cpu_ms"].as_f64()
    );
    f.script(
        &["--cpu-time", "200ms"],
        "loop.c",
        "#include <time.h>\nint main() { while (clock() < 5000000); }",
    )
    .stopped_by("cpu_time");

    let profile = f.file("slow.toml", "extends = 'c'\n[compile.limits]\nwall_time = '1ms'");
    let ran = f.script(&["-p", &profile], "small.c", "int main() { return 0; }");
    ran.says(&["compile.limits.wall_time"]).stopped_by("wall_time");
    assert_eq!(ran.report["ended_in_compile"], true);
    f.script(&[], "wrong.c", "int main() { return x; }").is(1, "compile_error").says(&["wrong.c:1"]);
}

fn the_weaker_postures_have_ceilings_too(f: &Fixture) {
    for posture in ["bounded", "namespaced"] {
        for (option, key, code) in [
            ("--wall-time 300ms", "wall_time", "time.sleep(5)"),
            ("--memory 64MiB", "memory", in_children(8, "x = b'x' * (32 * MiB)").as_str()),
            (
                "--memory 64MiB",
                "memory",
                "for _ in range(20): os.write(os.memfd_create('x'), b'x' * (8 * MiB))\ntime.sleep(5)",
            ),
            ("--processes 10", "processes", in_children(40, "pass").as_str()),
            ("--disk 8MiB", "disk", "for i in range(20): open(str(i), 'wb').write(b'x' * MiB)"),
            ("--file-size 1MiB", "file_size", "open('big', 'wb').write(b'x' * (3 * MiB))"),
        ] {
            under(f, &format!("--posture {posture} {option}"), code).stopped_by(key);
        }
    }
}

fn runtimes_with_their_own_heap_meet_the_memory_ceiling(f: &Fixture) {
    let node = "const held = []; for (let i = 0; i < 200; i++) held.push(new Array(1e6).fill(i));";
    f.script(&["--memory", "256MiB"], "hog.js", node).stopped_by("memory");
    let java = |mebibytes: u32, kept: u32| {
        format!(
            "public class Hog {{ public static void main(String[] a) {{ byte[][] held = new byte[{kept}][];\n\
             for (int i = 0; i < {mebibytes}; i++) held[i % {kept}] = new byte[1 << 20]; }} }}"
        )
    };
    f.script(&["--memory", "256MiB"], "Hog.java", &java(1000, 1000)).stopped_by("memory");
    let patient = ["--wall-time", "2m", "--cpu-time", "2m"];
    f.script(&patient, "Hog.java", &java(3000, 350)).is(0, "ok");
    let garbage =
        "const kept = []; for (let i = 0; i < 200; i++) kept[i % 10] = new Array(1e6).fill(i + 0.5);";
    f.script(&patient, "garbage.js", garbage).is(0, "ok");
    let in_child = format!("require('child_process').execFileSync('node', ['-e', '{garbage}'])");
    f.script(&patient, "parent.js", &in_child).is(0, "ok");
    let table = "const held = new Map(); for (let i = 0; i < 1.6e7; i++) held.set(i, [i]);";
    f.script(&[&patient[..], &["--memory", "256MiB"]].concat(), "table.js", table).stopped_by("memory");
}
