//! How far to trust a learned profile with tasks that it has not seen.
//!
//! A run that alone needed something would have been refused it by a profile learned from the others. The
//! share of such runs estimates the share of unseen ones that will be refused something (Good-Turing).

use serde::Serialize;

const Z_95: f64 = 1.96;
/// Between the estimate and a new sample, a need that k tasks share adds k + 1 times the variance of a plain
/// proportion. Needs that more than four share are seldom unseen.
const VARIANCE_FACTOR: f64 = 5.0;
const FEWEST_RUNS: usize = 10;

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Coverage {
    pub(crate) runs: usize,
    pub(crate) miss_rate: f64,
    /// A 95% interval for the share among as many new tasks.
    pub(crate) low: f64,
    pub(crate) high: f64,
    /// Which run, counted from 1, was the last to add something.
    pub(crate) last_growth: usize,
    pub(crate) is_growing: bool,
}

impl Coverage {
    /// `last_growth` is out of `attempted`, which includes the runs that were not learned from.
    pub(super) fn new(runs: usize, alone: usize, last_growth: usize, attempted: usize) -> Option<Self> {
        let miss_rate = (runs >= FEWEST_RUNS).then(|| alone as f64 / runs as f64)?;
        // Each share that a two-sample score test would not tell from the estimate.
        let spread = Z_95 * Z_95 * VARIANCE_FACTOR / runs as f64;
        let (centre, reach) =
            (miss_rate + spread / 4.0, (spread * miss_rate + spread * spread / 16.0).sqrt());
        let low = (centre - reach).clamp(0.0, miss_rate);
        let is_growing = last_growth * 4 > attempted * 3;
        Some(Self { runs, miss_rate, low, high: (centre + reach).min(1.0), last_growth, is_growing })
    }
}

pub(crate) fn describe(runs: usize, coverage: Option<&Coverage>) -> String {
    let Some(Coverage { miss_rate, low, high, last_growth, is_growing, .. }) = coverage else {
        let few = if runs == 1 { "one run".to_owned() } else { format!("{runs} runs") };
        return format!("This is {few}: too few to say how other inputs or programs will fare");
    };
    let [rate, low, high] = [miss_rate, low, high].map(|share| format!("{:.1}%", share * 100.0));
    let growth = if *is_growing { "is still growing" } else { "has stopped growing" };
    format!(
        "About {rate} of unseen tasks would be refused something (95% confidence: {low} to {high}). \
         The set {growth}: run {last_growth} was the last to add to it"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(qharden_policy::testing::seeded(256))]
        #[test]
        fn the_interval_holds_the_estimate_and_narrows_with_more_runs(runs in 10usize..5000, share in 0.0..=1.0) {
            let alone = (runs as f64 * share) as usize;
            let [few, many] = [1, 10].map(|times| Coverage::new(runs * times, alone * times, 1, runs).unwrap());
            prop_assert!(0.0 <= few.low && few.low <= few.miss_rate && few.miss_rate <= few.high + 1e-9);
            prop_assert!(many.high - many.low <= few.high - few.low);
        }
    }
}
