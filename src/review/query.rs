//! Whether one call, path or host is allowed, and by which line.

use super::Subject;
use qharden_policy::endpoint::Endpoint;
use qharden_policy::error::{Error, Result};
use qharden_policy::plan::paths::{View, follow};
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::surfaces::SURFACES;
use qharden_policy::profile::{arguments, rules};
use qharden_policy::seccomp::guards::{self, Guard, Response};
use qharden_policy::seccomp::{Filter, listing};
use qharden_policy::semantics::calls::{Answer, Witness, within, witness};
use qharden_policy::semantics::paths::{Optional, Reach, real};
use qharden_policy::semantics::sets::{Cube, Sets};
use qharden_policy::signatures::{self, Argument, Width};
use qharden_policy::span::Span;
use qharden_policy::tables::Arch;
use qharden_policy::text::{quoted, suggest_or_list};
use qharden_policy::{Access, Grant, Policy, Proc};
use std::net::IpAddr;
use std::path::Path;

pub(crate) struct Reply {
    /// "allowed", "refused", or for a call with arguments left open "partly".
    pub(crate) verdict: &'static str,
    pub(crate) summary: String,
    pub(crate) reasons: Vec<(String, Option<Span>)>,
}

impl Reply {
    fn new(is_allowed: bool, summary: String, reasons: Vec<(String, Option<Span>)>) -> Self {
        Self { verdict: if is_allowed { "allowed" } else { "refused" }, summary, reasons }
    }
}

/// Reads `socket`, `socket(AF_INET, _, 0)` or `socket(domain = AF_INET)`.
fn parse_call(text: &str) -> Result<(&'static str, Cube), String> {
    let (name, rest) = text.split_once('(').unwrap_or((text, ")"));
    let inside = rest.trim().strip_suffix(')').ok_or("a `)` is missing")?;
    let syscall = rules::syscall_name(name.trim())?;
    Arch::NATIVE.number(syscall).ok_or_else(|| format!("this architecture has no {syscall}"))?;
    let (known, mut cube) = (signatures::arguments(syscall), Cube::default());
    let words = inside.split(',').map(str::trim).enumerate();
    for (position, word) in words.filter(|(_, word)| !["", "_", "*", "…", "..."].contains(word)) {
        let names = Vec::from_iter(known.iter().map(|argument| argument.name));
        let (index, value) = match word.split_once('=').map(|(key, value)| (key.trim(), value)) {
            None if position < 6 => (position, word),
            None => return Err("a syscall has at most six arguments".to_owned()),
            Some((key, value)) => {
                let unknown =
                    || format!("{syscall} has no argument {}{}", quoted(key), suggest_or_list(key, &names));
                (names.iter().position(|name| name.eq_ignore_ascii_case(key)).ok_or_else(unknown)?, value)
            }
        };
        if cube.masks[index] != 0 {
            return Err(format!("{} gives an argument a second value", quoted(word)));
        }
        // The whole register, so that one can ask about garbage in its upper half.
        let family = known.get(index).and_then(|argument| argument.family);
        let register = Argument {
            index: index as u8,
            name: "a register",
            width: Width::Bits64,
            is_pointer: false,
            family,
        };
        (cube.masks[index], cube.values[index]) = (u64::MAX, arguments::number(&register, &value.into())?);
    }
    Ok((syscall, cube))
}

