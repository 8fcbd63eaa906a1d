//! From a policy to another tool's format, with all that is lost on the way.

use super::{Converted, Foreign, Setting, firecracker, oci, systemd};
use qharden_policy::Policy;
use qharden_policy::error::Result;
use qharden_policy::profile::source::Source;
use qharden_policy::semantics::calls::{Answer, Rules};
use qharden_policy::semantics::compare;
use qharden_policy::semantics::sets::Sets;
use qharden_policy::syscalls::{Rule, Syscalls};
use qharden_policy::tables::Arch;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    /// JSON for Docker, Podman, runc and crun
    Oci,
    /// A compiled filter for `bwrap --seccomp`
    Bpf,
    /// A drop-in for a service, with syscalls, paths and limits
    Systemd,
    /// JSON for Firecracker
    Firecracker,
}

impl Format {
    /// What the launcher calls after it has installed the filter.
    fn launcher_calls(self) -> &'static str {
        match self {
            Format::Oci => {
                "execve openat close write fstat fstatfs getdents64 getpid futex rt_sigreturn epoll_pwait"
            }
            Format::Bpf => "execve wait4 write",
            Format::Systemd => "execve",
            Format::Firecracker => "",
        }
    }
}

/// With `may_loosen`, it adds the calls without which the format's launcher cannot start a program.
pub(crate) fn convert(policy: &Policy, format: Format, thread: &str, may_loosen: bool) -> Result<Converted> {
    let mut syscalls = Syscalls::clone(&policy.syscalls);
    let lacking: Vec<&'static str> = Sets::with(|sets| {
        let needed = format.launcher_calls().split_whitespace();
        needed.filter(|name| syscalls.answers(sets, name).with(Answer::Allow).is_empty()).collect()
    })?;
    let mut notes = Vec::new();
    if may_loosen || format == Format::Systemd {
        syscalls.rules.extend(lacking.iter().map(|name| (*name, vec![Rule::default()])));
    } else if !lacking.is_empty() {
        let calls = lacking.join(", ");
        notes.push(format!(
            "the launcher needs {calls} under this filter, and may fail to start; --allow-looser adds them"
        ));
    }
    let read_back = |json: serde_json::Value| {
        let text = qharden_policy::text::escape_json(&format!("{json:#}\n"));
        let filter =
            Foreign::read(&Source::embedded("the export", text.clone()), &Setting::default())?.remove(0);
        Ok((text.into_bytes(), compare::syscalls(&*policy.syscalls, &filter)?))
    };
    let (content, difference) = match format {
        Format::Oci => read_back(oci::write(&syscalls)?),
        Format::Firecracker => read_back(firecracker::write(&syscalls, thread)?),
        Format::Bpf => Ok((bpf(&syscalls)?, compare::syscalls(&*policy.syscalls, &syscalls)?)),
        Format::Systemd => systemd::write(policy, &syscalls),
    }?;
    notes.extend(difference.tighter.iter().map(|gain| format!("only the profile allows {}", gain.what)));
    notes.extend(difference.other.iter().map(|change| format!("the export {change}")));
    if format != Format::Systemd {
        notes.push(
            "paths, network, environment and limits are left out: this format holds syscall rules alone"
                .to_owned(),
        );
    }
    notes.push(
        "no supervisor reports refusals, or adjusts calls such as memfd_create and a set-user-ID chmod"
            .to_owned(),
    );
    Ok(Converted { content, looser: difference.looser.into_iter().map(|gain| gain.what).collect(), notes })
}

fn bpf(syscalls: &Syscalls) -> Result<Vec<u8>> {
    let program = qharden_policy::seccomp::standalone(syscalls, Arch::NATIVE)?;
    let bytes =
        program.iter().map(|op| [&op.code.to_ne_bytes()[..], &[op.jt, op.jf], &op.k.to_ne_bytes()].concat());
    Ok(bytes.flatten().collect())
}
