//! node_modules from a package.json, with the registries that npm itself would use.

use super::index::{Index, expanded, in_home, without_password};
use super::{Recipe, Step, read};
use crate::error::{Error, Result};
use crate::host::environments::Environment;
use crate::job::Job;
use crate::text::quoted;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const LOCK: &str = "package-lock.json";

pub(super) fn recipe(built: &Environment) -> Result<Recipe> {
    let (manifest, lock) = (read(&built.source)?, built.source.with_file_name(LOCK));
    let wrong = |cause| Error::input(format!("{} is not JSON: {cause}", quoted(&built.source)));
    let package: Value = serde_json::from_str(&manifest).map_err(wrong)?;
    let mut files = vec![("package.json", manifest)];
    files.extend(lock.is_file().then(|| read(&lock)).transpose()?.map(|text| (LOCK, text)));

    let (settings, mut index) = (settings(built)?, Index::default());
    let places = settings.iter().filter(|(key, _)| key.ends_with("registry") || key.ends_with("file"));
    places.for_each(|(_, value)| index.add(value));
    let named =
        ["dependencies", "devDependencies", "optionalDependencies"].map(|key| package[key].as_object());
    let wanted_keys =
        Vec::from_iter(named.into_iter().flatten().flat_map(|table| table.keys().map(String::as_str)));
    for wanted in named.into_iter().flatten().flat_map(|table| table.values().filter_map(Value::as_str)) {
        let local = wanted.strip_prefix("file:").or(wanted.starts_with('.').then_some(wanted));
        if local.is_some_and(|path| !path.starts_with('/')) {
            let (source, wanted) = (quoted(&built.source), quoted(wanted));
            return Err(Error::input(format!(
                "{source} names {wanted}; give its absolute path, and grant that with --ro"
            )));
        }
        if wanted.to_ascii_lowercase().starts_with("http") {
            index.add_download(wanted);
        }
    }
    // These files stay in the environment, where install scripts and programs read them.
    for (name, text) in &files {
        let texts = Vec::from_iter(text.split('"'));
        let is_fetched =
            |key: &str| *name != LOCK && wanted_keys.contains(&key) || key == "resolved" || key == "tarball";
        if let Some([key, ..]) = texts.windows(3).find(|pair| is_fetched(pair[0]) && has_password(pair[2])) {
            return Err(Error::input(format!(
                "in {name}, the URL of {} has a login or a query, which programs could read; put the password in .npmrc",
                quoted(key)
            )));
        }
    }
    index.inherit(&["NODE_EXTRA_CA_CERTS"]);

    let npm = |words: &str| {
        Job::command("npm")
            .args(words.split(' '))
            .args(["--no-update-notifier", "--prefix"])
            .args([&built.folder])
    };
    // The `prepare` script of a git or a local dependency would run even so.
    let download = npm(&format!(
        "{} --ignore-scripts --git=false --script-shell=/bin/true --install-links --no-audit --no-fund",
        if files.len() > 1 { "ci" } else { "install" }
    ));
    let download = download
        .file(".npmrc", String::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}\n"))));
    // node-gyp would otherwise download the headers.
    let prefix =
        built.base.parent().and_then(Path::parent).filter(|prefix| prefix.join("include/node").is_dir());
    let rebuild =
        npm("rebuild --install-links").args(prefix.map(|prefix| format!("--nodedir={}", prefix.display())));
    let close = Job::command(&built.base).args(["finish.cjs", &built.name]).args([&built.folder]);
    let steps = vec![
        Step { doing: "downloading", job: download, index: Some(index) },
        Step { doing: "running install scripts", job: rebuild, index: None },
        Step {
            doing: "closing the environment",
            job: close.file("finish.cjs", include_str!("finish.cjs")),
            index: None,
        },
    ];
    Ok(Recipe { sources: files.iter().map(|(_, text)| text.clone()).collect(), files, steps })
}

fn has_password(url: &str) -> bool {
    without_password(url) != url && !url.contains("ssh://")
}

/// Those of npm's settings that say where packages come from. A later place overrides an earlier one.
fn settings(Environment { source, base, .. }: &Environment) -> Result<BTreeMap<String, String>> {
    let variables = std::env::vars_os().filter_map(|(key, value)| {
        Some((
            key.to_str()?.to_lowercase().strip_prefix("npm_config_")?.replace('_', "-"),
            value.into_string().ok()?,
        ))
    });
    let variables = BTreeMap::from_iter(variables);
    let mut all = BTreeMap::from([("registry".to_owned(), "https://registry.npmjs.org/".to_owned())]);
    let users = variables.get("userconfig").map(PathBuf::from).or(in_home(".npmrc"));
    for file in [
        Some("/etc/npmrc".into()),
        base.ancestors().nth(2).map(|prefix| prefix.join("etc/npmrc")),
        users,
        Some(source.with_file_name(".npmrc")),
    ]
    .iter()
    .flatten()
    .filter(|file| file.is_file())
    {
        let text = expanded(&read(file)?);
        let pairs = text
            .lines()
            .filter(|line| !line.trim_start().starts_with(['#', ';']))
            .filter_map(|line| line.split_once('='));
        all.extend(
            pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().trim_matches('"').to_owned())),
        );
    }
    all.extend(variables);
    let is_wanted = |key: &str| {
        key.starts_with("//")
            || key.ends_with(":registry")
            || ["registry", "cafile", "strict-ssl", "legacy-peer-deps", "omit"].contains(&key)
    };
    all.retain(|key, _| is_wanted(key));
    Ok(all)
}
