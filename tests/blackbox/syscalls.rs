//! The filter on the real kernel: what it refuses, how it answers, and what the report says.

use crate::fixture::{Fixture, PRELUDE, attempting};

crate::cases![
    the_kernels_wider_surface_is_refused_and_named,
    swallowed_refusals_are_counted_and_success_stays_quiet,
    a_failure_after_a_refusal_is_denied_and_its_fix_works,
    a_quiet_refusal_does_not_excuse_a_failure,
    the_profile_chooses_errno_or_kill,
    arguments_are_compared_at_their_true_width,
    foreign_abis_end_the_run: "/lib64/ld-linux-x86-64.so.2",
    python_strict_allows_no_process_and_no_socket,
    an_empty_policy_still_reports,
    the_program_cannot_install_its_own_listener,
    a_name_lookup_is_reported_as_the_network,
];

fn the_kernels_wider_surface_is_refused_and_named(f: &Fixture) {
    use libc::*;
    let new_user = CLONE_NEWUSER;
    let clone = format!("if call({SYS_clone}, {new_user} | 17, 0, 0, 0, 0) == 0: os._exit(0)");
    let mount = format!(
        "u, g = os.getuid(), os.getgid()\nlibc.unshare({new_user} | {CLONE_NEWNS})\ncall({SYS_mount}, b'none', b'/dev/shm', b'tmpfs', 0, 0)"
    );
    for (name, attempt) in [
        ("unshare", format!("call({SYS_unshare}, {new_user})")),
        ("clone", clone),
        ("mount", mount),
        ("io_uring_setup", format!("call({SYS_io_uring_setup}, 1, ctypes.create_string_buffer(120))")),
        ("add_key", format!("call({SYS_add_key}, b'user', b'test', b'x', 1, {KEY_SPEC_PROCESS_KEYRING})")),
        ("keyctl", format!("call({SYS_keyctl}, 0, {KEY_SPEC_PROCESS_KEYRING}, 1)")),
        ("ptrace", format!("call({SYS_ptrace}, 0, 0, 0, 0)")),
        ("socket", "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 4)".to_owned()),
    ] {
        assert_eq!(f.contains(&["-p", &f.profile("")], &attempt, "EPERM").denied(name), 1, "{name}");
        let lacking = match name {
            "socket" => "EAFNOSUPPORT",
            "io_uring_setup" | "add_key" | "keyctl" => "ENOSYS",
            _ => "EPERM",
        };
        assert_eq!(f.contains(&[], &attempt, lacking).denied(name), 1, "{name}");
    }
    let clone3 = format!(
        "if call({SYS_clone3}, (ctypes.c_uint64 * 8)({new_user}, 0, 0, 0, 17), 64) == 0: os._exit(0)"
    );
    f.contains(&[], &clone3, "ENOSYS");
}

fn swallowed_refusals_are_counted_and_success_stays_quiet(f: &Fixture) {
    let ran =
        f.python(&[], &format!("{PRELUDE}\nfor _ in range(1000): libc.syscall({}, 0)", libc::SYS_ptrace));
    assert_eq!((ran.is(0, "ok").denied("ptrace"), ran.stderr.as_str()), (1000, ""));
}

fn a_failure_after_a_refusal_is_denied_and_its_fix_works(f: &Fixture) {
    let code = "import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 4); socket.socket()";
    let ran = f.python(&["-p", &f.profile("")], code);
    ran.is(1, "denied").says(&["socket(domain=AF_NETLINK, type=SOCK_RAW|SOCK_CLOEXEC"]);
    let fix = ran.report["denials"][0]["fix"].as_str().unwrap();
    let rule = &fix[fix.find('{').unwrap()..=fix.rfind('}').unwrap()];
    f.python(&["-p", &f.profile(&format!("[syscalls]\nrule = [{rule}]"))], code).is(0, "ok");
}

fn a_quiet_refusal_does_not_excuse_a_failure(f: &Fixture) {
    let code = format!("{PRELUDE}\ncall({}, 0)", libc::SYS_ptrace);
    f.python(&[], &code).is(1, "denied").says(&["ptrace", "kernel.allow"]);
    f.python(&["-p", &f.profile("")], &code).is(1, "denied").says(&["ptrace", "syscalls.allow"]);
    let ran = f.python(&["-p", &f.profile("[syscalls]\nquiet = ['ptrace']")], &code);
    assert_eq!(ran.is(1, "failed").says(&["PermissionError"]).denied("ptrace"), 0);
}

