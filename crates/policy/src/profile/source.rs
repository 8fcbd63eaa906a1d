//! The text of one profile: where it is found, how it is read, and errors that point into it.

use super::builtin;
use crate::error::{Error, Result, describe};
use crate::span::{Span, line_and_column};
use crate::text::{quoted, suggest_or_list};
use serde::de::DeserializeOwned;
use std::borrow::Cow;
use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use toml::Spanned;

const LARGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Source {
    /// The profile's name in reports.
    pub name: String,
    /// How messages refer to it.
    pub label: String,
    /// The file with every link resolved, unless the text is built in or was passed as a string.
    pub file: Option<PathBuf>,
    pub text: Cow<'static, str>,
}

/// The folder of the user's named profiles.
pub(super) fn config_folder() -> Option<PathBuf> {
    let absolute = |key| std::env::var_os(key).map(PathBuf::from).filter(|path| path.is_absolute());
    let config = absolute("XDG_CONFIG_HOME").or_else(|| Some(absolute("HOME")?.join(".config")))?;
    Some(config.join("qharden/profiles"))
}

/// The names of the profiles in [`config_folder`].
pub(super) fn user_profiles() -> Vec<String> {
    let entries = config_folder().and_then(|folder| std::fs::read_dir(folder).ok());
    let name = |entry: std::fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".toml")?.into());
    let mut names: Vec<String> = entries.into_iter().flatten().flatten().filter_map(name).collect();
    names.sort();
    names
}

/// The format of a text that is plainly no TOML.
pub fn appearance(text: &str) -> Option<&'static str> {
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'))?;
    let after_word = first.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_' || c == '-');
    Some(match first {
        "[Unit]" | "[Service]" => "a systemd unit",
        _ if first == "["
            || first == "[]"
            || ["{", "[{", "[[["].iter().any(|start| first.starts_with(start)) =>
        {
            "JSON"
        }
        _ if first.starts_with("---") || first.starts_with("- ") || after_word.starts_with(':') => "YAML",
        _ if first.starts_with('<') => "XML",
        _ if first.starts_with("POLICY ") => "a Kafel policy",
        _ => return None,
    })
}

/// serde speaks of fields and variants; a file's author thinks of keys and values.
pub fn reword_serde(message: &str) -> String {
    for (prefix, noun) in [("unknown field `", "key"), ("unknown variant `", "value")] {
        let parts = message.strip_prefix(prefix).and_then(|rest| rest.rsplit_once("`, expected"));
        if let Some((typed, expected)) = parts {
            let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
            return format!("unknown {noun} {}{}", quoted(typed), suggest_or_list(typed, &known));
        }
    }
    let message: String = message.trim().chars().take(300).collect();
    message.replace("missing field", "missing key").replace("duplicate field", "repeated key")
}

impl Source {
    pub fn embedded(name: &str, text: impl Into<Cow<'static, str>>) -> Self {
        Self { name: name.to_owned(), label: name.to_owned(), file: None, text: text.into() }
    }

    /// Finds a built-in name, a name in the config folder, or a path relative to `folder`.
    pub fn find(reference: &Path, folder: &Path) -> Result<Self, String> {
        let is_name = |text: &&str| {
            !text.contains('/') && ![".toml", ".json"].iter().any(|end| text.to_lowercase().ends_with(end))
        };
        let Some(name) = reference.to_str().filter(is_name) else {
            return Self::read(&folder.join(reference));
        };
        if let Some((name, text)) = builtin::find(name) {
            return Ok(Self::embedded(name, text));
        }
        let in_config = config_folder().map(|config| config.join(format!("{name}.toml")));
        if let Some(path) = in_config.filter(|path| path.exists()) {
            return Self::read(&path);
        }
        let nearby = [format!("{name}.toml"), name.to_owned()];
        let hint = match nearby.iter().find(|file| folder.join(file).is_file()) {
            Some(file) => format!("; to use the file, write {}", quoted(format!("./{file}"))),
            None => {
                let users = user_profiles();
                let known = builtin::names().chain(users.iter().map(String::as_str));
                suggest_or_list(name, &known.collect::<Vec<_>>())
            }
        };
        Err(format!("no profile is named {}{hint}", quoted(name)))
    }

    pub fn read(path: &Path) -> Result<Self, String> {
        let fail = |cause: &dyn Display| format!("cannot read the profile {}: {cause}", quoted(path));
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|cause| fail(&describe(cause)))?;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(fail(&"it is UTF-16; save it as UTF-8"));
        }
        if bytes.contains(&0) {
            return Err(fail(&"it appears to be binary, such as compiled BPF, which cannot be read back"));
        }
        if bytes.len() as u64 > LARGEST_FILE {
            let kind = appearance(&String::from_utf8_lossy(&bytes)).unwrap_or("text");
            return Err(fail(&format!("it is larger than 1MiB, and looks like {kind}")));
        }
        let text = String::from_utf8(bytes).map_err(|cause| {
            let valid = &cause.as_bytes()[..cause.utf8_error().valid_up_to()];
            let line = valid.iter().filter(|byte| **byte == b'\n').count() + 1;
            fail(&format!("line {line} is not UTF-8; save it as UTF-8"))
        })?;
        Ok(Self {
            name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            label: path.display().to_string(),
            file: Some(path.canonicalize().unwrap_or_else(|_| path.to_owned())),
            text: text.into(),
        })
    }

    /// What relative paths in this profile start from.
    pub(super) fn folder(&self) -> &Path {
        self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text)
            .map_err(|cause| self.error_at(cause.span().unwrap_or(0..0), self.reword(cause.message())))
    }

    fn reword(&self, message: &str) -> String {
        if let Some(kind) = appearance(&self.text) {
            return format!(
                "this looks like {kind}; a profile is TOML, and `qharden profile import` converts the JSON of Docker, \
                 Podman and Firecracker"
            );
        }
        if message.trim() == "duplicate key" {
            return "duplicate key; TOML takes a key or a table once, so add to the one above".to_owned();
        }
        reword_serde(message).replace("a sequence", "a list, as in [\"…\"]")
    }

    /// "file:line:column" of a byte range.
    pub(super) fn place(&self, span: Range<usize>) -> String {
        let (line, column) = line_and_column(&self.text, span.start);
        format!("{}:{line}:{column}", self.label)
    }

    pub fn start(&self) -> Span {
        Span::start_of(&self.label, &self.text)
    }

    pub(super) fn error_at(&self, span: Range<usize>, message: impl Display) -> Error {
        Error::at(self.start().at(span), message)
    }

    pub(super) fn error<T>(&self, item: &Spanned<T>, message: impl Display) -> Error {
        self.error_at(item.span(), message)
    }
}
