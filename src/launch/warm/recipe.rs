//! What `child::payload` does to a cold program, as a list of calls that a fork of the template makes on itself.
//!
//! In 64-bit words: a header, the calls, and then their data. `sitecustomize.py` reads it.

use crate::child::message::Stage;
use crate::child::warm::{JOINED, LISTENER, SOCKET};
use crate::error::Result;
use crate::job::Job;
use crate::plan::invocation::Command;
use crate::plan::{INNER_USER, Plan, SCRATCH};
use crate::sys::identity::VERSION_3;
use libc::*;
use std::os::unix::ffi::OsStrExt;

#[derive(Clone, Copy)]
enum Arg {
    Number(i64),
    /// The address of this offset in the data.
    Data(usize),
    /// One of the descriptors that the fork starts with or is sent, or after those, the result of a call.
    Slot(usize),
}

use Arg::*;

#[derive(Default)]
struct Recipe {
    /// For each: the stage, the number, two bits of kind for each argument, and the arguments.
    calls: Vec<[i64; 9]>,
    data: Vec<u8>,
    /// The offsets in the data of words that are themselves offsets, to be made addresses.
    pointers: Vec<i64>,
    slots: usize,
    /// Only a probe is given the launcher's key.
    key: [u64; 2],
}

impl Recipe {
    fn slot(&mut self) -> Arg {
        self.slots += 1;
        Slot(self.slots - 1)
    }

    fn bytes(&mut self, bytes: &[u8]) -> usize {
        let start = self.data.len();
        self.data.extend(bytes);
        self.data.resize((self.data.len() + 1).next_multiple_of(8), 0);
        start
    }

    fn words(&mut self, words: &[u64]) -> usize {
        self.bytes(&Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes())))
    }

    fn call(&mut self, stage: Stage, number: c_long, args: &[Arg]) -> Arg {
        let key = if number == SYS_prctl { [0; 2] } else { self.key };
        let mut call = [stage as i64, number, 0, 0, 0, 0, 0, key[0] as i64, key[1] as i64];
        for (index, arg) in args.iter().enumerate() {
            let (kind, value) = match *arg {
                Number(number) => (0, number),
                Data(offset) => (1, offset as i64),
                Slot(slot) => (2, slot as i64),
            };
            call[2] |= kind << (2 * index);
            call[3 + index] = value;
        }
        self.calls.push(call);
        self.slot()
    }

    fn write(&mut self, stage: Stage, file: Arg, bytes: &[u8]) {
        let text = Data(self.bytes(bytes));
        self.call(stage, SYS_write, &[file, text, Number(bytes.len() as i64)]);
    }

    fn limit(&mut self, resource: i64, soft: u64, hard: u64) {
        let both = Data(self.words(&[soft, hard]));
        self.call(Stage::Limits, SYS_prlimit64, &[int(0), Number(resource), both]);
    }

    fn filter(&mut self, filter: &[seccompiler::sock_filter], flags: c_ulong) {
        let packed = filter.iter().flat_map(|step| {
            [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat()
        });
        let steps = self.bytes(&Vec::from_iter(packed));
        let program = self.words(&[filter.len() as u64, steps as u64]);
        self.pointers.push(program as i64 + 8);
        self.call(
            Stage::Seccomp,
            SYS_seccomp,
            &[int(SECCOMP_SET_MODE_FILTER as i32), Number(flags as i64), Data(program)],
        );
    }
}

fn int(number: i32) -> Arg {
    Number(number.into())
}

