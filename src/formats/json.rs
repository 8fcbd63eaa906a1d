//! JSON that is read piece by piece, so that each piece keeps its place.

use super::annotations::is_annotation;
use qharden_policy::error::{Error, Result};
use qharden_policy::profile::source::{Source, reword_serde};
use qharden_policy::span::Span;
use qharden_policy::text::quoted;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// The formats nest six deep.
const DEEPEST: usize = 32;

pub(super) struct File<'a> {
    text: &'a str,
    pub(super) start: Span,
}

impl<'a> File<'a> {
    pub(super) fn new(source: &'a Source) -> Self {
        Self { text: &source.text, start: source.start() }
    }

    pub(super) fn top<T: Deserialize<'a>>(&self) -> Result<T> {
        let (mut depth, mut is_in_string, mut is_escaped) = (0usize, false, false);
        for (offset, byte) in self.text.bytes().enumerate() {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => is_in_string = !is_in_string,
                b'[' | b'{' if !is_in_string && depth == DEEPEST => {
                    let message = format!("this JSON nests more than {DEEPEST} deep, which no policy does");
                    return Err(Error::at(self.start.at(offset..offset + 1), message));
                }
                b'[' | b'{' if !is_in_string => depth += 1,
                b']' | b'}' if !is_in_string => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        self.parse_text(self.text.trim_start_matches('\u{feff}'))
    }

    pub(super) fn parse<T: Deserialize<'a>>(&self, piece: &'a RawValue) -> Result<T> {
        self.parse_text(piece.get())
    }

    /// An object's members by their keys in lower case. Runtimes match keys in any case, and merge repeated ones.
    pub(super) fn members(&self, piece: &'a RawValue) -> Result<BTreeMap<String, &'a RawValue>> {
        let mut members = BTreeMap::new();
        for (key, value) in self.parse::<Members>(piece)?.0 {
            // A long remark repeats its key. An object could be a thread's filter, whatever its name.
            let is_remark = is_annotation(&key, &[]) && !value.get().starts_with('{');
            if members.insert(key.to_uppercase().to_lowercase(), value).is_some() && !is_remark {
                return Err(Error::at(self.place(value), format!("the key {} is repeated", quoted(key))));
            }
        }
        Ok(members)
    }

    pub(super) fn place(&self, piece: &RawValue) -> Span {
        let start = self.offset(piece.get());
        self.start.at(start..start + piece.get().len())
    }

    fn offset(&self, piece: &str) -> usize {
        piece.as_ptr().addr() - self.text.as_ptr().addr()
    }

    fn parse_text<T: Deserialize<'a>>(&self, piece: &'a str) -> Result<T> {
        serde_json::from_str(piece).map_err(|cause| {
            let lines: usize =
                piece.split_inclusive('\n').take(cause.line().saturating_sub(1)).map(str::len).sum();
            let guess = self.offset(piece) + lines + cause.column().saturating_sub(1);
            let offset = (0..=guess).rfind(|offset| self.text.is_char_boundary(*offset)).unwrap_or(0);
            let message = cause.to_string();
            let message = match message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message) {
                _ if cause.is_eof() => {
                    "this JSON ends too early; the file appears to be truncated".to_owned()
                }
                message if cause.is_syntax() => format!("this looks like JSON, but is not valid: {message}"),
                message => reword_serde(message),
            };
            Error::at(self.start.at(offset..offset), message)
        })
    }
}

/// Unlike a map, it keeps a key that is repeated.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a JSON object, as every policy is")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
