//! Builds a BPF program from its end to its start, so that every jump's target is already known.

use libc::{BPF_ABS, BPF_JA, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use rustc_hash::FxHashMap;
use seccompiler::sock_filter;
use std::collections::BTreeMap;

/// An emitted instruction, counted from the program's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Label(u32);

#[derive(Default)]
pub(super) struct Assembler {
    reversed: Vec<sock_filter>,
    returns: BTreeMap<u32, Label>,
    /// Each instruction by its code, its constant and where it goes on. Syscalls with like rules share their code.
    known: FxHashMap<(u32, u32, Label, Label), Label>,
    /// For a far target, the latest instruction that does the same.
    relays: BTreeMap<Label, Label>,
}

impl Assembler {
    fn emit(&mut self, code: u32, k: u32, jt: u8, jf: u8) -> Label {
        self.reversed.push(sock_filter { code: code as u16, jt, jf, k });
        Label(self.reversed.len() as u32 - 1)
    }

    /// How far an instruction emitted now must jump to reach `target`.
    fn distance(&self, target: Label) -> usize {
        self.reversed.len() - 1 - target.0 as usize
    }

    fn goto(&mut self, target: Label) -> Label {
        let there = &self.reversed[target.0 as usize];
        if u32::from(there.code) == BPF_RET | BPF_K {
            return self.emit(BPF_RET | BPF_K, there.k, 0, 0);
        }
        self.emit(BPF_JMP | BPF_JA, self.distance(target) as u32, 0, 0)
    }

    /// A conditional jump spans 255 instructions, one of which may be the other branch's relay.
    fn within_reach(&mut self, target: Label) -> Label {
        let nearest = self.relays.get(&target).copied().unwrap_or(target);
        if self.distance(nearest) < usize::from(u8::MAX) {
            return nearest;
        }
        let relay = self.goto(target);
        self.relays.insert(target, relay);
        relay
    }

    pub(super) fn ret(&mut self, action: u32) -> Label {
        if let Some(label) = self.returns.get(&action) {
            return *label;
        }
        let label = self.emit(BPF_RET | BPF_K, action, 0, 0);
        self.returns.insert(action, label);
        label
    }

    /// Compares the accumulator with `k`. `code` is a whole `BPF_JMP` opcode.
    pub(super) fn branch(&mut self, code: u32, k: u32, yes: Label, no: Label) -> Label {
        self.once((code, k, yes, no), |asm| {
            let (yes, no) = (asm.within_reach(yes), asm.within_reach(no));
            asm.emit(code, k, asm.distance(yes) as u8, asm.distance(no) as u8)
        })
    }

    /// An instruction that does not jump, followed by `next`.
    pub(super) fn statement(&mut self, code: u32, k: u32, next: Label) -> Label {
        self.once((code, k, next, next), |asm| {
            if asm.distance(next) != 0 {
                asm.goto(next);
            }
            asm.emit(code, k, 0, 0)
        })
    }

    fn once(&mut self, key: (u32, u32, Label, Label), emit: impl FnOnce(&mut Self) -> Label) -> Label {
        /// Growing step by step would touch twice the pages.
        const USUAL: usize = 600;
        if let Some(label) = self.known.get(&key) {
            return *label;
        }
        let label = emit(self);
        self.known.reserve(USUAL.saturating_sub(self.known.len()));
        self.known.insert(key, label);
        label
    }

    /// Loads the word at `offset` of `seccomp_data`, followed by `next`.
    pub(super) fn load(&mut self, offset: u32, next: Label) -> Label {
        self.statement(BPF_LD | BPF_W | BPF_ABS, offset, next)
    }

    /// The program, which starts at the instruction emitted last.
    pub(super) fn finish(mut self) -> Vec<sock_filter> {
        self.reversed.reverse();
        self.reversed
    }
}
