//! From the peak that was seen to a ceiling.

use qharden_policy::limits::Limit;

/// What the peak is multiplied by, and the least that is written.
pub(super) fn headroom(limit: Limit, is_compile: bool) -> (u64, u64) {
    match limit {
        // One more header can cost a compiler more than the whole of a small program.
        Limit::WallTime if is_compile => (5, 50_000),
        Limit::CpuTime if is_compile => (4, 20_000),
        Limit::Memory if is_compile => (2, 1 << 30),
        Limit::WallTime => (5, 10_000),
        Limit::CpuTime => (4, 5000),
        Limit::Memory => (2, 256 << 20),
        Limit::Processes => (2, 16),
        Limit::OpenFiles => (2, 64),
        Limit::FileSize => (4, 16 << 20),
        Limit::Disk => (4, 32 << 20),
        Limit::Output => (4, 1 << 20),
        Limit::Connections => (2, 256),
        Limit::Traffic => (4, 256 << 20),
        _ => unreachable!("{limit:?} is not learned"),
    }
}

/// Rounded up to a coarse step, so that the noise between two runs seldom changes the file.
pub(super) fn for_peak(limit: Limit, is_compile: bool, peak: u64) -> u64 {
    let (factor, least) = headroom(limit, is_compile);
    let wanted = peak.saturating_mul(factor).clamp(least, 1 << 50);
    match limit {
        Limit::WallTime | Limit::CpuTime => {
            let mut steps = (3..).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
            steps.find(|step| *step >= wanted).unwrap_or(wanted)
        }
        _ => wanted.next_power_of_two(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(qharden_policy::testing::seeded(256))]
        #[test]
        fn a_ceiling_has_its_headroom_and_not_much_more(peak in 0u64..1 << 32, shift in 0u32..32, is_compile: bool) {
            for limit in Limit::ALL {
                let (factor, least) = headroom(limit, is_compile);
                let wanted = ((peak >> shift) * factor).max(least);
                prop_assert!((wanted..=wanted * 5 / 2).contains(&for_peak(limit, is_compile, peak >> shift)));
            }
        }
    }
}
