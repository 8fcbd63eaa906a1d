//! What the proxy answers when it does not pass a request on.

use super::Refused;
use std::fmt::Display;

/// The proxy's own answer to a request.
#[derive(Debug)]
pub(super) struct Refusal {
    status: u16,
    text: String,
    /// Unless the fault is the upstream's.
    pub(super) denial: Option<Box<Refused>>,
}

/// The program's text goes into a status line and a report.
fn tame(text: impl Display) -> String {
    text.to_string()
        .chars()
        .take(400)
        .map(|c| if c.is_ascii_graphic() || c == ' ' { c } else { '?' })
        .collect()
}

impl Refusal {
    pub(super) fn denied(kind: &str, name: impl Display, cause: impl Display, fix: impl Display) -> Self {
        let (name, cause, fix) = (tame(name), tame(cause), tame(fix));
        let text = format!("qharden refused {name} ({cause}); {fix}");
        Self { status: 403, text, denial: Some(Refused { kind: kind.to_owned(), name, cause, fix }.into()) }
    }

    pub(super) fn malformed(cause: impl Display) -> Self {
        Self {
            status: 400,
            ..Self::denied("network", "a request", cause, "the proxy takes well-formed HTTP/1 and CONNECT")
        }
    }

    pub(super) fn unreachable(target: impl Display, cause: impl Display) -> Self {
        Self { status: 502, text: tame(format!("qharden cannot reach {target}: {cause}")), denial: None }
    }

    pub(super) fn last_hop() -> Self {
        let text =
            "Max-Forwards ends this request at qharden's proxy, which has no OPTIONS or TRACE of its own";
        Self { status: 501, text: text.to_owned(), denial: None }
    }

    /// Of a failed tunnel, clients show only the status line.
    pub(super) fn response(&self, has_body: bool) -> String {
        let Self { status, text, .. } = self;
        let (length, body) = (text.len() + 1, if has_body { format!("{text}\n") } else { String::new() });
        format!(
            "HTTP/1.1 {status} {text}\r\ncontent-type: text/plain\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}"
        )
    }
}
