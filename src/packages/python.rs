//! A venv from a requirements file, with the index that pip itself would use.

use super::index::{Index, expanded, in_home, without_password};
use super::{Recipe, Step, read};
use crate::error::{Error, Result};
use crate::host::environments::Environment;
use crate::job::Job;
use crate::text::quoted;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

const SETTINGS: &str = "index-url extra-index-url no-index find-links trusted-host cert client-cert timeout default-timeout retries pre only-binary prefer-binary";
const MOST_FILES: usize = 64;

pub(super) fn recipe(built: &Environment) -> Result<Recipe> {
    let mut index = Index::default();
    let settings = settings()?;
    for (key, value) in &settings {
        value.split_whitespace().for_each(|word| index.add(word));
        index.variables.insert(format!("PIP_{}", key.to_uppercase().replace('-', "_")), value.clone());
    }
    index.inherit(&["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]);
    let sources = requirements(&built.source, &mut index)?;
    let mut options = sources.iter().flat_map(|text| text.lines()).filter_map(option);
    let is_off = settings
        .get("no-index")
        .is_some_and(|value| !["0", "false", "no", "off"].contains(&&*value.to_lowercase()));
    if !is_off
        && !settings.contains_key("index-url")
        && !options.any(|(name, _)| ["-i", "--index-url", "--no-index"].contains(&name))
    {
        index.add("https://pypi.org");
    }
    if index.hosts.iter().any(|host| host.to_string() == "pypi.org:443") {
        index.add("https://files.pythonhosted.org");
    }
    let netrc =
        std::env::var_os("NETRC").map(PathBuf::from).or(in_home(".netrc")).filter(|path| path.is_file());
    let logins = netrc.as_deref().map(read).transpose()?.unwrap_or_default();
    let has_login = index
        .hosts
        .union(&index.downloads)
        .any(|host| logins.split_whitespace().any(|word| word == host.host.to_string()));
    index.has_password |= has_login || settings.contains_key("client-cert");

    let (folder, source, wheels) =
        (built.folder.as_os_str(), built.source.as_os_str(), built.folder.join("wheels"));
    let python = |program: &Path, words: &str| Job::command(program).args(words.split(' '));
    let pip = |words: &str| {
        python(
            &built.folder.join("bin/python"),
            "-I -m pip --disable-pip-version-check --no-input --no-cache-dir",
        )
        .args(words.split(' '))
    };
    let step = |doing, job, index| Step { doing, job, index };
    let mut steps = vec![step("creating a venv", python(&built.base, "-I -m venv").args([folder]), None)];
    if index.has_password {
        // Building a package runs its code, which could read the password.
        let mut download =
            pip("download --only-binary :all: -r").args([source, OsStr::new("-d"), wheels.as_os_str()]);
        download.files.extend(has_login.then(|| (".netrc".into(), logins.into())));
        steps.push(step("downloading wheels", download, Some(Index { runs_nothing: true, ..index })));
        steps.push(step("installing", finisher(built, "install"), None));
    } else {
        steps.push(step("installing", pip("install -r").args([source]), Some(index)));
    }
    steps.push(step("closing the environment", finisher(built, "close"), None));
    Ok(Recipe { sources, files: Vec::new(), steps })
}

fn finisher(built: &Environment, errand: &str) -> Job {
    let job =
        Job::command(&built.base).args(["-I", "-S", "finish.py", errand, &built.name]).args([&built.folder]);
    job.file("finish.py", include_str!("finish.py")).file("inside.py", include_str!("inside.py"))
}

/// Those of pip's settings that say where packages come from. A later place overrides an earlier one.
fn settings() -> Result<BTreeMap<String, String>> {
    let named = std::env::var_os("PIP_CONFIG_FILE").map(PathBuf::from);
    let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).or(in_home(".config"));
    let files = [
        Some("/etc/xdg/pip/pip.conf".into()),
        Some("/etc/pip.conf".into()),
        in_home(".pip/pip.conf"),
        config.map(|folder| folder.join("pip/pip.conf")),
        named.clone(),
    ];
    let mut all = Vec::new();
    for file in files
        .iter()
        .flatten()
        .filter(|file| file.is_file() && named.as_deref() != Some(Path::new("/dev/null")))
    {
        all.extend(configured(&read(file)?));
    }
    let variables = std::env::vars_os().filter_map(|(key, value)| {
        Some((key.to_str()?.strip_prefix("PIP_")?.to_owned(), value.into_string().ok()?))
    });
    let spelled =
        all.into_iter().chain(variables).map(|(key, value)| (key.to_lowercase().replace('_', "-"), value));
    Ok(spelled
        .filter(|(key, value)| !value.is_empty() && SETTINGS.split(' ').any(|known| known == key))
        .collect())
}

fn configured(text: &str) -> Vec<(String, String)> {
    let (mut entries, mut section) = (Vec::<(&str, String, String)>::new(), "");
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        match (entries.last_mut().filter(|(of, ..)| *of == section), line.split_once(['=', ':'])) {
            _ if line.starts_with('[') => section = line.trim(),
            (Some((.., value)), _) if line.starts_with([' ', '\t']) => *value += &format!(" {}", line.trim()),
            (_, Some((key, value))) => entries.push((section, key.trim().to_owned(), value.to_owned())),
            _ => {}
        }
    }
    entries.retain(|(section, ..)| ["[global]", "[install]"].contains(section));
    entries.sort_by_key(|(section, ..)| *section);
    entries.into_iter().map(|(_, key, value)| (key, value.trim().to_owned())).collect()
}

/// The option that a line of a requirements file starts with, and its value.
fn option(line: &str) -> Option<(&str, &str)> {
    let line = Some(line.trim()).filter(|line| line.starts_with('-'))?;
    let (name, value) = if line.starts_with("--") {
        line.split_once([' ', '\t', '=']).unwrap_or((line, ""))
    } else {
        line.split_at_checked(2)?
    };
    Some((name, value.trim().trim_matches(['"', '\''])))
}

/// The text of a requirements file and of those that it includes, without comments and passwords.
fn requirements(first: &Path, index: &mut Index) -> Result<Vec<String>> {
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
        texts.push(
            Vec::from_iter(expanded(&text).split_inclusive([' ', '\n']).map(|word| {
                let url = word.trim_end();
                without_password(url) + &word[url.len()..]
            }))
            .concat(),
        );
    }
    index.paths.extend(files);
    Ok(texts)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_config_is_read_as_pip_reads_it() {
        let text = "[install]\r\nindex-url = https://b.test\r\n[list]\r\ncert = no\r\n[global]\r\n; note\r\nindex-url: https://a.test\r\nfind-links =\r\n  /a\r\n  http://c.test\r\n";
        let pairs = [
            ("index-url", "https://a.test"),
            ("find-links", "/a http://c.test"),
            ("index-url", "https://b.test"),
        ];
        assert_eq!(super::configured(text), pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
    }
}
