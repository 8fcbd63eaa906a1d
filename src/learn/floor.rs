//! What a profile needs although no trace of a successful run shows it.

use qharden_runtime::trace::shape::{Fate, Shape};

const FLOOR: [(&str, &str); 7] = [
    ("write writev dup2 dup3", "printing"),
    ("openat read close lseek newfstatat", "a traceback reads its source"),
    ("brk munmap mremap madvise futex sched_yield", "libc's allocator and locks"),
    (
        "rt_sigaction rt_sigprocmask rt_sigreturn getpid gettid kill tgkill",
        "handling a signal, and dying of one",
    ),
    ("restart_syscall", "a call resumes after a stop"),
    ("exit exit_group", "exiting"),
    ("clock_gettime clock_getres gettimeofday time", "the vDSO falls back on it"),
];

/// The first has each of the others as its spelling in a later libc, or on another architecture.
const SPELLINGS: [&str; 33] = [
    "access faccessat",
    "faccessat2 faccessat",
    "chmod fchmodat",
    "chown fchownat",
    "lchown fchownat",
    "creat openat",
    "dup2 dup3",
    "epoll_create epoll_create1",
    "epoll_wait epoll_pwait",
    "eventfd eventfd2",
    "getdents getdents64",
    "getpgrp getpgid",
    "link linkat",
    "lstat newfstatat",
    "mkdir mkdirat",
    "mknod mknodat",
    "nanosleep clock_nanosleep",
    "newfstatat fstat",
    "open openat",
    "pause ppoll",
    "pipe pipe2",
    "poll ppoll",
    "readlink readlinkat",
    "rename renameat renameat2",
    "renameat renameat2",
    "rmdir unlinkat",
    "select pselect6",
    "stat newfstatat",
    "symlink symlinkat",
    "unlink unlinkat",
    "utime utimensat",
    "utimes utimensat",
    "alarm setitimer",
];

fn shape(syscall: &'static str, leading: &[u64]) -> Shape {
    let args = std::array::from_fn(|index| leading.get(index).copied().unwrap_or(0));
    Shape { syscall, args, fate: Fate::Allowed, is_in_base: false, surface: None }
}

/// Each call with its reason.
pub(super) fn calls() -> impl Iterator<Item = (Shape, &'static str)> {
    let whole =
        FLOOR.into_iter().flat_map(|(names, why)| names.split(' ').map(move |name| (shape(name, &[]), why)));
    let terminal = [libc::TCGETS, libc::TCGETS2, libc::TIOCGWINSZ, libc::FIONBIO, libc::FIOCLEX]
        .map(|request| (shape("ioctl", &[0, request]), "printing"));
    let memory = ["mmap", "mprotect"].map(|name| (shape(name, &[]), "libc's allocator and locks"));
    let flags =
        [libc::F_GETFD, libc::F_SETFD, libc::F_GETFL, libc::F_SETFL, libc::F_DUPFD, libc::F_DUPFD_CLOEXEC];
    let flags = flags.map(|command| (shape("fcntl", &[0, command as u64]), "a traceback reads its source"));
    whole.chain(terminal).chain(memory).chain(flags)
}

pub(super) fn other_spellings(syscall: &str) -> Vec<Shape> {
    match syscall {
        "fork" | "vfork" => vec![shape("clone", &[libc::SIGCHLD as u64])],
        _ => {
            let line = SPELLINGS.iter().find_map(|line| line.strip_prefix(syscall)?.strip_prefix(' '));
            line.into_iter().flat_map(|others| others.split(' ')).map(|name| shape(name, &[])).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use qharden_policy::tables::known_name;

    #[test]
    fn the_floor_names_only_ordinary_syscalls() {
        let spellings = SPELLINGS.iter().flat_map(|line| line.split(' ')).map(|name| shape(name, &[]));
        for Shape { syscall, args, .. } in calls().map(|(shape, _)| shape).chain(spellings) {
            assert!(
                known_name(syscall).is_some()
                    && qharden_policy::profile::surfaces::of_call(syscall, &args).is_none(),
                "{syscall}"
            );
        }
    }
}
