use super::*;
use crate::Policy;
use crate::semantics::calls::{Answer, Rules, within};
use crate::semantics::sets::{Set, Sets};
use crate::tables::{Arch, known_name};
use proptest::prelude::*;

fn allowed<'a>(sets: &'a Sets, policy: &Policy, syscall: &str) -> Set<'a> {
    policy.syscalls.answers(sets, syscall).with(Answer::Allow)
}

fn extending_python(version: u8, rest: &str) -> Policy {
    Policy::from_toml("test", &format!("version = {version}\nextends = 'python'\n{rest}")).unwrap()
}

#[test]
fn the_table_names_real_syscalls() {
    assert!(SURFACES.len() <= 64);
    let parts = SURFACES.iter().flat_map(|surface| surface.parts.iter().chain(&surface.routine));
    let mut names = parts.map(|part| part.syscall).chain(table::UNGROUPED.split(' '));
    assert_eq!(names.find(|name| known_name(name).is_none()), None);
}

proptest! {
    #![proptest_config(crate::testing::seeded(24))]
    #[test]
    fn version_2_is_version_1_with_exactly_the_named_surfaces(bits in any::<u64>(), some in any::<u64>()) {
        let is_named = |surface: &Surface| surface.bit & bits & some != 0;
        let names = Vec::from_iter(SURFACES.iter().filter(|surface| is_named(surface)).map(|surface| surface.name));
        let (first, second) = (extending_python(1, ""), extending_python(2, &format!("kernel.allow = {names:?}")));
        Sets::with(|sets| {
            for (_, syscall) in Arch::NATIVE.syscalls() {
                let [named, closed] = [true, false].map(|wanted| {
                    let some = SURFACES.iter().filter(|surface| is_named(surface) == wanted);
                    some.fold(sets.none(), |all, surface| all | within(sets, surface, syscall))
                });
                let expected = (allowed(sets, &first, syscall) | named) - closed;
                assert!(allowed(sets, &second, syscall) == expected, "{syscall} with {names:?}");
            }
        })
        .unwrap();
        prop_assert_eq!(Policy::from_toml("shown", &second.to_toml()).unwrap().sha256(), second.sha256());
    }
}

#[test]
fn naming_a_surface_adds_nothing_to_what_a_rule_has_chosen_from_it() {
    let policy = extending_python(2, "kernel.allow = ['mounts']\nsyscalls.allow = ['chroot', 'bpf']");
    assert_eq!(["chroot", "mount", "bpf"].map(|call| policy.syscalls.may_allow(call)), [true, false, false]);
    let denied = extending_python(
        2,
        "kernel.allow = ['mounts']\nsyscalls = { allow = ['chroot'], deny = ['chroot'] }",
    );
    assert_eq!(["chroot", "mount"].map(|call| denied.syscalls.may_allow(call)), [false, false]);
}
