//! One line of progress on a terminal, and nothing anywhere else.

use super::print_to_stderr;
use std::io::{self, IsTerminal};
use std::time::Instant;

pub(super) fn show(text: impl FnOnce() -> String) {
    if io::stderr().is_terminal() {
        print_to_stderr(&format!("\r{}\x1b[K", text()));
    }
}

pub(super) fn clear() {
    show(String::new);
}

/// A count, and where the total is known, a bar and the time that is left.
pub(super) struct Bar {
    started: Instant,
    shown: Option<Instant>,
    /// What was done before this process began.
    before: u64,
    total: Option<u64>,
}

impl Bar {
    pub(super) fn new(before: u64, total: Option<u64>) -> Self {
        Self { started: Instant::now(), shown: None, before, total }
    }

    pub(super) fn show(&mut self, done: u64) {
        const WIDTH: u64 = 30;
        if self.shown.is_some_and(|shown| shown.elapsed().as_millis() < 100) {
            return;
        }
        self.shown = Some(Instant::now());
        let rate = (done - self.before) as f64 / self.started.elapsed().as_secs_f64();
        show(|| match self.total.filter(|total| *total >= done) {
            Some(total) => {
                let (bar, left) =
                    ("#".repeat((done * WIDTH / total) as usize), ((total - done) as f64 / rate) as u64);
                format!("[{bar:<30}] {done} of {total}, {rate:.1}/s, ETA {}:{:02}", left / 60, left % 60)
            }
            None => format!("{done} tasks, {rate:.1}/s"),
        });
    }
}
