//! Runs untrusted code on Linux under namespaces, Landlock and seccomp, and says why it ended.
//!
//! Load a [`Policy`], prepare it as a [`Sandbox`], run [`Job`]s, and read each [`Report`]:
//!
//! ```
//! use qharden::{Job, Limit, Policy, Sandbox, Status};
//!
//! let mut policy = Policy::load("python")?;
//! policy.set_limit(Limit::Memory, "128MiB")?;
//! let sandbox = Sandbox::new(&policy)?;
//!
//! let outcome = sandbox.run(&Job::script("double.py", "print(2 * int(input()))").stdin("21\n"))?;
//! assert_eq!(outcome.report.status, Status::Ok);
//! assert_eq!(outcome.stdout, b"42\n");
//! # Ok::<(), qharden::Error>(())
//! ```

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("qharden runs on Linux, on x86-64 and aarch64");

mod batch;
mod child;
#[doc(hidden)]
pub mod cli;
mod doctor;
mod error;
mod explain;
mod foreign;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod job;
mod launch;
mod learn;
mod meaning;
mod packages;
mod place;
mod plan;
mod policy;
mod probe;
mod profile;
mod proxy;
mod report;
mod review;
mod seccomp;
mod sys;
mod task;
mod text;
mod trace;
mod verify;
mod workers;

pub use error::{Error, ErrorKind};
pub use job::Job;
pub use launch::{Outcome, Sandbox, Workspace};
pub use policy::limits::Limit;
pub use policy::{Access, Policy, Posture};
pub use report::{Breach, Denial, Enforced, ProfileId, Report, Status, Usage};

#[cfg(test)]
mod testing;
