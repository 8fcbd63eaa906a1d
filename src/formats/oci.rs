//! The seccomp JSON of OCI runtimes, Docker and Podman.

use super::annotations::Annotated;
use super::json::File;
use super::{Comparison, Dependence, Entry, Foreign, Setting, terms};
use qharden_policy::error::{Error, Result};
use qharden_policy::semantics::calls::{Answer, Rules};
use qharden_policy::semantics::sets::{Cube, Sets};
use qharden_policy::signatures::Width;
use qharden_policy::syscalls::{Condition, Syscalls};
use qharden_policy::tables::{Arch, errno_name, known_errnos};
use qharden_policy::text::{quoted, some_of};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// As `architectures` and as `includes` spell it.
const ARCH: (&str, &str) = match Arch::NATIVE {
    Arch::X86_64 => ("SCMP_ARCH_X86_64", "amd64"),
    Arch::Aarch64 => ("SCMP_ARCH_AARCH64", "arm64"),
};

/// The other ABIs that this architecture's kernel may run.
const OTHER_ABIS: &[(&str, &str)] = match Arch::NATIVE {
    Arch::X86_64 => &[("SCMP_ARCH_X86", "32-bit x86"), ("SCMP_ARCH_X32", "x32")],
    Arch::Aarch64 => &[("SCMP_ARCH_ARM", "32-bit Arm")],
};

/// A refusal that takes more rules than this is left to the default.
const MOST_RULES_FOR_A_REFUSAL: usize = 64;

type List<T> = Option<Vec<T>>;

// An unknown key is refused unless it is an annotation: the runtimes match keys in any letter case, so one that was
// skipped could be a rule's condition.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a seccomp profile")]
pub(super) struct Profile<'a> {
    default_action: Action,
    default_errno_ret: Option<u16>,
    default_errno: Option<String>,
    architectures: List<String>,
    arch_map: List<Annotated<Family>>,
    flags: List<String>,
    listener_path: Option<String>,
    #[serde(rename = "listenerMetadata")]
    _listener_metadata: Option<IgnoredAny>,
    #[serde(borrow)]
    syscalls: List<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an entry of archMap")]
struct Family {
    architecture: String,
    sub_architectures: List<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a rule")]
struct Rule<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    #[serde(borrow)]
    names: List<&'a RawValue>,
    action: Action,
    errno_ret: Option<u16>,
    errno: Option<String>,
    args: List<Annotated<Argument>>,
    comment: Option<String>,
    includes: Option<Annotated<Circumstances>>,
    excludes: Option<Annotated<Circumstances>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "arches, caps and minKernel")]
struct Circumstances {
    arches: List<String>,
    caps: List<String>,
    min_kernel: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a test of an argument")]
struct Argument {
    index: Option<u8>,
    value: Option<u64>,
    value_two: Option<u64>,
    op: Operator,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Action {
    #[serde(rename = "SCMP_ACT_ALLOW")]
    Allow,
    #[serde(rename = "SCMP_ACT_LOG")]
    Log,
    #[serde(rename = "SCMP_ACT_ERRNO")]
    Errno,
    #[serde(rename = "SCMP_ACT_TRAP")]
    Trap,
    #[serde(rename = "SCMP_ACT_KILL_PROCESS")]
    KillProcess,
    #[serde(rename = "SCMP_ACT_KILL", alias = "SCMP_ACT_KILL_THREAD")]
    KillThread,
    #[serde(rename = "SCMP_ACT_TRACE")]
    Trace,
    #[serde(rename = "SCMP_ACT_NOTIFY")]
    Notify,
}

#[derive(Clone, Copy, Deserialize)]
enum Operator {
    #[serde(rename = "SCMP_CMP_EQ")]
    Eq,
    #[serde(rename = "SCMP_CMP_NE")]
    Ne,
    #[serde(rename = "SCMP_CMP_LT")]
    Lt,
    #[serde(rename = "SCMP_CMP_LE")]
    Le,
    #[serde(rename = "SCMP_CMP_GT")]
    Gt,
    #[serde(rename = "SCMP_CMP_GE")]
    Ge,
    #[serde(rename = "SCMP_CMP_MASKED_EQ")]
    MaskedEq,
}

impl Action {
    fn answer(self, number: Option<u16>, name: Option<&str>) -> Result<Answer, String> {
        Ok(match (self, name.filter(|name| !name.is_empty())) {
            (Action::Allow | Action::Log, _) => Answer::Allow,
            (Action::Trap, _) => Answer::Trap,
            (Action::KillProcess | Action::KillThread, _) => Answer::Kill,
            (Action::Trace | Action::Notify, _) => Answer::Open,
            (Action::Errno, None) => Answer::Errno(number.map_or(libc::EPERM, i32::from)),
            (Action::Errno, Some("ENOTSUP")) => Answer::Errno(libc::ENOTSUP),
            (Action::Errno, Some(name)) => {
                let known = known_errnos().find(|errno| errno_name(*errno) == name);
                let errno = known.or(name.parse::<u16>().ok().map(i32::from));
                Answer::Errno(errno.ok_or_else(|| format!("unknown errno {}", quoted(name)))?)
            }
        })
    }