pub(crate) fn call(subject: &Subject, text: &str) -> Result<Reply> {
    let (syscall, cube) =
        parse_call(text).map_err(|cause| Error::input(format!("--call {}: {cause}", quoted(text))))?;
    Sets::with(|sets| {
        let (asked, answers, lines) =
            (sets.of_cube(&cube), subject.rules().answers(sets, syscall), subject.lines(syscall));
        let (mut reasons, mut adjusted) = (Vec::new(), sets.none());
        let guards = subject.outline().map(|outline| guards_of(&outline.policy)).unwrap_or_default();
        for guard in guards.iter().filter(|guard| guard.syscall == syscall) {
            let errno = match guard.response {
                Response::Answer(errno @ 1..) => errno,
                Response::SetId => libc::EPERM,
                _ => continue,
            };
            let calls = sets.all_of(&guard.conditions) & asked & answers.with(Answer::Allow);
            let said = |call: Witness| {
                format!(
                    "{} is refused with {} by qharden itself, whatever the profile says",
                    call.text,
                    Answer::Errno(errno)
                )
            };
            reasons.extend(witness(sets, syscall, calls).map(|call| (said(call), None)));
            adjusted = adjusted | calls;
        }
        for (answer, calls) in
            answers.parts.iter().rev().map(|(answer, calls)| (*answer, (*calls & asked) - adjusted))
        {
            let outcome = match answer {
                Answer::Allow => "allowed".to_owned(),
                Answer::Open => "left to the runtime".to_owned(),
                refusal => format!("refused with {refusal}"),
            };
            let said_of = |part| {
                let example = witness(sets, syscall, part)?.text;
                Some(if calls == asked { outcome.clone() } else { format!("{example} is {outcome}") })
            };
            let mut undecided = calls;
            for surface in SURFACES.iter().filter(|_| subject.outline().is_some()) {
                let (part, name) = (within(sets, surface, syscall) & calls, surface.name);
                let is_closed =
                    subject.outline().is_some_and(|outline| surface.is_closed_by(&outline.policy.syscalls));
                let (words, place) = match subject.naming(surface) {
                    Some(place) if answer == Answer::Allow => {
                        (format!("since the kernel surface {name} is opened by"), Some(place))
                    }
                    None if is_closed => (
                        format!("since the kernel surface {name} is closed; {} opens it", surface.line()),
                        None,
                    ),
                    _ => continue,
                };
                reasons.extend(said_of(part).map(|said| (format!("{said} {words}"), place.cloned())));
                undecided = undecided - part;
            }
            for line in
                lines.iter().filter(|line| answer == Answer::Open || line.allows == (answer == Answer::Allow))
            {
                let part = sets.all_of(line.conditions) & calls;
                let how = if line.is_quiet { ", quietly," } else { "" };
                reasons
                    .extend(said_of(part).map(|said| (format!("{said}{how} by"), Some(line.place.clone()))));
                undecided = undecided - part;
            }
            let lacking = if answer < Answer::Open { "allows" } else { "refuses" };
            reasons
                .extend(said_of(undecided).map(|said| (format!("{said} since no rule {lacking} it"), None)));
        }
        let (verdict, words) = match asked {
            _ if (asked - answers.with(Answer::Allow)).is_empty() && adjusted.is_empty() => {
                ("allowed", "allowed")
            }
            _ if ((asked - adjusted) & answers.perhaps_allowed()).is_empty() => ("refused", "refused"),
            _ => ("partly", "allowed in some cases only"),
        };
        Reply { verdict, summary: format!("{} is {words}", text.trim()), reasons }
    })
}

fn outline<'a>(subject: &'a Subject, option: &str) -> Result<&'a Outline> {
    subject
        .outline()
        .ok_or_else(|| Error::input(format!("{option} needs a profile; this file holds syscall rules alone")))
}

/// What every run has of its own, in place of the host's.
const PROVIDED: [(&str, &str); 3] = [
    ("/tmp /dev/shm", "is in a private folder of the run's, which it can read and write"),
    ("/dev/null /dev/zero /dev/full /dev/random /dev/urandom", "is one of the devices that every run has"),
    (
        "/proc /etc/passwd /etc/group /etc/hosts /etc/resolv.conf",
        "is the run's own, and tells nothing of the host",
    ),
];

pub(crate) fn path(subject: &Subject, asked: &Path) -> Result<Reply> {
    let outline = outline(subject, "--path")?;
    let absolute = std::path::absolute(asked)
        .map_err(|cause| Error::input(format!("--path {}: {cause}", quoted(asked))))?;
    let (path, shown) = (real(&absolute), quoted(&absolute));
    if let Some(image) =
        outline.policy.image.as_ref().filter(|_| qharden_policy::plan::image::Image::replaces(&absolute))
    {
        let reasons = vec![(format!("the root is the image {}, by", quoted(image)), outline.image.clone())];
        return Ok(Reply::new(
            true,
            format!("{shown} is the image's, if that has it, and never the host's"),
            reasons,
        ));
    }
    if let Some((hidden, origin)) =
        outline.policy.hidden.iter().find(|(hidden, _)| path.starts_with(real(hidden)))
    {
        let reason =
            format!("{} is in filesystem.hide, at {}", quoted(hidden), origin.as_deref().unwrap_or_default());
        return Ok(Reply::new(false, format!("{shown} is hidden"), vec![(reason, None)]));
    }
    if Proc::needed_for(&absolute) > outline.policy.proc {
        let reasons =
            vec![("it is left out of /proc by".to_owned(), outline.keys.get("filesystem.proc").cloned())];
        return Ok(Reply::new(false, format!("{shown} is not there"), reasons));
    }
    let rights = Reach::of(&outline.policy, Optional::AsHere).rights(&path);
    if rights.is_empty() {
        let is_plain = absolute.components().all(|part| part != std::path::Component::ParentDir);
        let provided = PROVIDED
            .iter()
            .find(|(paths, _)| is_plain && paths.split(' ').any(|own| absolute.starts_with(own)));
        let reasons = vec![(format!("no grant covers the host's {}", quoted(&path)), None)];
        let words = provided.map_or("is not granted", |(_, words)| words);
        return Ok(Reply::new(provided.is_some(), format!("{shown} {words}"), reasons));
    }
    let brought = qharden_policy::plan::interpreter_grants(&outline.policy).unwrap_or_default();
    let view = View::of_those_present(outline.policy.grants.keys().chain(&brought))?;
    let links = absolute
        .ancestors()
        .find_map(|existing| follow(existing).ok())
        .map(|route| route.links)
        .unwrap_or_default();
    if let Some((link, _)) = links.iter().find(|(link, _)| !view.has_link(link)) {
        let reason = format!(
            "it leads to {}, which is granted, but through the link {}, which is not",
            quoted(&path),
            quoted(link)
        );
        return Ok(Reply::new(false, format!("{shown} is not granted"), vec![(reason, None)]));
    }
    let covers =
        |(grant, _): &&(Grant, Span)| !Reach::new([grant], Optional::AsHere).rights(&path).is_empty();
    let mut covering = Vec::from_iter(outline.grants.iter().filter(covers));
    covering.sort_by_key(|(grant, _)| std::cmp::Reverse(real(&grant.path).components().count()));
    let mut reasons =
        Vec::from_iter((path != absolute).then(|| (format!("it leads to {}", quoted(&path)), None)));
    reasons.extend(
        covering.is_empty().then(|| ("it is part of the interpreter's installation".to_owned(), None)),
    );
    reasons.extend(covering.iter().map(|(grant, place)| {
        let overruled =
            if rights.contains(&grant.access) { "" } else { ", which a grant inside it overrules," };
        (format!("`{}`{overruled} at", grant.access.key()), Some(place.clone()))
    }));
    let verbs = Vec::from_iter(rights.iter().map(|right| right.verbs()[1]));
    Ok(Reply::new(true, format!("{shown} can be {}", verbs.join(" and ")), reasons))
}

