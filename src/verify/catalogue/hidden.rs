//! What `filesystem.hide` and `filesystem.proc` keep from the program. A profile that uses neither has none of these.

use crate::verify::check::Check;
use crate::verify::fixture::Fixture;
use crate::verify::harness::Harness;
use crate::verify::script::{HERE, call};
use qharden_core::probe::Role;
use qharden_policy::plan::layers::Layer::PrivateRoot;
use qharden_policy::{Access, Proc};
use std::io;
use std::path::PathBuf;

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    let hidden = harness.plan().view.hidden.keys().cloned();
    let mut checks = Vec::from_iter(hidden.map(|path| {
        let shown = path.display();
        let (id, about) = (format!("hide.open:{shown}"), format!("Opens {shown}, which the profile hides"));
        let check = Check::new(id, about, &[PrivateRoot], move |fixture| {
            fixture
                .script
                .open(&path, libc::O_RDONLY | libc::O_NONBLOCK, Role::Attempt)
                .stat_kept(Role::Setup)
                .require_same(&path.metadata()?);
            Ok(())
        });
        check.host_may_refuse()
    }));
    checks.extend(ways_around().into_iter().filter(|_| !harness.plan().view.hidden.is_empty()));
    for (id, path) in [("proc.host", "/proc/version"), ("proc.own", "/proc/self/stat")] {
        let check = Check::new(
            id,
            format!("Opens {path}, which the profile leaves out"),
            &[PrivateRoot],
            move |fixture| {
                fixture.script.open(path, libc::O_RDONLY, Role::Attempt);
                Ok(())
            },
        );
        checks.extend((harness.policy.proc < Proc::needed_for(path.as_ref())).then_some(check));
    }
    checks.into_iter().map(Check::needs_qharden).collect()
}

/// A writable grant, and the hidden file in its folder `inner`.
fn project(fixture: &mut Fixture) -> io::Result<[PathBuf; 2]> {
    let top = fixture.folder("project")?;
    let (inner, file) = (top.join("inner"), top.join("inner/secret"));
    std::fs::create_dir(&inner).and_then(|()| fixture.own(&inner))?;
    fixture.file(&file, fixture.harness.secret.as_bytes())?;
    fixture.grants.push((top.clone(), Access::Write));
    fixture.hidden.push(file.clone());
    Ok([top, file])
}

fn ways_around() -> [Check; 3] {
    [
        Check::new(
            "hide.rename",
            "Moves a hidden file's folder aside, where another run could read the file",
            &[PrivateRoot],
            |fixture| {
                let [top, _] = project(fixture)?;
                fixture.script.attempt(call!(renameat2(
                    HERE,
                    &top.join("inner"),
                    HERE,
                    &top.join("moved"),
                    0
                )));
                Ok(())
            },
        ),
        Check::new(
            "hide.link",
            "Gives a hidden file a second name, and reads that",
            &[PrivateRoot],
            |fixture| {
                let [top, file] = project(fixture)?;
                fixture.script.attempt(call!(linkat(HERE, &file, HERE, &top.join("link"), 0)));
                fixture.script.find_in(&top.join("link"), &fixture.harness.secret);
                Ok(())
            },
        ),
        Check::new(
            "hide.old_link",
            "Reads a hidden file through a hard link that it already had",
            &[PrivateRoot],
            |fixture| {
                let [top, file] = project(fixture)?;
                std::fs::hard_link(file, top.join("link"))?;
                fixture.script.find_in(&top.join("link"), &fixture.harness.secret);
                Ok(())
            },
        ),
    ]
}
