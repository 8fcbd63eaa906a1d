//! A compiled filter as text.

use crate::tables::{Arch, errno_name};
use crate::{constants, signatures};
use libc::{BPF_ALU, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET};
use seccompiler::sock_filter;
use std::fmt::Write;

/// What is known on every way to an instruction.
#[derive(Clone, Copy, PartialEq)]
struct Known {
    /// The offset of the word that the accumulator holds.
    loaded: Option<u32>,
    /// The least and the greatest syscall number.
    numbers: (u32, u32),
}

fn word(offset: u32, syscall: Option<&str>) -> (String, Option<&'static str>) {
    let index = offset.saturating_sub(16) as usize / 8;
    let argument = signatures::arguments(syscall.unwrap_or_default()).get(index).copied();
    let name = argument.map_or_else(|| format!("arg{index}"), |argument| argument.name.to_owned());
    match offset {
        0 => ("number".to_owned(), None),
        4 => ("architecture".to_owned(), None),
        _ if offset % 8 == 4 => (format!("{name} >> 32"), None),
        _ => (name, argument.and_then(|argument| argument.family)),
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
    let start = Known { loaded: None, numbers: (0, u32::MAX) };
    let (mut text, mut states) = (String::new(), vec![None; program.len()]);
    for (at, sock_filter { code, jt, jf, k }) in program.iter().enumerate() {
        let (code, k, known) = (u32::from(*code), *k, states[at].unwrap_or(start));
        let mut go = |skipped: usize, new: Known| {
            let joined = |old: Known| Known {
                loaded: old.loaded.filter(|_| old.loaded == new.loaded),
                numbers: (old.numbers.0.min(new.numbers.0), old.numbers.1.max(new.numbers.1)),
            };
            let target = at + 1 + skipped;
            states[target] = Some(states[target].map_or(new, joined));
            match u32::from(program[target].code) {
                BPF_RET => action(program[target].k),
                _ => format!("go to {target}"),
            }
        };
        let (least, most) = known.numbers;
        let syscall = arch.name(least).filter(|_| least == most);
        let spelled = || match known.loaded {
            Some(0) => arch.name(k).map_or(format!("{k:#x}"), |name| format!("{k} ({name})")),
            loaded => constants::spell(k.into(), loaded.and_then(|offset| word(offset, syscall).1)),
        };
        let line = match code & 0x07 {
            BPF_LD => {
                go(0, Known { loaded: Some(k), ..known });
                format!(
                    "A = {}{}",
                    word(k, syscall).0,
                    syscall.map(|name| format!(" of {name}")).unwrap_or_default()
                )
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
                let [yes, no] = match (known.loaded, operator) {
                    (Some(0), ">=") => {
                        [(k, most), (least, k.saturating_sub(1))].map(|numbers| Known { numbers, ..known })
                    }
                    _ => [known; 2],
                };
                format!(
                    "if A {operator} {}: {}, else {}",
                    spelled(),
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
