//! `qharden profile upgrade`.

use super::one_line;
use crate::cli::print;
use crate::review::Subject;
use crate::review::surface::openings;
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::source::Source;
use qharden_policy::profile::surfaces::SURFACES;
use qharden_policy::text::quoted;
use std::fs::File;
use std::io::Write;
use std::path::Path;

/// Every other byte stays. `None` if it says so already.
fn as_version_2(text: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Head {
        version: Option<toml::Spanned<i64>>,
    }
    let mut upgraded = text.to_owned();
    match toml::from_str::<Head>(text).ok()?.version {
        Some(version) if *version.get_ref() == 2 => return None,
        Some(version) => upgraded.replace_range(version.span(), "2"),
        None => {
            let rest = text.trim_start_matches('\u{feff}');
            // An editor looks for its schema on the first line.
            let rest =
                rest.split_once('\n').filter(|_| rest.starts_with("#:")).map_or(rest, |(_, rest)| rest);
            let line = if text.contains("\r\n") { "version = 2\r\n" } else { "version = 2\n" };
            upgraded.insert_str(text.len() - rest.len(), line);
        }
    }
    Some(upgraded)
}

pub(super) fn main(reference: &Path) -> Result<u8> {
    let source = Source::find(reference, Path::new("")).map_err(Error::input)?;
    let built_in =
        || Error::input(format!("{} is built in, and of version 2; name a file", quoted(reference)));
    let (file, name) = (source.file.clone().ok_or_else(built_in)?, one_line(reference.display()));
    let before = Subject::Profile(Outline::of(source.clone())?.into());
    let Some(text) = as_version_2(&source.text) else {
        return print(&format!("{name} is of version 2 already\n")).map(|()| 0);
    };
    let after = Subject::Profile(Outline::of(Source { text: text.clone().into(), ..source })?.into());
    let changes = SURFACES.iter().zip(openings(&before)?.into_iter().zip(openings(&after)?));
    let closed = Vec::from_iter(changes.filter_map(|(surface, (before, after))| {
        let before = before.filter(|_| after.is_none())?;
        let place = before.place.map(|place| format!(", which {place} allowed")).unwrap_or_default();
        Some(one_line(format!("  {:<18} such as {}{place}", surface.name, before.call)) + "\n")
    }));
    // In place, so that its owner and its mode stay.
    let written = File::options()
        .write(true)
        .open(&file)
        .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64)));
    written.map_err(|cause| Error::input(format!("cannot write {}: {}", quoted(&file), describe(cause))))?;
    let outcome = match closed.is_empty() {
        true => "That closes nothing.\n".to_owned(),
        false => format!(
            "That closes these kernel surfaces:\n{}To keep one open, set kernel.allow = [\"NAME\"].\n",
            closed.concat()
        ),
    };
    let next = "More findings fail version 2, so run `qharden profile check` on it.";
    print(&format!("{name} is now of version 2, and so is each profile that extends it. {outcome}{next}\n"))
        .map(|()| 0)
}
