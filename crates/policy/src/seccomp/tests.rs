//! The compiled filter against the reference evaluator.

use super::*;
use crate::Policy;
use crate::syscalls::Call;
use crate::testing::{policy, value};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

const KEY: LauncherKey = LauncherKey([0x1234_5678_9abc_def0, 0x0fed_cba9_8765_4321]);

/// Written apart from the compiler's own mapping, so that a slip there shows.
fn expected(filter: &Filter, call: &Call) -> u32 {
    const NOTIFY: u32 = 0x7fc0_0000;
    let name = filter.arch.name(call.number).unwrap_or_default();
    match (filter.policy.decide(filter.arch, call), guards::responses(filter.guards, name, &call.args).next())
    {
        (Verdict::Allow, None) => 0x7fff_0000,
        (Verdict::Allow, Some(Response::Answer(errno))) | (Verdict::Quiet(errno), _) => {
            0x5_0000 + errno as u32
        }
        _ => NOTIFY,
    }
}

fn assert_agreement(filter: &Filter, arguments: &[[u64; 6]]) {
    let program = filter.compile().unwrap();
    let beyond = [0x3fff_ffff, 0x4000_0000, 0x4000_0027, 0x7fff_ffff, 0x8000_0000, u32::MAX];
    for number in (0..NUMBER_LIMIT + 2).chain(beyond) {
        let name = filter.arch.name(number).unwrap_or_default();
        let has_arguments = filter.policy.rules_of(name).iter().any(|rule| !rule.conditions.is_empty())
            || filter.guards.iter().any(|guard| guard.syscall == name);
        for args in &arguments[..if has_arguments { arguments.len() } else { 1 }] {
            for audit_arch in [filter.arch.audit_id(), 0x4000_0003] {
                let call = Call { audit_arch, number, args: *args };
                assert_eq!(interpret::run(&program, &call).0, expected(filter, &call), "{name} {call:x?}");
            }
        }
    }
}

fn arguments() -> impl Strategy<Value = Vec<[u64; 6]>> {
    vec(proptest::array::uniform6(value()), 64)
}

proptest! {
    #![proptest_config(crate::testing::seeded(400))]
    #[test]
    fn random_policies_compile_to_what_they_mean(policy in policy(), arguments in arguments(), arch in select(&Arch::ALL[..])) {
        let guards = guards::for_step(&Default::default(), true);
        assert_agreement(&Filter { arch, policy: &policy, guards: &guards, key: Some(KEY), traced: None, has_listener: true }, &arguments);
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(4))]
    #[test]
    fn built_in_profiles_compile_to_what_they_mean(arguments in arguments()) {
        for name in crate::profile::builtin::names() {
            let policy = Policy::load(name).unwrap();
            let guards = guards::for_step(&policy.limits, true);
            assert_agreement(&Filter { arch: Arch::NATIVE, policy: &policy.syscalls, guards: &guards, key: Some(KEY), traced: None, has_listener: true }, &arguments);
        }
    }
}

#[test]
fn the_key_opens_only_the_launchers_calls_and_only_whole() {
    let (arch, policy) = (Arch::NATIVE, Syscalls::default());
    let program =
        Filter { arch, policy: &policy, guards: &[], key: Some(KEY), traced: None, has_listener: true }
            .compile()
            .unwrap();
    let [low, high] = KEY.0;
    for (number, name) in arch.syscalls() {
        let is_allowed = |low, high| {
            let call = Call { audit_arch: arch.audit_id(), number, args: [0, 0, 0, 0, low, high] };
            interpret::run(&program, &call).0 == SECCOMP_RET_ALLOW
        };
        assert_eq!(is_allowed(low, high), LAUNCHER_CALLS.contains(&name), "{name}");
        assert!(!is_allowed(low ^ 1 << 40, high) && !is_allowed(low, high ^ 1), "{name}");
    }
}

#[test]
fn a_plain_allow_takes_a_dozen_instructions() {
    let (arch, policy) = (Arch::NATIVE, Policy::load("python").unwrap());
    let program = Filter {
        arch,
        policy: &policy.syscalls,
        guards: &[],
        key: Some(KEY),
        traced: None,
        has_listener: true,
    }
    .compile()
    .unwrap();
    for (number, name) in arch.syscalls() {
        let call = Call { audit_arch: arch.audit_id(), number, args: [0; 6] };
        if matches!(policy.syscalls.rules_of(name), [only] if only.is_plain(Action::Allow)) {
            assert!(interpret::run(&program, &call).1 <= 14, "{name}");
        }
    }
}

#[test]
fn a_policy_too_large_for_the_kernel_is_refused() {
    let values: Vec<String> = (0..5000).map(|value| (2 * value).to_string()).collect();
    let text = format!("syscalls.rule = [{{ name = 'ioctl', args.request = [{}] }}]", values.join(","));
    let policy = Policy::from_toml("large", &text).unwrap();
    let error = Filter {
        arch: Arch::NATIVE,
        policy: &policy.syscalls,
        guards: &[],
        key: Some(KEY),
        traced: None,
        has_listener: true,
    }
    .compile()
    .unwrap_err();
    assert!(error.to_string().contains("the kernel takes 4096"));
}
