//! Runs a filter as the kernel would.

use crate::syscalls::Call;
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET};
use seccompiler::sock_filter;

/// The action that `program` returns for `call`, and how many instructions it took.
pub fn run(program: &[sock_filter], call: &Call) -> (u32, usize) {
    let mut words = vec![call.number, call.audit_arch, 0, 0];
    words.extend(call.args.iter().flat_map(|arg| [*arg as u32, (*arg >> 32) as u32]));
    let (mut accumulator, mut next, mut steps) = (0, 0, 0);
    loop {
        let sock_filter { code, jt, jf, k } = program[next];
        let branch = |taken: bool| usize::from(if taken { jt } else { jf });
        next += 1;
        steps += 1;
        match u32::from(code) {
            code if code == BPF_LD | BPF_ABS => accumulator = words[k as usize / 4],
            code if code == BPF_ALU | BPF_AND => accumulator &= k,
            code if code == BPF_JMP | BPF_JA => next += k as usize,
            code if code == BPF_JMP | BPF_JEQ => next += branch(accumulator == k),
            code if code == BPF_JMP | BPF_JGE => next += branch(accumulator >= k),
            code if code == BPF_JMP | BPF_JGT => next += branch(accumulator > k),
            BPF_RET => return (k, steps),
            code => panic!("the compiler emits no opcode {code:#x}"),
        }
    }
}
