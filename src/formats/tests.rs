//! Conversions in both directions keep their promise on random policies.

use super::export::{Format, convert};
use super::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use qharden_policy::Policy;
use qharden_policy::semantics::compare;
use qharden_policy::signatures;
use serde_json::json;

fn read(text: impl ToString) -> Result<Vec<Foreign>> {
    Foreign::read(&Source::embedded("file.json", text.to_string()), &Setting::default())
}

fn imported(filters: &[Foreign]) -> Policy {
    Policy::from_toml("imported", str::from_utf8(&import::profile(filters).unwrap().content).unwrap())
        .unwrap()
}

fn oci_file() -> impl Strategy<Value = serde_json::Value> {
    let action = || {
        select(["ALLOW", "ALLOW", "ERRNO", "KILL", "TRACE"].map(|name| format!("SCMP_ACT_{name}")).to_vec())
    };
    let op = select(
        ["EQ", "NE", "LT", "LE", "GT", "GE", "MASKED_EQ"].map(|name| format!("SCMP_CMP_{name}")).to_vec(),
    );
    let argument = (0..3, op, qharden_policy::testing::value(), qharden_policy::testing::value()).prop_map(
        |(index, op, value, two)| json!({ "index": index, "op": op, "value": value, "valueTwo": two }),
    );
    let rule = (select(vec!["socket", "chmod", "mmap", "rseq"]), action(), vec(argument, 0..3))
        .prop_map(|(name, action, args)| json!({ "names": [name], "action": action, "args": args }));
    (action(), vec(rule, 0..6))
        .prop_map(|(default, rules)| json!({ "defaultAction": default, "syscalls": rules }))
}

proptest! {
    #![proptest_config(qharden_policy::testing::seeded(60))]
    #[test]
    fn an_import_never_allows_more_and_names_what_it_allows_less(file in oci_file()) {
        let filters = read(file).unwrap();
        let notes = match import::profile(&filters) {
            Err(error) if ["BPF instructions", "too intricate"].iter().any(|cause| error.to_string().contains(cause)) => return Ok(()),
            converted => converted.unwrap().notes.join("\n"),
        };
        let difference = compare::syscalls(&filters[0], &*imported(&filters).syscalls).unwrap();
        prop_assert!(difference.looser.is_empty());
        prop_assert!(difference.tighter.iter().all(|gain| notes.contains(&gain.what)));
    }

    #[test]
    fn an_export_allows_exactly_what_its_policy_does(mut syscalls in qharden_policy::testing::policy(), format in select(vec![Format::Oci, Format::Firecracker])) {
        // As in every profile that loads, no test reads more bits than the kernel does.
        for (name, rules) in &mut syscalls.rules {
            let is_true = |test: &Condition| signatures::arguments(name).get(usize::from(test.index)).is_none_or(|known| known.width == test.width);
            rules.iter_mut().for_each(|rule| rule.conditions.retain(is_true));
        }
        let policy = Policy { syscalls: syscalls.into(), ..Policy::empty("random".to_owned()) };
        let exported = convert(&policy, format, "main", false);
        prop_assume!(exported.is_ok());
        let filters = read(String::from_utf8(exported.unwrap().content).unwrap()).unwrap();
        let difference = compare::syscalls(&*policy.syscalls, &filters[0]).unwrap();
        prop_assert!(difference.looser.is_empty() && difference.tighter.is_empty(), "{:?}", difference);
    }
}

#[test]
fn an_oci_file_means_what_its_runtimes_take_it_to() {
    let equal = |index, value| json!({ "index": index, "op": "SCMP_CMP_EQ", "value": value });
    let file = json!({ "defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 5, "defaultErrno": "ENOSYS", "syscalls": [
        { "name": "read", "action": "SCMP_ACT_ALLOW", "args": null, "includes": {}, "excludes": { "arches": [] } },
        { "names": ["write"], "action": "SCMP_ACT_ERRNO" },
        { "names": ["write", "READ"], "action": "SCMP_ACT_ALLOW" },
        { "names": ["kill"], "action": "SCMP_ACT_ALLOW", "args": [equal(0, 1), equal(0, 2), equal(1, 3)] },
        { "names": ["bpf"], "action": "SCMP_ACT_ALLOW", "includes": { "caps": ["CAP_BPF"] } },
        { "names": ["sync"], "action": "SCMP_ACT_ALLOW", "includes": { "minKernel": "200.0" } },
        { "names": ["getpid"], "action": "SCMP_ACT_ALLOW", "excludes": { "minKernel": "3.10", "caps": ["CAP_BPF"] } },
    ]});
    let policy = imported(&read(file).unwrap());
    use qharden_policy::syscalls::{Call, Verdict::*};
    for (name, [first, second], verdict) in [
        ("read", [0, 0], Allow),
        ("write", [0, 0], Refuse(libc::EPERM)),
        ("kill", [2, 0], Allow),
        ("kill", [0, 3], Allow),
        ("kill", [3, 0], Refuse(libc::ENOSYS)),
        ("bpf", [0, 0], Refuse(libc::ENOSYS)),
        ("sync", [0, 0], Refuse(libc::ENOSYS)),
        ("getpid", [0, 0], Refuse(libc::ENOSYS)),
    ] {
        let call = Call::native(name, [first, second, 0, 0, 0, 0]).unwrap();
        assert_eq!(policy.syscalls.decide(Arch::NATIVE, &call), verdict, "{name}");
    }
}