pub(super) fn write(plan: &Plan, command: &Command, job: &Job) -> Result<Vec<u8>> {
    let step = command.step;
    let mut recipe = Recipe { key: command.probe.map_or([0; 2], |_| plan.key.0), ..Recipe::default() };
    let (templates_proc, socket) = (recipe.slot(), recipe.slot());
    let (namespaces, stdio) =
        (JOINED.map(|_| recipe.slot()), [0, 1, 2].map(|number| (recipe.slot(), int(number))));
    let [ruleset, cgroup, _record] =
        [plan.landlock_abi.is_some(), plan.cgroup.is_some(), command.probe.is_some()]
            .map(|is_sent| is_sent.then(|| recipe.slot()));

    namespaces.into_iter().for_each(|namespace| _ = recipe.call(Stage::Join, SYS_setns, &[namespace]));
    let scratch = Data(recipe.bytes(SCRATCH.as_bytes()));
    recipe.call(Stage::Join, SYS_chdir, &[scratch]);
    recipe.call(Stage::Session, SYS_setpgid, &[]);
    cgroup.into_iter().for_each(|members| recipe.write(Stage::Cgroup, members, b"0"));
    stdio.into_iter().for_each(|(from, to)| _ = recipe.call(Stage::Descriptors, SYS_dup3, &[from, to]));

    // In a user namespace of its own, its processes are counted apart, and it has no say over the template's.
    recipe.call(Stage::Join, SYS_unshare, &[int(CLONE_NEWUSER)]);
    let same = |id: u32| format!("{id} {id} 1");
    for (name, text) in [
        ("setgroups", "deny".to_owned()),
        ("uid_map", same(INNER_USER.user)),
        ("gid_map", same(INNER_USER.group)),
    ] {
        let path = Data(recipe.bytes(format!("self/{name}").as_bytes()));
        let file = recipe.call(Stage::Join, SYS_openat, &[templates_proc, path, int(O_WRONLY)]);
        recipe.write(Stage::Join, file, text.as_bytes());
    }
    step.backstops
        .rlimits
        .iter()
        .for_each(|limit| recipe.limit(limit.resource as i64, limit.soft, limit.hard));
    if plan.needs_own_keyring(step) {
        recipe.call(Stage::Privileges, SYS_keyctl, &[int(KEYCTL_JOIN_SESSION_KEYRING as i32)]);
    }
    for capability in 0..crate::sys::identity::capability_count() {
        recipe.call(Stage::Privileges, SYS_prctl, &[int(PR_CAPBSET_DROP), int(capability)]);
    }
    let (header, nothing) = (Data(recipe.words(&[VERSION_3.into()])), Data(recipe.words(&[0; 3])));
    recipe.call(Stage::Privileges, SYS_capset, &[header, nothing]);
    recipe.call(Stage::Privileges, SYS_prctl, &[int(PR_SET_NO_NEW_PRIVS), int(1)]);
    ruleset
        .into_iter()
        .for_each(|ruleset| _ = recipe.call(Stage::Landlock, SYS_landlock_restrict_self, &[ruleset]));
    recipe.call(Stage::Descriptors, SYS_dup3, &[socket, int(SOCKET)]);
    recipe.call(Stage::Descriptors, SYS_close_range, &[int(LISTENER), int(i32::MAX)]);

    // The interpreter is made ready here, since from the filter on, only what the policy allows can be called.
    let unfiltered = recipe.calls.len();
    recipe.limit(RLIMIT_NOFILE as i64, step.backstops.open_files, step.backstops.open_files);
    command.dry_filter.iter().for_each(|filter| recipe.filter(filter, 0));
    if let Some(keyed) = &step.filter {
        let filter = if command.probe.is_some() { keyed } else { plan.keyless_filter()? };
        recipe.filter(filter, crate::sys::seccomp::listener_flags([0; 2]));
    }
    recipe.write(Stage::Supervise, int(SOCKET), &[0; 16]);
    let order_at = recipe.words(&[0]);
    recipe.call(Stage::Supervise, SYS_read, &[int(SOCKET), Data(order_at), int(1)]);
    for descriptor in [SOCKET].into_iter().chain(step.filter.as_ref().map(|_| LISTENER)) {
        recipe.call(Stage::Descriptors, SYS_close, &[int(descriptor)]);
    }

    let args = Vec::from_iter(job.args.iter().flat_map(|arg| arg.as_bytes().iter().copied().chain([0])));
    let args_at = recipe.bytes(&args);
    let header = [
        recipe.calls.len(),
        unfiltered,
        recipe.pointers.len(),
        args_at,
        args.len(),
        order_at,
        command.probe.is_some().into(),
    ];
    let words =
        header.map(|word| word as i64).into_iter().chain(recipe.calls.concat()).chain(recipe.pointers);
    Ok(words.flat_map(i64::to_ne_bytes).chain(recipe.data).collect())
}
