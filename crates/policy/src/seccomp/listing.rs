//! A compiled filter as text.

use crate::tables::{Arch, errno_name};
use crate::{constants, signatures};
use libc::{BPF_ALU, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET};
use seccompiler::sock_filter;
use std::collections::BTreeSet;
use std::fmt::Write;

/// What is known on every way to an instruction. Several syscalls can share one.
#[derive(Clone)]
struct Known {
    holds_the_number: bool,
    /// Of the constants that belong in what is loaded.
    family: Option<&'static str>,
    numbers: BTreeSet<u32>,
}

impl Known {
    fn joined(self, other: &Self) -> Self {
        Self {
            holds_the_number: self.holds_the_number && other.holds_the_number,
            family: self.family.filter(|_| self.family == other.family),
            numbers: &self.numbers | &other.numbers,
        }
    }
}

fn word(offset: u32, syscall: Option<&str>) -> (String, Option<&'static str>) {
    let index = (offset as usize).saturating_sub(16) / 8;
    let argument = signatures::arguments(syscall.unwrap_or_default()).get(index).copied();
    let name = argument.map_or_else(|| format!("arg{index}"), |argument| argument.name.to_owned());
    match offset {
        0 => ("number".to_owned(), None),
        4 => ("architecture".to_owned(), None),
        _ if offset % 8 == 4 => (format!("{name} >> 32"), None),
        // A socket option's number has another name at each level.
        _ => {
            (name, argument.and_then(|argument| argument.family).filter(|family| *family != "socket_option"))
        }
    }
}

fn action(k: u32) -> String {
    match k & libc::SECCOMP_RET_ACTION_FULL {
        libc::SECCOMP_RET_ALLOW => "allow".to_owned(),
        libc::SECCOMP_RET_ERRNO if k & 0xffff == 0 => "succeed without the call".to_owned(),
        libc::SECCOMP_RET_ERRNO => format!("fail with {}", errno_name((k & 0xffff) as i32)),
        libc::SECCOMP_RET_USER_NOTIF => "ask the supervisor".to_owned(),
        _ => "kill".to_owned(),
    }
}

pub fn of(program: &[sock_filter], arch: Arch) -> String {
    const MOST_NAMED: usize = 12;
    let numbers = arch.syscalls().map(|(number, _)| number).collect();
    let start = Known { holds_the_number: false, family: None, numbers };
    let (mut text, mut states) = (String::new(), vec![None::<Known>; program.len()]);
    for (at, sock_filter { code, jt, jf, k }) in program.iter().enumerate() {
        let (code, k, known) = (u32::from(*code), *k, states[at].take().unwrap_or_else(|| start.clone()));
        let mut go = |skipped: usize, new: Known| {
            let target = at + 1 + skipped;
            states[target] = Some(states[target].take().map_or_else(|| new.clone(), |old| old.joined(&new)));
            match u32::from(program[target].code) {
                BPF_RET => action(program[target].k),
                _ => format!("go to {target}"),
            }
        };
        let spelled = match known.holds_the_number {
            true => arch.name(k).map_or(format!("{k:#x}"), |name| format!("{k} ({name})")),
            false => constants::spell(k.into(), known.family),
        };
        let line = match code & 0x07 {
            BPF_LD => {
                let few = known.numbers.iter().filter(|_| known.numbers.len() <= MOST_NAMED);
                let syscalls = Vec::from_iter(few.filter_map(|number| arch.name(*number)));
                let first = word(k, syscalls.first().copied());
                let agree = syscalls.iter().all(|syscall| word(k, Some(syscall)) == first);
                let (name, family) = if agree { first } else { word(k, None) };
                go(0, Known { holds_the_number: k == 0, family, ..known });
                format!("A = {name}{}{}", if syscalls.is_empty() { "" } else { " of " }, syscalls.join(", "))
            }
            BPF_ALU => {
                go(0, known);
                format!("A &= {k:#x}")
            }
            BPF_JMP if code == BPF_JMP | BPF_JA => go(k as usize, known),
            BPF_JMP => {
                let operator = match code & 0xf0 {
                    BPF_JEQ => "==",
                    BPF_JGE => ">=",
                    _ => ">",
                };
                let [yes, no] = [true, false].map(|is_taken| {
                    let mut known = known.clone();
                    known.numbers.retain(|number| {
                        !known.holds_the_number
                            || (*number == k || (*number > k && operator == ">=")) == is_taken
                    });
                    known
                });
                format!(
                    "if A {operator} {}: {}, else {}",
                    spelled,
                    go(usize::from(*jt), yes),
                    go(usize::from(*jf), no)
                )
            }
            _ => action(k),
        };
        let _ = writeln!(text, "{at:4}  {line}");
    }
    text
}
