//! The hosts and files that requirements files name, which a build must be granted before pip reads them.

use super::index::{Index, without_passwords};
use super::read;
use qharden_policy::error::{Error, Result};
use qharden_policy::text::quoted;
use std::path::Path;

const MOST_FILES: usize = 64;

/// The option that a line of a requirements file starts with, and its value.
pub(super) fn option(line: &str) -> Option<(&str, &str)> {
    let line = Some(line.trim()).filter(|line| line.starts_with('-'))?;
    let (name, value) = if line.starts_with("--") {
        line.split_once([' ', '\t', '=']).unwrap_or((line, ""))
    } else {
        line.split_at_checked(2)?
    };
    Some((name, value.trim().trim_matches(['"', '\''])))
}

/// The text of a requirements file and of those that it includes, without comments and passwords.
pub(super) fn texts(first: &Path, index: &mut Index) -> Result<Vec<String>> {
    let (mut files, mut texts) = (vec![first.to_owned()], Vec::new());
    while let Some(file) = files.get(texts.len()).cloned() {
        let whole = read(&file)?;
        let lines = whole.lines().filter_map(|line| line.split(" #").next()).map(str::trim);
        let text = Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#'))).join("\n");
        for name in text.split("${").skip(1).filter_map(|rest| rest.split('}').next()) {
            index.variables.extend(std::env::var(name).map(|value| (name.to_owned(), value)));
            index.has_password = true;
        }
        for line in expanded(&text).lines() {
            for url in line.split([' ', '\t', '"', '\'']).filter(|word| word.contains("://")) {
                let start =
                    url.find("://").and_then(|end| url[..end].rfind(['=', '@'])).map_or(0, |at| at + 1);
                match option(line).is_some_and(|(name, _)| !["-e", "--editable"].contains(&name)) {
                    true => index.add(&url[start..]),
                    false => index.add_download(&url[start..]),
                }
            }
            match option(line).map(|(name, value)| (name, file.with_file_name(value), value.contains("://")))
            {
                Some(("-r" | "--requirement" | "-c" | "--constraint", path, false))
                    if !files.contains(&path) =>
                {
                    files.push(path)
                }
                Some(("-f" | "--find-links", path, false)) => index.add(&path.to_string_lossy()),
                _ => {}
            }
        }
        if files.len() > MOST_FILES {
            return Err(Error::input(format!(
                "{} includes more than {MOST_FILES} files, or itself",
                quoted(first)
            )));
        }
        texts.push(without_passwords(&expanded(&text)));
    }
    index.paths.extend(files);
    Ok(texts)
}

/// Replaces each `${NAME}` that the caller has a value for, as pip does.
fn expanded(text: &str) -> String {
    let mut pieces = text.split("${");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |all, piece| {
        let filled = piece.split_once('}').and_then(|(name, rest)| Some(std::env::var(name).ok()? + rest));
        all + &filled.unwrap_or_else(|| format!("${{{piece}"))
    })
}
