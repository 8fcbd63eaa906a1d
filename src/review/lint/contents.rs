//! Findings about what the granted folders hold, at any depth.

use super::Finding;
use super::paths::as_written;
use qharden_policy::Access;
use qharden_policy::plan::paths::expand;
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::secrets::SECRETS;
use qharden_policy::semantics::paths::{Optional, Reach, real};
use qharden_policy::text::{quoted, some_of};
use std::collections::VecDeque;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// For each grant. The shallowest come first.
const MOST_ENTRIES: usize = 100_000;
const MOST_NAMED: usize = 3;
/// Installed software, which is large and holds test keys.
const NOT_SEARCHED: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];

/// What git, a shell, an editor or CI runs or obeys without being asked.
const RUN_BY_THE_HOST: &str = ".git .hg .gitconfig .githooks .husky .pre-commit-config.yaml .github/workflows .gitlab-ci.yml \
    .circleci Jenkinsfile .vscode .idea .devcontainer .envrc .cargo .bashrc .bash_profile .bash_login .profile .zshrc \
    .zshenv .zprofile .config/autostart .config/systemd .local/bin site-packages";

const SECRET_FILES: &str = ".env id_rsa id_dsa id_ecdsa id_ed25519 .pgpass .htpasswd credentials.json kubeconfig \
    terraform.tfstate";
const SECRET_ENDINGS: [&str; 4] = [".p12", ".pfx", ".kdbx", ".keystore"];
const SAMPLE_ENDINGS: [&str; 4] = [".example", ".sample", ".template", ".dist"];

/// `known` are the findings about the grants themselves.
pub(super) fn findings(outline: &Outline, known: &[Finding]) -> Vec<Finding> {
    let (reach, mut findings) = (Reach::of(&outline.policy, Optional::AsHere), Vec::<Finding>::new());
    for (grant, place) in &outline.grants {
        for top in expand(grant).iter().map(|path| real(path)) {
            let (paths, is_complete) = below(&top, &reach);
            let mut report = |kind: &str, found: Vec<&Path>, [lead, why, fix]: [&str; 3]| {
                let id = format!("path.{kind}:{}", as_written(place));
                let is_repeat = |finding: &Finding| finding.id == id && finding.place.as_ref() == Some(place);
                if !found.is_empty() && !known.iter().chain(&findings).any(is_repeat) {
                    let message =
                        format!("{lead} {}", some_of(&Vec::from_iter(found.iter().map(quoted)), MOST_NAMED));
                    let finding = Finding::new(id, Some(place), [&message, why, fix]);
                    findings.push(if kind == "unsearched" { finding.into_note() } else { finding });
                }
            };
            let paths = || paths.iter().map(PathBuf::as_path);
            let is_run = |path: &Path| RUN_BY_THE_HOST.split_whitespace().any(|name| path.ends_with(name));
            let is_exposed = |path: &&Path| {
                (is_run(path) || (*path == top && path.ancestors().any(is_run)))
                    && grant.access == Access::Write
                    && reach.rights(path).contains(&Access::Write)
            };
            report(
                "host_runs",
                paths().filter(is_exposed).collect(),
                [
                    "the program can change",
                    "git, a shell, an editor or CI will run what it leaves there, outside any sandbox",
                    "protect it by naming it in filesystem.read, or give the program a copy",
                ],
            );
            report(
                "secret",
                paths().filter(|path| is_secret(path)).collect(),
                [
                    "this grant exposes",
                    "the program can read keys and tokens there, and print them",
                    "add it to filesystem.hide, or grant less",
                ],
            );
            report(
                "unsearched",
                Vec::from_iter((!is_complete).then_some(top.as_path())),
                [
                    &format!("only what could be listed of the first {MOST_ENTRIES} entries was searched in"),
                    "a secret among the rest would not be found",
                    "grant less, or search the rest yourself",
                ],
            );
        }
    }
    findings
}

/// `top` and what the program can reach inside it. Also says whether that is all.
fn below(top: &Path, reach: &Reach) -> (Vec<PathBuf>, bool) {
    let (mut paths, mut is_complete) = (vec![top.to_owned()], true);
    let is_searched = top.is_dir() && !NOT_SEARCHED.iter().any(|folder| top.starts_with(folder));
    let mut folders = VecDeque::from_iter(is_searched.then(|| top.to_owned()));
    while let Some(folder) = folders.pop_front() {
        let entries = std::fs::read_dir(folder).inspect_err(|_| is_complete = false);
        for entry in entries.into_iter().flatten().flatten() {
            let (path, kind) = (entry.path(), entry.file_type().ok());
            if paths.len() > MOST_ENTRIES {
                return (paths, false);
            }
            if !reach.hides(&path) && kind.is_some_and(|kind| !kind.is_symlink()) {
                folders.extend(kind.is_some_and(|kind| kind.is_dir()).then(|| path.clone()));
                paths.push(path);
            }
        }
    }
    (paths, is_complete)
}

fn is_secret(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    match &*name {
        // Projects have these for plain settings.
        ".config" => false,
        ".npmrc" => holds(path, "_auth"),
        ".docker" => holds(&path.join("config.json"), "auth"),
        name if SECRETS.contains(&name) => true,
        name if name.starts_with(".env.") => !ends_with(&SAMPLE_ENDINGS),
        _ if ends_with(&[".pem", ".key"]) => holds(path, "PRIVATE KEY-----"),
        name => {
            (SECRET_FILES.split_whitespace().any(|known| known == name) || ends_with(&SECRET_ENDINGS))
                && !path.is_dir()
        }
    }
}

fn holds(path: &Path, mark: &str) -> bool {
    const MOST_BYTES: u64 = 64 << 10;
    let (mut options, mut start) = (std::fs::File::options(), Vec::new());
    let file =
        path.is_file().then(|| options.read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()).flatten();
    file.is_some_and(|file| file.take(MOST_BYTES).read_to_end(&mut start).is_ok())
        && String::from_utf8_lossy(&start).contains(mark)
}
