//! The trusted core of qharden: it builds the sandbox that a [spec] describes, and starts processes in it.
//!
//! It decides nothing. A protection that a spec does not list is not applied, and one that it lists is applied or the
//! start fails. All of qharden's `unsafe` code is here. Read `spec`, `session`, `spawner`, `init` and `restrict`, in that order.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("qharden runs on Linux, on x86-64 and aarch64");

pub mod channel;
pub mod helper;
mod init;
pub mod probe;
pub mod protocol;
pub mod restrict;
pub mod session;
pub mod spawner;
pub mod spec;
pub mod sys;
