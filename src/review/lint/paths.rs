//! Findings about the granted paths, as they are on this host.

use super::Finding;
use qharden_policy::plan::paths::expand;
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::secrets::{SECRETS, holds_a_home};
use qharden_policy::semantics::paths::{Optional, Reach, real};
use qharden_policy::span::Span;
use qharden_policy::text::quoted;
use qharden_policy::{Access, Grant};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

const SYSTEM_SECRETS: [&str; 7] = [
    "/etc/shadow",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/kubernetes",
    "/run/secrets",
    "/var/lib/kubelet",
    "/var/lib/docker",
];

const SOCKETS: [&str; 8] = [
    "/run/docker.sock",
    "/run/containerd",
    "/run/podman",
    "/run/crio",
    "/run/dbus",
    "/run/systemd",
    "/run/user",
    "/tmp/.X11-unix",
];

const SYSTEM: [&str; 6] = ["/usr", "/etc", "/boot", "/bin", "/sbin", "/lib"];

/// Of a granted folder, only so many of its own entries are looked at.
const MOST_ENTRIES: usize = 2000;

pub(super) fn findings(outline: &Outline) -> Vec<Finding> {
    let (reach, mut findings) = (Reach::of(&outline.policy, Optional::AsHere), Vec::<Finding>::new());
    let home = std::env::var_os("HOME").map(|home| real(home.as_ref())).filter(|home| home.is_absolute());
    for (grant, place) in &outline.grants {
        for path in expand(grant).iter().map(|path| real(path)).chain(matched_elsewhere(grant)) {
            let mut report = |kind: &str, words: [&str; 3]| {
                let id = format!("path.{kind}:{}", as_written(place));
                if findings.iter().all(|finding| finding.id != id) {
                    findings.push(Finding::new(id, Some(place), words));
                }
            };
            let (rights, shown) = (reach.rights(&path), quoted(&path));
            if grant.access == Access::Write && rights.contains(&Access::Execute) {
                report(
                    "write_execute",
                    [
                        &format!("{shown} is both writable and executable"),
                        "the program can put any machine code there and run it, and it stays for the next run",
                        "write to one folder and execute from another",
                    ],
                );
            }
            if grant.access == Access::Write && SYSTEM.iter().any(|folder| path.starts_with(folder)) {
                report(
                    "system",
                    [
                        &format!("{shown} is writable, and part of the host's system"),
                        "what the program leaves there, the host may run or obey",
                        "write to a folder that is kept for the purpose",
                    ],
                );
            }
            let entries = std::fs::read_dir(&path).into_iter().flatten().flatten().take(MOST_ENTRIES);
            let entries = entries.filter(|entry| !reach.hides(&entry.path()));
            let entries =
                Vec::from_iter(entries.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?))));
            if let Some(secret) = secret_in(&path, &entries, home.as_ref(), &reach) {
                report(
                    "secret",
                    [
                        &format!("this grant exposes {secret}"),
                        "the program can read keys and tokens there, and print them",
                        "grant only the files or the subfolder that the program needs",
                    ],
                );
            }
            let is_socket = path.metadata().is_ok_and(|found| found.file_type().is_socket());
            let inside =
                entries.iter().find(|(_, kind)| kind.is_socket()).map(|(socket, _)| socket.as_path());
            if let Some(socket) = is_socket
                .then_some(path.as_path())
                .or(inside)
                .or(among(&SOCKETS, &path).filter(|_| !path.is_file()))
            {
                report(
                    "socket",
                    [
                        &format!("this grant exposes a socket of the host's, at {}", quoted(socket)),
                        "a service that the program connects to acts outside the sandbox, and read-only does not stop a connection",
                        "grant a folder that holds no socket",
                    ],
                );
            }
        }
    }
    if outline.policy.execute_scratch {
        findings.push(Finding::new(
            "exec.scratch",
            outline.execute_scratch.as_ref(),
            [
                "the scratch folder is both writable and executable",
                "the program can write any machine code and run it",
                "remove this, unless the program is compiled or writes helper scripts",
            ],
        ));
    }
    findings
}

/// The known secrets and sockets that a grant with a `*` matches on a host that has them.
fn matched_elsewhere(grant: &Grant) -> Vec<PathBuf> {
    let Some(folder) = grant
        .path
        .parent()
        .map(real)
        .filter(|_| grant.if_present && grant.path.to_string_lossy().ends_with('*'))
    else {
        return Vec::new();
    };
    let known = SYSTEM_SECRETS.iter().chain(&SOCKETS).chain(&SECRETS).map(|known| folder.join(known));
    let reach = Reach::new([grant], Optional::Present);
    known.filter(|path| !reach.rights(path).is_empty()).collect()
}

/// So that an id is the same on every host.
pub(super) fn as_written(place: &Span) -> String {
    place.excerpt()[1].trim_matches(['"', '\'']).to_owned()
}

/// The first of `known` that holds `path`, or lies in it.
fn among<'a>(known: &[&'a str], path: &Path) -> Option<&'a Path> {
    known
        .iter()
        .map(|known| Path::new(*known))
        .find(|known| known.starts_with(path) || path.starts_with(known))
}

fn secret_in(
    path: &Path,
    entries: &[(PathBuf, std::fs::FileType)],
    home: Option<&PathBuf>,
    reach: &Reach,
) -> Option<String> {
    if holds_a_home(path, home) {
        return Some(format!("a home folder, through {}", quoted(path)));
    }
    // One program's folder under .config is a fair grant; all of them together are not.
    let is_secret = |path: &&Path| path.ends_with(".env") || SECRETS.iter().any(|name| path.ends_with(name));
    let around = path.ancestors().filter(|folder| *folder == path || !folder.ends_with(".config"));
    let found = around.chain(entries.iter().map(|(entry, _)| entry.as_path())).find(is_secret);
    let exposed = Vec::from_iter(SYSTEM_SECRETS.into_iter().filter(|known| !reach.hides(known.as_ref())));
    found.or(among(&exposed, path)).map(quoted)
}

pub(super) fn secret_in_image(image: &Path) -> Option<PathBuf> {
    let users =
        std::fs::read_dir(image.join("home")).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut homes = [image.join("root"), image.join("app")].into_iter().chain(users.take(MOST_ENTRIES));
    homes.find_map(|home| {
        SECRETS
            .iter()
            .chain(&[".env"])
            .map(|name| home.join(name))
            .find(|path| path.symlink_metadata().is_ok())
    })
}
