//! node_modules from a package.json, with the registries that npm itself would use.

use super::index::{Index, without_password};
use super::settings::{NPM, Setting};
use super::{Recipe, Step, client, read};
use qharden_policy::error::{Error, Result};
use qharden_policy::host::environments::Environment;
use qharden_policy::job::Job;
use qharden_policy::text::quoted;
use serde_json::Value;
use std::os::fd::BorrowedFd;
use std::path::Path;

const MANIFEST: &str = "package.json";
/// npm takes the first that it finds.
const LOCKS: [&str; 2] = ["npm-shrinkwrap.json", "package-lock.json"];

pub(super) fn recipe(built: &Environment, interrupt: BorrowedFd) -> Result<Recipe> {
    let manifest = read(&built.source)?;
    let wrong = |cause| Error::input(format!("{} is not JSON: {cause}", quoted(&built.source)));
    let package: Value = serde_json::from_str(&manifest).map_err(wrong)?;
    let mut files = vec![(MANIFEST, manifest)];
    if let Some(lock) = LOCKS.into_iter().find(|lock| built.source.with_file_name(lock).is_file()) {
        files.push((lock, read(&built.source.with_file_name(lock))?));
    }

    let (mut index, mut notices) = (Index::default(), Vec::new());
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
        let is_fetched = |key: &str| {
            *name == MANIFEST && wanted_keys.contains(&key) || key == "resolved" || key == "tarball"
        };
        if let Some([key, ..]) = texts.windows(3).find(|pair| is_fetched(pair[0]) && has_password(pair[2])) {
            return Err(Error::input(format!(
                "in {name}, the URL of {} has a login or a query, which programs could read; put the password in .npmrc",
                quoted(key)
            )));
        }
    }
    let answer = client::ask_npm(built, interrupt)?;
    let workspace = answer.root.filter(|root| Some(root.as_path()) != built.source.parent());
    if let Some(root) = workspace.as_ref().filter(|_| built.source.with_file_name(".npmrc").exists()) {
        let (own, root) = (quoted(built.source.with_file_name(".npmrc")), quoted(root));
        notices
            .push(format!("{own} is ignored, as npm takes a member's settings from its workspace, {root}"));
    }
    if let Some(lock) =
        workspace.and_then(|root| LOCKS.map(|lock| root.join(lock)).into_iter().find(|lock| lock.is_file()))
    {
        return Err(Error::input(format!(
            "{} is part of a workspace, whose {} a build cannot follow; copy it to a folder with a lock file of its own",
            quoted(&built.source),
            quoted(lock)
        )));
    }
    if !package["workspaces"].is_null() {
        notices.push(format!("the `workspaces` of {} are not installed", quoted(&built.source)));
    }
    let mut settings = answer.settings;
    settings.retain(|setting| !setting.name.ends_with("proxy") || setting.value != false);
    let settings = NPM.sort(settings, &mut notices)?;
    let places =
        settings.iter().filter(|Setting { name, .. }| name.ends_with("registry") || name.ends_with("file"));
    places.for_each(|setting| index.add(&setting.text()));
    if !settings.iter().any(|setting| setting.name == "registry") {
        index.add("https://registry.npmjs.org/");
    }
    index.inherit(&["NODE_EXTRA_CA_CERTS"]);

    let npm = |words: &str| {
        Job::command("npm")
            .args(words.split(' '))
            .args(["--no-update-notifier", "--userconfig=.npmrc", "--prefix"])
            .args([&built.folder])
    };
    // The `prepare` script of a git or a local dependency would run even so.
    let download = npm(&format!(
        "{} --ignore-scripts --git=false --script-shell=/bin/true --install-links --no-audit --no-fund",
        if files.len() > 1 { "ci" } else { "install" }
    ));
    let download = download.file(".npmrc", config(settings.iter().filter(|each| NPM.is_for_download(each))));
    // node-gyp would otherwise download the headers.
    let prefix =
        built.base.parent().and_then(Path::parent).filter(|prefix| prefix.join("include/node").is_dir());
    let rebuild = npm("rebuild --install-links")
        .args(prefix.map(|prefix| format!("--nodedir={}", prefix.display())))
        .file(".npmrc", config(settings.iter().filter(|each| NPM.scripts.has(each))));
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
    let sources = files.iter().map(|(_, text)| text.clone()).collect();
    Ok(Recipe { sources, settings: NPM.deciding(&settings), files, steps, notices })
}

fn has_password(url: &str) -> bool {
    without_password(url) != url && !url.contains("ssh://")
}

/// The settings as an .npmrc, where quoted text is JSON.
fn config<'a>(settings: impl Iterator<Item = &'a Setting>) -> String {
    let lines = settings.flat_map(|Setting { name, value, .. }| match value {
        Value::Array(items) => Vec::from_iter(items.iter().map(|item| (format!("{name}[]"), item))),
        _ => vec![(name.clone(), value)],
    });
    String::from_iter(lines.map(|(name, value)| format!("{}={value}\n", Value::from(name))))
}