pub(crate) fn host(subject: &Subject, asked: &str) -> Result<Reply> {
    let outline = outline(subject, "--host")?;
    let without_port = asked
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(asked, |(name, _)| name);
    let address =
        [asked, without_port].iter().find_map(|name| name.trim_matches(['[', ']']).parse::<IpAddr>().ok());
    let is_local = address.map_or(without_port.eq_ignore_ascii_case("localhost"), |address| {
        address.is_loopback() || address.is_unspecified()
    });
    let refused = |reasons| Ok(Reply::new(false, format!("{} cannot be reached", quoted(asked)), reasons));
    let target = Endpoint::single(asked, Some(443)).ok();
    let entry = outline.hosts.iter().find(|(entry, _)| {
        let on_any_port = |target: &Endpoint| Endpoint {
            port: if without_port == asked { entry.port } else { target.port },
            ..target.clone()
        };
        target.as_ref().is_some_and(|target| entry.covers(&on_any_port(target)))
    });
    if !is_local && entry.is_none() {
        let cause = if outline.hosts.is_empty() {
            "`network.allow` is empty"
        } else {
            "no entry of `network.allow` covers it"
        };
        let mut credentials = outline.policy.egress.credentials.iter();
        let brokered = credentials.find(|(_, found)| Some(&found.upstream.endpoint) == target.as_ref());
        return match brokered {
            Some((name, _)) => {
                let reasons =
                    vec![("it is the upstream of".to_owned(), outline.credentials.get(name).cloned())];
                Ok(Reply {
                    verdict: "partly",
                    summary: format!("{} is reached through the broker only", quoted(asked)),
                    reasons,
                })
            }
            None => refused(vec![(format!("{cause}, so nothing leaves the run for it"), None)]),
        };
    }
    if !outline.policy.loopback {
        return refused(vec![("the loopback is down, by".to_owned(), outline.loopback.clone())]);
    }
    let family = if matches!((address, entry), (Some(IpAddr::V6(_)), None)) { "AF_INET6" } else { "AF_INET" };
    let mut reasons = Vec::new();
    for needed in [&format!("socket({family}, SOCK_STREAM|SOCK_CLOEXEC, 0)"), "connect"] {
        let reply = call(subject, needed)?;
        reasons.extend(reply.reasons.into_iter().map(|(text, place)| (format!("{needed}: {text}"), place)));
        if reply.verdict == "refused" {
            return refused(reasons);
        }
    }
    reasons.splice(..0, entry.map(|(_, place)| ("allowed by".to_owned(), Some(place.clone()))));
    let how = if entry.is_some() {
        "can be reached through the proxy"
    } else {
        "is the run's own loopback, and never the host's"
    };
    Ok(Reply::new(true, format!("{} {how}", quoted(asked)), reasons))
}

fn guards_of(policy: &Policy) -> Vec<Guard> {
    let writes_to_host = policy.grants.keys().any(|grant| grant.access == Access::Write);
    [guards::for_step(&policy.limits, writes_to_host), guards::for_cleanup(policy)].concat()
}

/// The filter of a `hardened` run, less the secret with which the launcher finishes its work.
pub(crate) fn filter(policy: &Policy) -> Result<String> {
    let guards = guards_of(policy);
    let filter = Filter {
        arch: Arch::NATIVE,
        policy: &policy.syscalls,
        guards: &guards,
        key: None,
        has_listener: true,
        traced: None,
    };
    Ok(listing::of(&filter.compile_guarding(true)?, Arch::NATIVE))
}
