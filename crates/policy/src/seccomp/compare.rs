//! Argument conditions as BPF.
//!
//! seccompiler compiles each comparison. It builds only whole filters with one action, so each is
//! compiled between two sentinel actions, and the sentinels are then rewired as jumps.

use super::assemble::{Assembler, Label};
use crate::signatures::Width;
use crate::syscalls::{Condition, Test};
use libc::{BPF_JA, BPF_JEQ, BPF_JMP, BPF_K, BPF_RET};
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
        let is_whole = mask == condition.width.mask() && condition.width != Width::Bits16;
        let operator = if is_whole { SeccompCmpOp::Eq } else { SeccompCmpOp::MaskedEq(mask) };
        // A whole 32-bit argument is still in the accumulator after a miss, so only the first loads it.
        let stays_loaded = is_whole && condition.width == Width::Bits32;
        values.iter().enumerate().rev().try_fold(missing, |next, (position, value)| {
            match stays_loaded && position > 0 {
                true => Ok(asm.branch(BPF_JMP | BPF_JEQ | BPF_K, *value as u32, found, next)),
                false => comparison(asm, condition, (operator.clone(), *value), found, next),
            }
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
