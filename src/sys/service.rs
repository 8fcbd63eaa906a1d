//! A trusted helper process that, unlike the sandbox's, may allocate and start threads.

use super::process::{Child, exit, pidfd_open};
use nix::Result;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use std::ffi::c_void;
use std::os::fd::RawFd;

/// Runs `body` in a fork that has every signal blocked and only the sorted descriptors `kept`.
///
/// libc makes its own locks usable in a fork, and Rust's library does not. So `body` must not print, nor
/// start a thread except by [`detach`], nor use what its caller shares between threads.
pub(crate) fn start(kept: &[RawFd], body: impl FnOnce() -> i32) -> Result<Child> {
    let blocked_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the child never returns to its caller's frames, whose descriptors it has closed.
    let forked = Errno::result(unsafe { libc::fork() });
    if forked == Ok(0) {
        let run = || super::fd::close_all_but(kept).map_or(1, |()| body());
        exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_or(1));
    }
    let _ = blocked_before.thread_set_mask();
    forked.and_then(|pid| Ok(Child { pid, pidfd: pidfd_open(pid)? }))
}

/// Starts a thread that nobody waits for.
pub(crate) fn detach<F: FnOnce() + Send + 'static>(body: F) -> Result<()> {
    const STACK: usize = 512 << 10;
    extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
        // SAFETY: the pointer is the box that was given up below.
        (unsafe { Box::from_raw(body.cast::<F>()) })();
        std::ptr::null_mut()
    }
    let body = Box::into_raw(Box::new(body));
    // SAFETY: the attributes are initialised before use, and either the thread or this function takes the box back.
    unsafe {
        let (mut attributes, mut thread) = (std::mem::zeroed(), std::mem::zeroed());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, STACK);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        match libc::pthread_create(&mut thread, &attributes, run::<F>, body.cast()) {
            0 => Ok(()),
            errno => {
                drop(Box::from_raw(body));
                Err(Errno::from_raw(errno))
            }
        }
    }
}

/// Names are then looked up in /etc/hosts and by DNS alone: a static program cannot safely load the host's modules.
pub(crate) fn use_built_in_resolver() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                line: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both are C strings.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
