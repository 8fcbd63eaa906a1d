//! Whether a task that exited with 0 has passed.

use super::Whitespace;
use crate::error::{Context, Result};
use crate::launch::Outcome;
use crate::report::Status;

/// What a run must do besides exit with 0.
#[derive(Clone, Debug, Default)]
pub(crate) struct Oracle {
    pub(super) token: Option<String>,
    pub(super) expected_stdout: Option<String>,
}

pub(crate) fn new_token() -> Result<String> {
    Ok(format!("qh{:016x}", crate::sys::random().cannot("get random bytes")?))
}

impl Oracle {
    /// Takes the token out of stderr, and corrects a status of `ok`. Without `whitespace`, stdout is not compared.
    pub(crate) fn judge(&self, outcome: &mut Outcome, whitespace: Option<Whitespace>) {
        let stderr = String::from_utf8_lossy(&outcome.stderr).into_owned();
        let has_ended = self.token.as_ref().is_none_or(|token| stderr.contains(token));
        self.token.iter().for_each(|token| outcome.stderr = stderr.replace(token, "").into_bytes());
        let expected = whitespace.zip(self.expected_stdout.as_ref());
        let report = &mut outcome.report;
        (report.status, report.message) =
            match expected.and_then(|(way, expected)| way.difference(&outcome.stdout, expected.as_bytes())) {
                _ if report.status != Status::Ok => return,
                _ if !has_ended => (
                    Status::EarlyExit,
                    Some("the program exited with 0 before its test had run to its end".to_owned()),
                ),
                Some(difference) => (Status::WrongOutput, Some(difference)),
                None => return,
            };
    }
}
