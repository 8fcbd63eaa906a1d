//! Argument conditions as BPF.
//!
//! A list of values of up to 32 bits is one load and a few jumps. seccompiler compiles every other comparison. It builds
//! only whole filters with one action, so each is compiled between two sentinel actions, which are then rewired as jumps.

use super::assemble::{Assembler, Label};
use crate::signatures::Width;
use crate::syscalls::{Condition, Test};
use libc::{BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_K, BPF_RET};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

const MATCHED: SeccompAction = SeccompAction::Trace(1);
const MISSED: SeccompAction = SeccompAction::Trace(2);
/// seccompiler's checks of the architecture and the number, and the jumps that chain its rules.
const PREAMBLE: usize = 7;
const CLASS_MASK: u32 = 0x07;

pub(super) type Emitted = Result<Label, BackendError>;

/// Goes to `yes` if every condition holds, and to `no` otherwise.
pub(super) fn all_of(asm: &mut Assembler, conditions: &[Condition], yes: Label, no: Label) -> Emitted {
    if yes == no {
        return Ok(yes);
    }
    conditions.iter().rev().try_fold(yes, |next, condition| test(asm, condition, next, no))
}

fn test(asm: &mut Assembler, condition: &Condition, yes: Label, no: Label) -> Emitted {
    let mut any_of = |mask: u64, values: &[u64], found: Label, missing: Label| {
        if condition.width != Width::Bits64 {
            return Ok(in_low_word(
                asm,
                condition.index,
                mask & condition.width.mask(),
                values,
                [found, missing],
            ));
        }
        let operator = if mask == u64::MAX { SeccompCmpOp::Eq } else { SeccompCmpOp::MaskedEq(mask) };
        values.iter().rev().try_fold(missing, |next, value| {
            comparison(asm, condition, (operator.clone(), *value), found, next)
        })
    };
    match &condition.test {
        Test::OneOf { mask, values } => any_of(*mask, values, yes, no),
        Test::NoneOf { mask, values } => any_of(*mask, values, no, yes),
        Test::Range { min, max } => {
            let at_most = comparison(asm, condition, (SeccompCmpOp::Le, *max), yes, no)?;
            comparison(asm, condition, (SeccompCmpOp::Ge, *min), at_most, no)
        }
    }
}

/// Both architectures are little-endian, so an argument's low word comes first.
fn in_low_word(
    asm: &mut Assembler,
    index: u8,
    mask: u64,
    values: &[u64],
    [found, missing]: [Label; 2],
) -> Label {
    const ARGUMENTS_OFFSET: u32 = 16;
    let mut values =
        Vec::from_iter(values.iter().filter(|value| *value & !mask == 0).map(|value| *value as u32));
    values.sort_unstable();
    let mut next = missing;
    for run in values.chunk_by(|a, b| b - a <= 1).rev() {
        next = match *run {
            [only] => asm.branch(BPF_JMP | BPF_JEQ | BPF_K, only, found, next),
            [0, .., last] => asm.branch(BPF_JMP | BPF_JGT | BPF_K, last, next, found),
            _ => {
                let at_least = asm.branch(BPF_JMP | BPF_JGE | BPF_K, run[0], found, missing);
                asm.branch(BPF_JMP | BPF_JGT | BPF_K, run[run.len() - 1], next, at_least)
            }
        };
    }
    if mask != Width::Bits32.mask() {
        next = asm.statement(BPF_ALU | BPF_AND | BPF_K, mask as u32, next);
    }
    asm.load(ARGUMENTS_OFFSET + 8 * u32::from(index), next)
}

fn comparison(
    asm: &mut Assembler,
    Condition { index, width, .. }: &Condition,
    (operator, value): (SeccompCmpOp, u64),
    yes: Label,
    no: Label,
) -> Emitted {
    let length = if *width == Width::Bits64 { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
    let rule = SeccompRule::new(vec![SeccompCondition::new(*index, length, operator, value)?])?;
    // The architecture affects only the preamble.
    let filter = SeccompFilter::new([(0, vec![rule])].into(), MISSED, MATCHED, TargetArch::x86_64)?;
    let program = BpfProgram::try_from(filter)?;

    // Built backwards: `following[0]` is where the next instruction of the fragment ended up.
    let mut following: Vec<Label> = Vec::new();
    for instruction in program[PREAMBLE..].iter().rev() {
        let (code, k) = (u32::from(instruction.code), instruction.k);
        let label = match code & CLASS_MASK {
            BPF_RET if k == u32::from(MATCHED) => yes,
            BPF_RET => no,
            BPF_JMP if code == BPF_JMP | BPF_JA => following[k as usize],
            BPF_JMP => {
                let [taken, skipped] = [instruction.jt, instruction.jf].map(usize::from);
                asm.branch(code, k, following[taken], following[skipped])
            }
            _ => asm.statement(code, k, following[0]),
        };
        following.insert(0, label);
    }
    Ok(following[0])
}
