//! HTTP/1 messages. Each is parsed and written anew, so that the proxy and the next hop agree where it ends.

use qharden_policy::egress::HOP_BY_HOP;
use std::fmt::Display;
use std::io::{self, BufRead, Read};

const LONGEST_HEAD: u64 = 64 << 10;
const MOST_HEADERS: usize = 128;
const MOST_EMPTY_LINES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// No body, and no header that speaks of one.
    Nothing,
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head {
    pub method: String,
    pub target: String,
    pub status: u16,
    reason: String,
    /// The 1 of HTTP/1.1.
    pub minor: u8,
    pub headers: Vec<(String, Vec<u8>)>,
    /// The proxy's own headers, which the sender cannot remove by naming them in `Connection`.
    pub(super) added: Vec<(String, Vec<u8>)>,
}

pub(super) fn invalid(cause: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// Lines up to and with an empty one. `None` if the stream ends before the first.
fn read_block(from: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let (mut block, mut from) = (Vec::new(), from.take(LONGEST_HEAD));
    loop {
        let start = block.len();
        from.read_until(b'\n', &mut block)?;
        match &block[start..] {
            b"\r\n" | b"\n" => return Ok(Some(block)),
            [.., b'\n'] => {}
            _ if block.is_empty() => return Ok(None),
            _ if from.limit() == 0 => return Err(invalid("its head is longer than 64KiB")),
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

/// Some clients end a body with a line break that its length does not count.
fn skip_empty_lines(from: &mut impl BufRead) -> io::Result<()> {
    for _ in 0..MOST_EMPTY_LINES {
        let has_return = from.fill_buf()?.starts_with(b"\r");
        from.consume(has_return.into());
        match from.fill_buf()?.first() {
            Some(b'\n') => from.consume(1),
            _ if has_return => return Err(invalid("it is not HTTP")),
            _ => break,
        }
    }
    Ok(())
}

fn owned(headers: &[httparse::Header]) -> Vec<(String, Vec<u8>)> {
    headers.iter().map(|header| (header.name.to_owned(), header.value.to_vec())).collect()
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok().filter(|_| digits.iter().all(u8::is_ascii_digit))?.parse().ok()
}

fn whole(parsed: httparse::Result<usize>) -> io::Result<()> {
    parsed.map_err(invalid)?.is_complete().then_some(()).ok_or_else(|| invalid("its head is cut short"))
}

impl Head {
    pub fn request(from: &mut impl BufRead) -> io::Result<Option<Self>> {
        skip_empty_lines(from)?;
        // TLS and SOCKS would wait for an answer, and never send the end of a line.
        if from.fill_buf()?.first().is_some_and(|first| !first.is_ascii_alphabetic()) {
            return Err(invalid("it is not HTTP"));
        }
        let Some(block) = read_block(from)? else { return Ok(None) };
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        whole(request.parse(&block))?;
        let [method, target] = [request.method, request.path].map(|part| part.unwrap_or_default().to_owned());
        let (minor, headers) = (request.version.unwrap_or(1), owned(request.headers));
        let head = Self { method, target, minor, headers, ..Self::default() };
        if head.values("host").count() > 1 {
            return Err(invalid("it has more than one Host"));
        }
        Ok(Some(head))
    }

    pub fn response(from: &mut impl BufRead) -> io::Result<Option<Self>> {
        let Some(block) = read_block(from)? else { return Ok(None) };
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let mut parser = httparse::ParserConfig::default();
        whole(
            parser.allow_spaces_after_header_name_in_responses(true).parse_response(&mut response, &block),
        )?;
        let (status, reason) = (response.code.unwrap_or(502), response.reason.unwrap_or_default().to_owned());
        let (minor, headers) = (response.version.unwrap_or(1), owned(response.headers));
        Ok(Some(Self { status, reason, minor, headers, ..Self::default() }))
    }

    pub(super) fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let named = self.headers.iter().filter(move |(known, _)| known.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.as_slice())
    }

    pub(super) fn lists(&self, name: &str, word: &str) -> bool {
        let mut words = self.values(name).flat_map(|value| value.split(|byte| *byte == b','));
        words.any(|found| found.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
    }

    pub(super) fn ends_connection(&self) -> bool {
        self.minor == 0 || self.lists("connection", "close")
    }

    /// Takes this hop off `Max-Forwards`, and says whether the request may go on.
    pub(super) fn count_hop(&mut self) -> bool {
        let is_counted = ["OPTIONS", "TRACE"].contains(&self.method.as_str());
        for (name, value) in &mut self.headers {
            match number(value).filter(|_| is_counted && name.eq_ignore_ascii_case("max-forwards")) {
                Some(0) => return false,
                Some(left) => *value = (left - 1).to_string().into(),
                None => {}
            }
        }
        true
    }

    /// `otherwise` is what no header at all means.
    pub fn framing(&self, otherwise: Framing) -> io::Result<Framing> {
        let [lengths, codings] =
            ["content-length", "transfer-encoding"].map(|name| Vec::from_iter(self.values(name)));
        match (&lengths[..], &codings[..]) {
            ([], []) => Some(otherwise),
            ([length], []) => number(length).map(Framing::Length),
            ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") && self.minor == 1 => {
                Some(Framing::Chunked)
            }
            _ => None,
        }
        .ok_or_else(|| invalid("its length is ambiguous"))
    }

    pub fn write_request(&self, target: &str, host: &str, framing: Framing) -> Vec<u8> {
        self.write(format!("{} {target} HTTP/1.1\r\nHost: {host}\r\n", self.method), framing)
    }

    pub(super) fn write_response(&self, framing: Framing, is_last: bool) -> Vec<u8> {
        let closing = if is_last { "Connection: close\r\n" } else { "" };
        self.write(format!("HTTP/1.1 {:03} {}\r\n{closing}", self.status, self.reason), framing)
    }

    fn write(&self, start: String, framing: Framing) -> Vec<u8> {
        let mut bytes = start.into_bytes();
        let is_for_this_hop = |name: &str| {
            HOP_BY_HOP.iter().any(|own| own.eq_ignore_ascii_case(name)) || self.lists("connection", name)
        };
        for (name, value) in self.headers.iter().filter(|(name, _)| !is_for_this_hop(name)).chain(&self.added)
        {
            bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
        }
        bytes.extend(format!("Via: 1.{} qharden\r\n", self.minor).into_bytes());
        bytes.extend(match framing {
            Framing::Length(length) => format!("Content-Length: {length}\r\n\r\n").into_bytes(),
            Framing::Chunked => b"Transfer-Encoding: chunked\r\n\r\n".into(),
            Framing::Nothing | Framing::UntilClose => b"\r\n".into(),
        });
        bytes
    }
}

/// Gives `emit` each piece of a body as it arrives, without its framing.
pub fn read_body(
    from: &mut impl BufRead,
    framing: Framing,
    emit: &mut impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut left = match framing {
        Framing::Nothing => 0,
        Framing::Length(length) => length,
        Framing::UntilClose => u64::MAX,
        Framing::Chunked => return read_chunks(from, emit),
    };
    while left > 0 {
        let piece = from.fill_buf()?;
        match (piece.len() as u64).min(left) as usize {
            0 if framing == Framing::UntilClose => break,
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => {
                emit(&piece[..length])?;
                from.consume(length);
                left -= length as u64;
            }
        }
    }
    Ok(())
}

fn read_chunks(from: &mut impl BufRead, emit: &mut impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    loop {
        let (mut line, mut end) = (Vec::new(), [0; 2]);
        if from.by_ref().take(1024).read_until(b'\n', &mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        match httparse::parse_chunk_size(&line) {
            _ if !line[0].is_ascii_hexdigit() => return Err(invalid("a chunk has no size")),
            // Trailers are dropped.
            Ok(httparse::Status::Complete((_, 0))) => {
                return read_block(from)?.map(drop).ok_or(io::ErrorKind::UnexpectedEof.into());
            }
            Ok(httparse::Status::Complete((_, length))) => read_body(from, Framing::Length(length), emit)?,
            _ => return Err(invalid("a chunk has no size")),
        }
        from.read_exact(&mut end)?;
        if end != *b"\r\n" {
            return Err(invalid("a chunk is longer than it says"));
        }
    }
}

/// An empty piece is the last chunk.
pub fn chunk(piece: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat()
}
