//! One line of progress on a terminal, and nothing anywhere else.

use super::print_to_stderr;
use std::io::{self, IsTerminal};

pub(super) fn show(text: impl FnOnce() -> String) {
    if io::stderr().is_terminal() {
        print_to_stderr(&format!("\r{}\x1b[K", text()));
    }
}

pub(super) fn clear() {
    show(String::new);
}
