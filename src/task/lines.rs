//! The lines of a task file, in bounded memory.

use std::io::{self, BufRead, BufReader, Read};

const LONGEST_LINE: u64 = 64 << 20;

/// Each line that is not blank, with its number. A line that is too long is an `Err` inside.
pub(crate) struct Lines<'a> {
    reader: Box<dyn BufRead + Send + 'a>,
    number: u64,
}

pub(crate) type Line = (u64, Result<Vec<u8>, String>);

impl<'a> Lines<'a> {
    /// The text may be compressed with gzip.
    pub(crate) fn new(source: impl Read + Send + 'a) -> io::Result<Self> {
        let mut plain = BufReader::new(source);
        let reader: Box<dyn BufRead + Send> = match plain.fill_buf()?.first() {
            Some(0x1f) => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(plain))),
            _ => Box::new(plain),
        };
        Ok(Self { reader, number: 0 })
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        loop {
            let mut line = Vec::new();
            if (&mut self.reader).take(LONGEST_LINE + 1).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            self.number += 1;
            if self.number == 1
                && matches!(
                    line[..],
                    [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 1..=255, 0, ..] | [1..=255, 0, _, 0, ..]
                )
            {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            if line.len() as u64 > LONGEST_LINE && !line.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
                return Ok(Some((self.number, Err("the line is longer than 64MiB".to_owned()))));
            }
            // Files that were joined with `cat` have one at the start of each part.
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
            if !text.trim_ascii().is_empty() {
                return Ok(Some((self.number, Ok(text.trim_ascii_end().to_vec()))));
            }
        }
    }
}

impl Iterator for Lines<'_> {
    type Item = io::Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
