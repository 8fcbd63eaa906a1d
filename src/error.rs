//! qharden's own failures. What the sandboxed program does is never an [`Error`].

use crate::place::Place;
use nix::errno::Errno;
use std::fmt;

/// Whose problem an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A profile, an option or a job is wrong.
    Input,
    /// This host lacks a layer, or a system call failed.
    Host,
    /// The script, command or interpreter does not exist.
    NotFound,
    /// The command exists but cannot be executed.
    NotExecutable,
}

/// Why qharden could not run a job. The message says where, why and what to change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Set if nothing has run, and a plan that does without this may work.
    pub(crate) lack: Option<Lack>,
    /// Set if nothing has run, and another template may work.
    pub(crate) blames_template: bool,
    /// Set if the host was short of something, so that a later try, beside fewer runs, may work.
    pub(crate) is_passing: bool,
    /// The message begins with it.
    pub(crate) place: Option<Box<Place>>,
}

/// What a host shows that it refuses only when it is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lack {
    Namespaces,
    /// A seccomp listener, of which a process can have only one.
    Listener,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message, lack: None, blames_template: false, is_passing: false, place: None }
    }

    pub(crate) fn showing(self, lack: Option<Lack>) -> Self {
        Self { lack, ..self }
    }

    pub(crate) fn passing(self, is_passing: bool) -> Self {
        Self { is_passing, ..self }
    }

    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn at(place: Place, message: impl fmt::Display) -> Self {
        let error = Self::input(format!("{place}: {message}"));
        Self { place: Some(place.into()), ..error }
    }

    pub(crate) fn host(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Host, message)
    }

    /// Whose problem this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns a failed system call into a host error that says what was being done.
pub(crate) trait Context<T> {
    fn cannot(self, doing: &str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, doing: &str) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let is_passing = cause.raw_os_error().is_some_and(|code| may_pass(Errno::from_raw(code)));
            Error::host(format!("cannot {doing}: {}", describe(cause))).passing(is_passing)
        })
    }
}

/// An OS error in words, without Rust's "(os error N)".
pub(crate) fn describe(cause: impl Into<std::io::Error>) -> String {
    let cause = cause.into();
    match cause.raw_os_error() {
        Some(code) => Errno::from_raw(code).desc().to_owned(),
        None => cause.to_string(),
    }
}

/// Whether a call has failed for want of descriptors or memory, which says nothing of what it was about.
pub(crate) fn is_shortage(errno: Errno) -> bool {
    matches!(errno, Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::ENOBUFS)
}

/// The same, or for want of processes, namespaces or space.
pub(crate) fn may_pass(errno: Errno) -> bool {
    is_shortage(errno) || matches!(errno, Errno::EAGAIN | Errno::ENOSPC | Errno::EUSERS | Errno::ETOOMANYREFS)
}