fn the_profile_chooses_errno_or_kill(f: &Fixture) {
    let code = attempting(&format!("call({}, 0)", libc::SYS_ptrace));
    let under = |body: &str| f.python(&["-p", &f.profile(body)], &code);
    under("[syscalls]\nerrno = 'EACCES'").prints("refused EACCES\n");
    under("[[syscalls.rule]]\nname = 'ptrace'\naction = 'deny'\nerrno = 'EIO'").prints("refused EIO\n");
    under("[syscalls]\nallow = ['ptrace']").prints("done\n");
    under("[syscalls]\nallow = ['ptrace']\ndeny = ['ptrace']").prints("refused EPERM\n");
    for kill in ["[syscalls]\ndefault = 'kill'", "[[syscalls.rule]]\nname = 'ptrace'\naction = 'kill'"] {
        let ran = under(kill);
        ran.is(128 + libc::SIGSYS, "denied").says(&["killed for calling ptrace"]);
        assert_eq!((ran.stdout.as_str(), &ran.report["signal"]), ("", &"SIGSYS".into()));
    }
}

fn arguments_are_compared_at_their_true_width(f: &Fixture) {
    let profile =
        f.profile("[[syscalls.rule]]\nname = 'socket'\naction = 'deny'\nargs = { domain = 'AF_INET' }");
    let with_garbage = |family: i32| format!("call({}, 0xbad << 32 | {family}, 1, 0)", libc::SYS_socket);
    f.contains(&["-p", &profile], &with_garbage(libc::AF_INET), "EPERM");
    f.python(&["-p", &profile], &attempting(&with_garbage(libc::AF_UNIX))).prints("done\n");
}

fn foreign_abis_end_the_run(f: &Fixture) {
    // mov eax, 20 (getpid); int 0x80; ret
    let i386 = "m = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 7); m.write(bytes.fromhex('b814000000cd80c3'))\n\
                ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(m)))()";
    for attempt in [i386, "libc.syscall(0x40000000 | 39)"] {
        // A kernel built without 32-bit support answers with SIGSEGV, and leaves nothing to guard.
        if f.unconfined(&attempting(attempt)).stdout == "done\n" {
            let ran = f.python(&[], &attempting(attempt));
            assert_eq!(ran.is(128 + libc::SIGSYS, "denied").denied("foreign_abi"), 1);
        } else {
            assert_eq!(attempt, i386);
        }
    }
}

fn python_strict_allows_no_process_and_no_socket(f: &Fixture) {
    for attempt in [
        "if os.fork() == 0: os._exit(0)",
        "subprocess.run(['true'])",
        "os.waitpid(os.posix_spawn('/usr/bin/true', ['true'], {}), 0)",
        "os.execv('/usr/bin/echo', ['echo', 'done'])",
        "socket.socket()",
        "socket.socketpair()",
    ] {
        let inside = f.contains(&["-p", "python-strict"], attempt, "EPERM");
        assert!(inside.report["denials"][0].is_object(), "{inside:#?}");
    }
    let code = "import threading, getpass; threading.Thread(target=print, args=[getpass.getuser()]).start()";
    f.python(&["-p", "python-strict"], code).prints("sandbox\n");
}

fn an_empty_policy_still_reports(f: &Fixture) {
    let profile =
        f.file("empty.toml", "[filesystem]\nexecute = ['/usr']\nexecute_if_present = ['/lib', '/lib64']");
    assert_eq!(f.run(&["-p", &profile, "--", "true"]).report["status"], "denied");
    f.run(&["-p", &profile, "--", "no-such-program"]).is(127, "error");
}

fn the_program_cannot_install_its_own_listener(f: &Fixture) {
    let install = |flags: u32| {
        format!(
            "libc.prctl(38, 1, 0, 0, 0)\nallow = ctypes.c_uint64(0x7fff0000 << 32 | 6)\n\
             call({}, 1, {flags}, (ctypes.c_uint64 * 2)(1, ctypes.addressof(allow)))",
            libc::SYS_seccomp
        )
    };
    let profile = f.profile("[syscalls]\nallow = ['seccomp']");
    f.contains(&["-p", &profile], &install(8), "EPERM");
    f.python(&["-p", &profile], &attempting(&install(0))).prints("done\n");
}

fn a_name_lookup_is_reported_as_the_network(f: &Fixture) {
    let ran = f.python(&[], "import socket; socket.gethostbyname('name.invalid')");
    assert!(ran.is(1, "denied").says(&["refused the network"]).denied("outbound") > 0);
}
