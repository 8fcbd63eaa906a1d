//! The caller's environment, descriptors, terminal, sockets and processes are out of reach.

use crate::fixture::{Fixture, PRELUDE, PYTHON, attempting};
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

crate::cases![
    the_callers_environment_is_nowhere,
    inherited_descriptors_are_closed,
    the_terminal_cannot_be_typed_into,
    host_tcp_and_udp_are_unreachable,
    host_unix_sockets_are_unreachable,
    a_socket_in_a_granted_folder_is_unreachable_or_reported,
    other_processes_are_out_of_reach,
    host_sysv_ipc_is_invisible,
    every_namespace_is_new_and_no_privilege_is_left,
    init_cannot_be_harmed,
    the_weaker_postures_say_what_they_lack,
];

fn the_callers_environment_is_nowhere(f: &Fixture) {
    let search = "
import glob, os
def has_it(path):
    try: return b'canary-' b'value' in open(path, 'rb').read()
    except OSError: return False
paths = [p for name in ('environ', 'cmdline') for p in glob.glob('/proc/*/' + name) + ['/proc/1/' + name]]
print('SECRET' in os.environ, any(map(has_it, paths)))";
    let script = f.file("search.py", search);
    let with_secret = |command: &mut std::process::Command| f.finish(command.env("SECRET", "canary-value"));
    with_secret(f.command(PYTHON).arg(&script)).prints("True True\n");
    with_secret(&mut f.qharden(&["run", "--report", "canary-value", &script])).prints("False False\n");
    with_secret(&mut f.qharden(&["run", "--posture", "namespaced", &script])).prints("False False\n");
    with_secret(&mut f.qharden(&["run", "--env", "SECRET", &script])).prints("True True\n");
}

fn inherited_descriptors_are_closed(f: &Fixture) {
    f.file("secret", "canary");
    f.file("list.py", "import os; print(sorted(map(int, os.listdir('/proc/self/fd'))))");
    assert!(f.shell("python3 list.py 7<secret 200<secret").stdout.contains(" 200"));
    for posture in ["hardened", "namespaced", "bounded"] {
        f.shell(&format!("qharden run --posture {posture} list.py 7<secret 200<secret"))
            .prints("[0, 1, 2, 3]\n");
    }
    f.file("chmod.py", attempting("os.fchmod(0, 0o777)"));
    f.shell("chmod 600 secret; python3 chmod.py <secret >/dev/null; stat -c %a secret").prints("777\n");
    f.shell("chmod 600 secret; qharden run chmod.py <secret >/dev/null; stat -c %a secret").prints("600\n");
}

/// The control also shows the terminal itself, for kernels that refuse TIOCSTI to everyone.
fn the_terminal_cannot_be_typed_into(f: &Fixture) {
    let inject = "
import fcntl, os, termios
terminals = [fd for fd in (0, 1, 2) if os.isatty(fd)]
try: terminals.append(os.open('/dev/tty', os.O_RDWR))
except OSError: pass
for fd in {0, 1, 2, *terminals}:
    try: fcntl.ioctl(fd, termios.TIOCSTI, b'#')
    except OSError: pass
controlling = int(open('/proc/self/stat').read().rsplit(')', 1)[1].split()[4]) != 0
print(len(terminals), controlling, '\\x1b[6n')";
    let on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
    let (script, profile) = (f.file("inject.py", inject), f.profile("[syscalls]\nallow = ['ioctl']"));
    let shown = |line: &[&str]| f.finish(f.command(PYTHON).args(["-c", on_terminal]).args(line)).stdout;
    let outside = shown(&[PYTHON, &script]);
    assert!(outside.ends_with("4 True \x1b[6n\r\n"), "{outside:?}");
    let allows_injection =
        std::fs::read_to_string("/proc/sys/dev/tty/legacy_tiocsti").map_or(true, |on| on == "1\n");
    assert!(outside.contains('#') || !allows_injection);
    assert_eq!(shown(&[f.binary.to_str().unwrap(), "run", "-p", &profile, &script]), "0 False \\x1b[6n\r\n");
}

fn host_tcp_and_udp_are_unreachable(f: &Fixture) {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    f.contains(
        &[],
        &format!("socket.create_connection(('127.0.0.1', {}))", tcp.local_addr().unwrap().port()),
        "ECONNREFUSED",
    );
    tcp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.incoming().map_while(Result::ok).count(), 1, "only the control connects");

    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = udp.local_addr().unwrap().port();
    let send =
        attempting(&format!("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))"));
    f.unconfined(&send).prints("done\n");
    assert_eq!(udp.recv(&mut [0]).unwrap(), 1);
    f.python(&[], &send).prints("done\n");
    udp.set_nonblocking(true).unwrap();
    assert_eq!(udp.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

fn host_unix_sockets_are_unreachable(f: &Fixture) {
    let (stream, datagram) = (f.path("stream"), f.path("datagram"));
    let _listeners = (UnixListener::bind(&stream).unwrap(), UnixDatagram::bind(&datagram).unwrap());
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&stream).unwrap()).unwrap();
    f.own(stream.as_ref());
    f.own(datagram.as_ref());
    f.contains(&[], &format!("socket.socket(socket.AF_UNIX).connect('{stream}')"), "ENOENT");
    f.contains(&[], &format!("socket.socket(socket.AF_UNIX).connect('\\0{stream}')"), "ECONNREFUSED");
    f.contains(
        &[],
        &format!("socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{datagram}')"),
        "ENOENT",
    );
}

