//! Which arguments of a call name a file, and what the call does with it.

use super::Use::{self, *};
use qharden_policy::Access;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Name {
    /// The address of a path, which starts at this descriptor if it is relative.
    At(i32, u64),
    Descriptor(i32),
    /// The address and length of a `sockaddr`.
    Socket(u64, u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub(super) name: Name,
    pub(super) usage: Use,
}

fn of_open(flags: u64) -> Use {
    let has = |bits: i32| flags as i32 & bits != 0;
    match () {
        () if has(libc::O_PATH) => Look,
        () if has(libc::O_CREAT) => Entry,
        () if has(libc::O_ACCMODE | libc::O_TRUNC) => Write,
        () => Read,
    }
}

fn of_access(mode: u64) -> Use {
    match mode as i32 {
        mode if mode & libc::W_OK != 0 => Ask(Access::Write),
        mode if mode & libc::X_OK != 0 => Ask(Access::Execute),
        _ => Look,
    }
}

pub(super) fn of(syscall: &str, args: &[u64; 6]) -> [Option<Operand>; 2] {
    let path = |index: usize, usage| Some(Operand { name: Name::At(libc::AT_FDCWD, args[index]), usage });
    let at =
        |index: usize, usage| Some(Operand { name: Name::At(args[index] as i32, args[index + 1]), usage });
    let descriptor =
        |index: usize, usage| Some(Operand { name: Name::Descriptor(args[index] as i32), usage });
    let socket =
        |index: usize, usage| Some(Operand { name: Name::Socket(args[index], args[index + 1]), usage });
    let first = match syscall {
        "open" => path(0, of_open(args[1])),
        "openat" => at(0, of_open(args[2])),
        "openat2" => at(0, Read),
        "stat" | "lstat" | "statfs" | "readlink" | "chdir" | "getxattr" | "lgetxattr" | "listxattr"
        | "llistxattr" => path(0, Look),
        "newfstatat" | "statx" | "readlinkat" => at(0, Look),
        "access" => path(0, of_access(args[1])),
        "faccessat" | "faccessat2" => at(0, of_access(args[2])),
        "inotify_add_watch" => path(1, Read),
        "truncate" | "chmod" | "chown" | "lchown" | "utime" | "utimes" | "setxattr" | "lsetxattr"
        | "removexattr" | "lremovexattr" => path(0, Write),
        "utimensat" if args[1] == 0 => descriptor(0, Write),
        "fchmodat" | "fchmodat2" | "fchownat" | "futimesat" | "utimensat" => at(0, Write),
        "fchmod" | "fchown" | "fsetxattr" | "fremovexattr" => descriptor(0, Write),
        "creat" | "mkdir" | "mknod" | "rmdir" | "unlink" => path(0, Entry),
        "mkdirat" | "mknodat" | "unlinkat" => at(0, Entry),
        "symlink" => path(1, Entry),
        "symlinkat" => at(1, Entry),
        "rename" | "link" => return [path(0, Entry), path(1, Entry)],
        "renameat" | "renameat2" | "linkat" => return [at(0, Entry), at(2, Entry)],
        "execve" => path(0, Execute),
        "execveat" => at(0, Execute),
        "mmap" if args[2] as i32 & libc::PROT_EXEC != 0 && args[3] as i32 & libc::MAP_ANONYMOUS == 0 => {
            descriptor(4, Execute)
        }
        "bind" => socket(1, Entry),
        "connect" => socket(1, Write),
        "sendto" if args[4] != 0 => socket(4, Write),
        _ => None,
    };
    [first, None]
}

/// Whether a link in the last place of the path is followed. One that is only looked at counts as
/// followed, because a grant cannot show a link without its target.
pub(super) fn follows_last_link(syscall: &str, usage: Use) -> bool {
    usage != Entry || ["open", "openat", "creat"].contains(&syscall)
}
