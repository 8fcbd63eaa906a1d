//! A venv from a requirements file, with the index that pip itself would use.

use super::index::Index;
use super::settings::{PIP, Setting};
use super::{Recipe, Step, client, read, requirements};
use qharden_policy::error::{Error, Result};
use qharden_policy::host::environments::Environment;
use qharden_policy::job::Job;
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

/// Below the scratch folder, which is also the home, so that a pip started in another folder finds it too.
const CONFIG: &str = ".pip/pip.conf";

pub(super) fn recipe(built: &Environment, interrupt: BorrowedFd) -> Result<Recipe> {
    let (mut index, mut notices) = (Index::default(), Vec::new());
    let mut sources = requirements::texts(&built.source, &mut index)?;
    let mut settings = client::ask_pip(built, interrupt)?.settings;
    settings.retain(|setting| setting.name != "keyring-provider" || setting.value != "disabled");
    let settings = PIP.sort(settings, &mut notices)?;
    let is_set = |name: &str| settings.iter().any(|setting| setting.name == name);
    for setting in &settings {
        let lists_files = ["build-constraint", "constraint", "requirement"].contains(&setting.name.as_str());
        for word in &setting.words {
            let path = Path::new(word.strip_prefix("file://").unwrap_or(word));
            match lists_files && path.is_absolute() {
                true => sources.extend(requirements::texts(path, &mut index)?),
                false => index.add(word),
            }
        }
        if setting.words.is_empty() {
            index.add(&setting.text());
        }
    }
    index.inherit(&["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]);
    index.variables.insert("PIP_CONFIG_FILE".to_owned(), CONFIG.to_owned());
    let mut options = sources.iter().flat_map(|text| text.lines()).filter_map(requirements::option);
    if !is_set("no-index")
        && !is_set("index-url")
        && !options.any(|(name, _)| ["-i", "--index-url", "--no-index"].contains(&name))
    {
        index.add("https://pypi.org");
    }
    if index.hosts.iter().any(|host| host.to_string() == "pypi.org:443") {
        index.add("https://files.pythonhosted.org");
    }
    let netrc =
        std::env::var_os("NETRC").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".netrc")));
    let logins = netrc.as_deref().filter(|path| path.is_file()).map(read).transpose()?.unwrap_or_default();
    let has_login = index
        .hosts
        .union(&index.downloads)
        .any(|host| logins.split_whitespace().any(|word| word == "default" || word == host.host.to_string()));
    index.has_password |= has_login || is_set("client-cert");
    if index.has_password && settings.iter().any(|each| each.name == "no-binary" && each.value != ":none:") {
        return Err(Error::input(
            "pip's setting `no-binary` asks for builds from source, which could read the index's password; unset it",
        ));
    }

    let (folder, source, wheels) =
        (built.folder.as_os_str(), built.source.as_os_str(), built.folder.join("wheels"));
    let python = |program: &Path, words: &str| Job::command(program).args(words.split(' '));
    let pip = |words: &str| {
        python(
            &built.folder.join("bin/python"),
            "-I -m pip --disable-pip-version-check --no-input --no-cache-dir",
        )
        .args(words.split(' '))
        .file(CONFIG, config(&settings))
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
    Ok(Recipe { sources, settings: PIP.deciding(&settings), files: Vec::new(), steps, notices })
}

fn finisher(built: &Environment, errand: &str) -> Job {
    let job =
        Job::command(&built.base).args(["-I", "-S", "finish.py", errand, &built.name]).args([&built.folder]);
    job.file("finish.py", include_str!("finish.py")).file("inside.py", include_str!("inside.py"))
}

fn config(settings: &[Setting]) -> String {
    let line = |setting: &Setting| format!("{} = {}\n", setting.name, setting.text().replace('\n', "\n "));
    "[global]\n".to_owned() + &String::from_iter(settings.iter().map(line))
}
