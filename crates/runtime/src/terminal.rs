//! Keeps a program's output from steering the terminal that shows it.

use qharden_policy::text::steers_terminal;

/// Spells out control characters and invalid bytes in a stream that may be cut anywhere.
#[derive(Default)]
pub(super) struct Escaper {
    /// The start of a character whose end has not arrived.
    unfinished: Vec<u8>,
}

impl Escaper {
    /// An empty `bytes` marks the end of the stream.
    pub(super) fn escape(&mut self, bytes: &[u8]) -> Vec<u8> {
        let input = [&std::mem::take(&mut self.unfinished), bytes].concat();
        let mut shown = String::with_capacity(input.len());
        let mut chunks = input.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            for c in chunk.valid().chars() {
                match c {
                    // Progress bars and CRLF text need it, and it cannot leave the program's own line.
                    '\r' => shown.push(c),
                    c if steers_terminal(c) && c.is_ascii() => shown += &format!("\\x{:02x}", c as u32),
                    c if steers_terminal(c) => shown.extend(c.escape_unicode()),
                    c => shown.push(c),
                }
            }
            let may_continue =
                std::str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none());
            if may_continue && chunks.peek().is_none() && !bytes.is_empty() {
                self.unfinished = chunk.invalid().to_vec();
            } else {
                shown.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
            }
        }
        shown.into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn escape_in_pieces(bytes: &[u8], piece: usize) -> String {
        let mut escaper = Escaper::default();
        let pieces = bytes.chunks(piece).chain([&[][..]]);
        String::from_utf8(pieces.flat_map(|piece| escaper.escape(piece)).collect()).unwrap()
    }

    #[test]
    fn text_passes_and_escapes_are_spelled_out() {
        assert_eq!(escape_in_pieces("é\t日本\r\n".as_bytes(), 1), "é\t日本\r\n");
        assert_eq!(escape_in_pieces(b"\x1b[2J\xc2\x9b\x9b\xe6", 1), "\\x1b[2J\\u{9b}\\x9b\\xe6");
    }

    proptest! {
        #![proptest_config(qharden_policy::testing::seeded(256))]
        #[test]
        fn nothing_steers_however_the_stream_is_cut(bytes: Vec<u8>, piece in 1usize..8) {
            let shown = escape_in_pieces(&bytes, piece);
            prop_assert!(shown.chars().all(|c| c == '\r' || !steers_terminal(c)));
            prop_assert_eq!(shown, escape_in_pieces(&bytes, usize::MAX));
        }
    }
}
