//! Whether one call, path or host is allowed, and by which line.

use super::Subject;
use crate::error::{Error, Result};
use crate::meaning::calls::{Answer, witness};
use crate::meaning::paths::{Reach, real};
use crate::meaning::sets::{Cube, Sets};
use crate::place::Place;
use crate::policy::signatures::{self, Argument, Width};
use crate::policy::tables::Arch;
use crate::policy::{Access, Policy};
use crate::profile::outline::Outline;
use crate::profile::{arguments, rules};
use crate::seccomp::{Filter, guards, listing};
use crate::text::{quoted, suggest_or_list};
use std::net::IpAddr;
use std::path::Path;

pub(crate) struct Reply {
    /// "allowed", "refused", or for a call with arguments left open "partly".
    pub(crate) verdict: &'static str,
    pub(crate) summary: String,
    pub(crate) reasons: Vec<(String, Option<Place>)>,
}

impl Reply {
    fn new(is_allowed: bool, summary: String, reasons: Vec<(String, Option<Place>)>) -> Self {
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
        let mut reasons = Vec::new();
        for (answer, calls) in answers.parts.iter().rev().map(|(answer, calls)| (*answer, *calls & asked)) {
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
            _ if (asked - answers.with(Answer::Allow)).is_empty() => ("allowed", "allowed"),
            _ if (asked & answers.perhaps_allowed()).is_empty() => ("refused", "refused"),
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

pub(crate) fn path(subject: &Subject, asked: &Path) -> Result<Reply> {
    let outline = outline(subject, "--path")?;
    let absolute = std::path::absolute(asked)
        .map_err(|cause| Error::input(format!("--path {}: {cause}", quoted(asked))))?;
    let (path, mut reasons) = (real(&absolute), Vec::new());
    let rights = Reach::of(&outline.policy).rights(&path);
    if path != absolute {
        reasons.push((format!("it leads to {}", quoted(&path)), None));
    }
    let mut covering = Vec::from_iter(
        outline.grants.iter().filter(|(grant, _)| !Reach::new([grant]).rights(&path).is_empty()),
    );
    covering.sort_by_key(|(grant, _)| std::cmp::Reverse(real(&grant.path).components().count()));
    reasons.extend(covering.iter().map(|(grant, place)| {
        let overruled =
            if rights.contains(&grant.access) { "" } else { ", which a grant inside it overrules," };
        (format!("`{}`{overruled} at", grant.access.key()), Some(place.clone()))
    }));
    let is_own =
        ["/tmp", "/dev/shm", "/proc", "/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
    let is_made_up = ["/etc/passwd", "/etc/group", "/etc/hosts", "/etc/resolv.conf"];
    let is_own = is_own.iter().chain(&is_made_up).any(|own| absolute.starts_with(own));
    match (covering.is_empty(), rights.is_empty()) {
        (true, false) => reasons.push(("it is part of the interpreter's installation".to_owned(), None)),
        (true, true) if is_own => reasons
            .push(("in the posture `hardened`, the run has its own in place of the host's".to_owned(), None)),
        (true, true) => reasons.push(("no grant covers it".to_owned(), None)),
        (false, _) => {}
    }
    let verbs = Vec::from_iter(rights.iter().map(|right| match right {
        Access::Read => "read",
        Access::Write => "written",
        Access::Execute => "executed",
    }));
    let words = if verbs.is_empty() {
        "is not granted".to_owned()
    } else {
        format!("can be {}", verbs.join(" and "))
    };
    Ok(Reply::new(!rights.is_empty(), format!("{} {words}", quoted(&absolute)), reasons))
}

pub(crate) fn host(subject: &Subject, asked: &str) -> Result<Reply> {
    let outline = outline(subject, "--host")?;
    let without_port = asked
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(asked, |(name, _)| name);
    let address =
        [asked, without_port].iter().find_map(|name| name.trim_matches(['[', ']']).parse::<IpAddr>().ok());
    let is_local =
        address.map_or(without_port.eq_ignore_ascii_case("localhost"), |address| address.is_loopback());
    let refused = |reasons| Ok(Reply::new(false, format!("{} cannot be reached", quoted(asked)), reasons));
    if !is_local {
        return refused(vec![("`network.allow` is empty, so nothing leaves the run".to_owned(), None)]);
    }
    if !outline.policy.loopback {
        return refused(vec![("the loopback is down, by".to_owned(), outline.loopback.clone())]);
    }
    let family = if matches!(address, Some(IpAddr::V6(_))) { "AF_INET6" } else { "AF_INET" };
    let mut reasons = Vec::new();
    for needed in [&format!("socket({family}, SOCK_STREAM|SOCK_CLOEXEC, 0)"), "connect"] {
        let reply = call(subject, needed)?;
        reasons.extend(reply.reasons.into_iter().map(|(text, place)| (format!("{needed}: {text}"), place)));
        if reply.verdict == "refused" {
            return refused(reasons);
        }
    }
    Ok(Reply::new(
        true,
        format!("{} is the run's own loopback, and never the host's", quoted(asked)),
        reasons,
    ))
}

/// The filter of a `hardened` run, less the secret with which the launcher finishes its work.
pub(crate) fn filter(policy: &Policy) -> Result<String> {
    let guards =
        guards::for_step(&policy.limits, policy.grants.keys().any(|grant| grant.access == Access::Write));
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
