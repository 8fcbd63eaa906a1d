//! Whether a run is traced, and what for.

use crate::syscalls::Syscalls;
use std::sync::Arc;

/// What a tracer is to find out.
#[derive(Clone, Debug)]
pub enum Tracing {
    /// All that the program needs, and which of its calls this policy already covers.
    Needs(Option<Arc<Syscalls>>),
    Failures,
}

impl Tracing {
    pub fn base(&self) -> Option<&Syscalls> {
        match self {
            Tracing::Needs(base) => base.as_deref(),
            Tracing::Failures => None,
        }
    }

    pub(super) fn stops_at(&self) -> fn(&str) -> bool {
        /// Frequent calls that no rule or ceiling makes fail.
        const NEVER_REFUSED: &str = "read pread64 readv lseek close fstat getdents64 futex brk munmap mremap \
            mprotect madvise sched_yield clock_gettime clock_nanosleep getpid gettid getrandom rt_sigaction \
            rt_sigprocmask rt_sigreturn poll ppoll pselect6 epoll_wait epoll_pwait wait4 recvfrom";
        match self {
            Tracing::Needs(_) => |_| true,
            Tracing::Failures => |name| !NEVER_REFUSED.split(' ').any(|known| known == name),
        }
    }
}
