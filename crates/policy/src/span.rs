//! A stretch of a file, for messages that point at it.

use crate::text::printable;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub file: Arc<str>,
    text: Arc<str>,
    span: Range<usize>,
}

const OPTION: &str = "an option";

/// Both count from 1.
pub fn line_and_column(text: &str, offset: usize) -> (usize, usize) {
    let before = text.get(..offset).unwrap_or("");
    let line = before.bytes().filter(|byte| *byte == b'\n').count() + 1;
    (line, before.rsplit('\n').next().unwrap_or("").chars().count() + 1)
}

impl Span {
    pub(crate) fn start_of(file: &str, text: &str) -> Self {
        Self { file: file.into(), text: text.into(), span: 0..0 }
    }

    /// Stands for something that the command line has set.
    pub fn of_option(text: &str) -> Self {
        Self::start_of(OPTION, text).at(0..text.len())
    }

    pub fn is_option(&self) -> bool {
        &*self.file == OPTION
    }

    /// Another stretch of the same file.
    pub fn at(&self, span: Range<usize>) -> Self {
        Self { span, ..self.clone() }
    }

    /// The same place, with nothing else on its line: what is there may be a secret.
    pub fn alone(&self) -> Self {
        let (line, column) = self.line_and_column();
        let before = "\n".repeat(line - 1) + &" ".repeat(column - 1);
        let text = before.clone() + self.text.get(self.span.clone()).unwrap_or("");
        Self { file: self.file.clone(), span: before.len()..text.len(), text: text.into() }
    }

    /// Cheaper than `==`, for places of one reading.
    pub fn is(&self, other: &Self) -> bool {
        self.span == other.span && Arc::ptr_eq(&self.text, &other.text)
    }

    pub fn line_and_column(&self) -> (usize, usize) {
        line_and_column(&self.text, self.span.start)
    }

    /// The part of its first line that is worth showing: before the stretch, the stretch, and after it.
    pub fn excerpt(&self) -> [String; 3] {
        const AROUND: usize = 50;
        let is_in_line = |c: &char| !matches!(c, '\n' | '\r' | '\u{feff}');
        let part = |range: Option<&str>, most| {
            range.unwrap_or("").chars().take_while(is_in_line).take(most).collect::<String>()
        };
        let before = self.text.get(..self.span.start).unwrap_or("").chars().rev().take_while(is_in_line);
        let before: String = Vec::from_iter(before.take(AROUND)).into_iter().rev().collect();
        let marked = part(self.text.get(self.span.clone()), 2 * AROUND);
        let after = part(self.text.get(self.span.start + marked.len()..), AROUND);
        [before, marked, after].map(|text| printable(&text).replace('\t', " "))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_option() {
            return f.write_str(&self.file);
        }
        let (line, column) = self.line_and_column();
        write!(f, "{}:{line}:{column}", self.file)
    }
}