    fn note(self) -> Option<&'static str> {
        match self {
            Action::Log => Some("calls with SCMP_ACT_LOG are allowed, and not logged"),
            Action::KillThread => Some("a kill ends the whole run, not one thread"),
            _ => None,
        }
    }
}

impl Argument {
    fn condition(&self) -> Result<Condition, String> {
        let value = self.value.unwrap_or(0);
        let (comparison, value) = match self.op {
            Operator::Eq => (Comparison::Eq, value),
            Operator::Ne => (Comparison::Ne, value),
            Operator::Lt => (Comparison::Lt, value),
            Operator::Le => (Comparison::Le, value),
            Operator::Gt => (Comparison::Gt, value),
            Operator::Ge => (Comparison::Ge, value),
            Operator::MaskedEq => (Comparison::MaskedEq(value), self.value_two.unwrap_or(0)),
        };
        comparison.condition(self.index.unwrap_or(0), Width::Bits64, value)
    }
}

fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

impl Circumstances {
    fn has_this_arch(&self) -> Option<bool> {
        let arches = self.arches.as_ref().filter(|arches| !arches.is_empty())?;
        Some(arches.iter().any(|arch| arch == ARCH.1))
    }

    /// The capabilities and the kernel that are not the case here, and whether any other is.
    fn unmet(&self, setting: &Setting) -> Result<(Vec<String>, bool), String> {
        let caps = self.caps.iter().flatten().cloned();
        let (mut met, mut unmet): (Vec<_>, Vec<_>) = caps.partition(|cap| setting.capabilities.contains(cap));
        if let Some(text) = self.min_kernel.as_deref().filter(|text| !text.is_empty()) {
            let least =
                version(text).ok_or_else(|| format!("minKernel is like \"4.8\", not {}", quoted(text)))?;
            let running = procfs::KernelVersion::current().map_err(|cause| cause.to_string())?;
            let is_met = (u32::from(running.major), u32::from(running.minor)) >= least;
            if is_met { &mut met } else { &mut unmet }.push(format!("Linux {text}"));
        }
        Ok((unmet, !met.is_empty()))
    }
}

impl Rule<'_> {
    /// `None` if it cannot apply, whatever else is held.
    fn dependence(&mut self, setting: &Setting) -> Result<Option<Dependence>, String> {
        let [includes, excludes] = [&mut self.includes, &mut self.excludes]
            .map(|one| one.take().map(|one| one.0).unwrap_or_default());
        let ((needs, _), (unless, is_excluded)) = (includes.unmet(setting)?, excludes.unmet(setting)?);
        let is_for_here = includes.has_this_arch() != Some(false) && excludes.has_this_arch() != Some(true);
        Ok((is_for_here && !is_excluded).then_some(Dependence { needs, unless }))
    }

    /// Any one of them makes it match.
    fn cases(&self) -> Result<Vec<Vec<Condition>>, String> {
        let conditions: Vec<Condition> =
            self.args.iter().flatten().map(|test| test.0.condition()).collect::<Result<_, _>>()?;
        let is_repeated =
            BTreeSet::from_iter(conditions.iter().map(|condition| condition.index)).len() < conditions.len();
        Ok(if is_repeated { conditions.into_iter().map(|one| vec![one]).collect() } else { vec![conditions] })
    }
}