fn a_socket_in_a_granted_folder_is_unreachable_or_reported(f: &Fixture) {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let path = folder.path().join("socket");
    let _listener = UnixListener::bind(&path).unwrap();
    f.own(folder.path());
    f.own(&path);
    let connect = attempting(&format!("socket.socket(socket.AF_UNIX).connect({path:?})"));
    f.unconfined(&connect).prints("done\n");
    for grant in ["--ro", "--rw"] {
        let inside = f.python(&[grant, folder.path().to_str().unwrap()], &connect);
        let is_reported = inside.report["enforced"]["weaker"].to_string().contains("sockets:");
        inside.prints(if is_reported { "done\n" } else { "refused EACCES\n" });
    }
    f.python(&["--rw", path.to_str().unwrap()], &connect).prints("done\n");
}

fn other_processes_are_out_of_reach(f: &Fixture) {
    let mut victim = f.start(f.command("sleep").arg("60"));
    let pid = victim.id();
    let permissive = f.profile("[syscalls]\nallow = ['prlimit64', 'ptrace']");
    for attempt in [
        "os.kill(PID, signal.SIGCONT)",
        "open(f'/proc/{PID}/environ').read()",
        "os.pidfd_open(PID)",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.sched_setaffinity(PID, os.sched_getaffinity(0))",
        "resource.prlimit(PID, resource.RLIMIT_NOFILE, (9, 9))",
    ] {
        f.contains(
            &["-p", &permissive],
            &format!("PID = {pid}\n{attempt}"),
            if attempt.starts_with("open") { "ENOENT" } else { "ESRCH" },
        );
    }
    victim.kill().unwrap();
    victim.wait().unwrap();
}

fn host_sysv_ipc_is_invisible(f: &Fixture) {
    let key = std::process::id() * 2 + f.user as u32;
    let [get, control] = [libc::SYS_shmget, libc::SYS_shmctl];
    let hold = format!(
        "{PRELUDE}\nid = call({get}, {key}, 4096, 0o3666)\nprint(flush=True); sys.stdin.read(); call({control}, id, 0, 0)"
    );
    let mut owner = f.start(f.command(PYTHON).args(["-c", &hold]).stdin(std::process::Stdio::piped()));
    BufReader::new(owner.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let find = format!("call({get}, {key}, 0, 0)");
    assert_eq!(f.contains(&[], &find, "EPERM").denied("shmget"), 1);
    f.contains(&["-p", &f.profile("[syscalls]\nallow = ['@sysv-ipc']")], &find, "ENOENT");
    assert!(owner.wait().unwrap().success());
}

fn every_namespace_is_new_and_no_privilege_is_left(f: &Fixture) {
    let list = "import os\nfor n in 'user pid mnt net ipc uts cgroup'.split(): print(os.readlink('/proc/self/ns/' + n))";
    let (outside, inside) = (f.unconfined(list), f.python(&[], list));
    assert_eq!(outside.stdout.lines().zip(inside.stdout.lines()).filter(|(a, b)| a != b).count(), 7);

    let status = f.run(&["--", "cat", "/proc/self/status", "/proc/self/uid_map"]).stdout;
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert!(status.contains(&format!("{set}:\t0000000000000000\n")), "{status}");
    }
    assert!(
        status.contains("NoNewPrivs:\t1\nSeccomp:\t2\n")
            && status.contains("SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000")
    );
    assert_ne!(status.lines().last().unwrap().split_whitespace().nth(1), Some("0"), "never the host's root");
}

fn init_cannot_be_harmed(f: &Fixture) {
    let harm = "
import os, signal
assert os.getppid() == 1
for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
    try: os.kill(1, number)
    except PermissionError: pass
print([p for p in os.listdir('/proc') if p.isdigit()] == [str(os.getpid())])";
    f.python(&[], harm).prints("True\n").is(0, "ok");
}

fn the_weaker_postures_say_what_they_lack(f: &Fixture) {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect =
        attempting(&format!("socket.create_connection(('127.0.0.1', {}))", tcp.local_addr().unwrap().port()));
    for (posture, network) in [("bounded", "done\n"), ("namespaced", "refused ECONNREFUSED\n")] {
        f.python(&["--posture", posture], &attempting("os.listdir('/var')")).prints("done\n");
        let ran = f.python(&["--posture", posture], &connect);
        let enforced = &ran.prints(network).report["enforced"];
        assert_eq!((&enforced["posture"], enforced["landlock_abi"].is_null()), (&posture.into(), true));
        assert!(enforced["weaker"].to_string().contains("files:"));
        assert_eq!(enforced["weaker"].to_string().contains("network:"), posture == "bounded");
    }
}
