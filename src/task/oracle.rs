//! Whether a task that exited with 0 has passed.

use super::Whitespace;
use qharden_policy::error::{Context, Result};
use qharden_runtime::Outcome;
use qharden_runtime::report::Status;

/// What a run must do besides exit with 0.
#[derive(Clone, Debug, Default)]
pub(crate) struct Oracle {
    pub(super) token: Option<String>,
    pub(super) expected_stdout: Option<String>,
}

pub(crate) fn new_token() -> Result<String> {
    Ok(format!("qh{:016x}", qharden_core::sys::random().cannot("get random bytes")?))
}

/// Says whether it was there.
fn remove(stream: &mut Vec<u8>, token: &[u8]) -> bool {
    let (length, mut end) = (stream.len(), stream.len());
    while let Some(start) = stream[..end].windows(token.len()).rposition(|window| window == token) {
        stream.drain(start..start + token.len());
        end = start;
    }
    stream.len() < length
}

impl Oracle {
    /// Takes the token out of the output, and corrects a status of `ok`. Without `whitespace`, stdout is not compared.
    pub(crate) fn judge(&self, outcome: &mut Outcome, whitespace: Option<Whitespace>) {
        let has_ended = self.token.as_ref().is_none_or(|token| {
            [&mut outcome.stdout, &mut outcome.stderr]
                .map(|stream| remove(stream, token.as_bytes()))
                .contains(&true)
        });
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