pub(super) fn read<'a>(
    file: &File<'a>,
    Annotated(profile): Annotated<Profile<'a>>,
    setting: &Setting,
) -> Result<Foreign> {
    let default = profile.default_action.answer(profile.default_errno_ret, profile.default_errno.as_deref());
    let mut foreign =
        Foreign::new(file.start.clone(), default.map_err(|cause| Error::at(file.start.clone(), cause))?);
    let mut notes = BTreeSet::from_iter(profile.default_action.note());
    let mut wanted = BTreeSet::new();
    for raw in profile.syscalls.into_iter().flatten() {
        let Annotated::<Rule>(mut rule) = file.parse(raw)?;
        let fail = |cause: String| Error::at(file.place(raw), cause);
        let answer = rule.action.answer(rule.errno_ret, rule.errno.as_deref()).map_err(fail)?;
        let is_default = (rule.action, answer) == (profile.default_action, foreign.default);
        let Some(depends) = rule.dependence(setting).map_err(fail)?.filter(|_| !is_default).map(Rc::new)
        else {
            continue;
        };
        wanted.extend(depends.needs.iter().cloned());
        notes.extend(rule.action.note());
        let cases = rule.cases().map_err(fail)?;
        let comment = rule
            .comment
            .map(|text| String::from_iter(text.chars().take(200)))
            .filter(|text| !text.is_empty());
        for raw_name in rule.name.into_iter().chain(rule.names.into_iter().flatten()) {
            let (name, place) = (file.parse::<String>(raw_name)?, file.place(raw_name));
            for conditions in cases.iter().filter(|_| !name.is_empty()).cloned() {
                let (place, comment, depends) = (place.clone(), comment.clone(), depends.clone());
                foreign.add(&name, Entry { answer, conditions, place, comment, depends })?;
            }
        }
    }
    let family = profile
        .arch_map
        .into_iter()
        .flatten()
        .map(|family| family.0)
        .filter(|family| family.architecture == ARCH.0);
    let mut listed = profile.architectures.unwrap_or_default();
    listed.extend(family.flat_map(|family| family.sub_architectures.unwrap_or_default()));
    let open = OTHER_ABIS.iter().filter(|(abi, _)| listed.iter().any(|name| name == abi));
    foreign.unnamed.extend(open.map(|(_, name)| format!("calls of the {name} ABI")));

    foreign.notes.extend(notes.into_iter().map(str::to_owned));
    if !wanted.is_empty() {
        let wanted = some_of(&Vec::from_iter(wanted.iter().map(quoted)), 20);
        foreign
            .notes
            .push(format!("the rules that apply only with {wanted}; --cap keeps those of a capability"));
    }
    foreign
        .notes
        .extend(profile.flags.iter().flatten().map(|flag| format!("the flag {} is left out", quoted(flag))));
    let listener = profile.listener_path.filter(|path| !path.is_empty());
    foreign.unnamed.extend(listener.map(|path| format!("a listener at {} to answer calls", quoted(path))));
    Ok(foreign)
}

/// No two of its rules overlap, so their order does not matter.
pub(super) fn write(policy: &Syscalls) -> Result<Value> {
    let default = Answer::from(policy.refusal("", None, None));
    let rule = |answer: Answer, mut rule: Value, [action, errno]: [&str; 2]| {
        rule[action] = match answer {
            Answer::Allow => "SCMP_ACT_ALLOW".into(),
            Answer::Errno(number) => {
                rule[errno] = number.into();
                "SCMP_ACT_ERRNO".into()
            }
            _ => "SCMP_ACT_KILL_PROCESS".into(),
        };
        rule
    };
    let keys = ["action", "errnoRet"];
    let rules = Sets::with(|sets| {
        let (mut plain, mut tested) = (BTreeMap::<Answer, Vec<&str>>::new(), Vec::new());
        for (_, name) in Arch::NATIVE.syscalls() {
            for (answer, calls) in policy.answers(sets, name).parts {
                match terms::of(sets, calls, policy.rules_of(name)) {
                    // An old runc tells from the highest number named where ENOSYS begins.
                    _ if calls.is_full() && (answer != default || name == "clone3") => {
                        plain.entry(answer).or_default().push(name)
                    }
                    _ if answer == default => {}
                    None if answer == Answer::Allow => return Err(terms::too_many(name)),
                    Some(cubes) if answer == Answer::Allow || cubes.len() <= MOST_RULES_FOR_A_REFUSAL => {
                        tested.extend(cubes.iter().map(|cube| {
                            rule(answer, json!({ "names": [name], "args": arguments(cube) }), keys)
                        }));
                    }
                    _ => {}
                }
            }
        }
        let plain = plain.into_iter().rev().map(|(answer, mut names)| {
            names.sort_unstable();
            rule(answer, json!({ "names": names }), keys)
        });
        Ok(Vec::from_iter(plain.chain(tested)))
    })??;
    Ok(rule(
        default,
        json!({ "architectures": [ARCH.0], "syscalls": rules }),
        ["defaultAction", "defaultErrnoRet"],
    ))
}

/// The format compares 64 bits, so a narrower argument takes a mask.
fn arguments(cube: &Cube) -> Vec<Value> {
    let test = |index: usize| match (cube.masks[index], cube.values[index]) {
        (0, _) => None,
        (u64::MAX, value) => Some(json!({ "index": index, "op": "SCMP_CMP_EQ", "value": value })),
        (mask, value) => {
            Some(json!({ "index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value }))
        }
    };
    (0..6).filter_map(test).collect()
}
