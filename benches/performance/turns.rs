//! Runs contenders in turns, so that a noisy machine slows them all alike.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use crate::harness::Result;

/// Does its work once, and returns a measurement of it, such as the seconds from [`timed`].
pub type Contender<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// One contender's measurements, one for each round. It prints as a median time.
#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<f64>);

/// The seconds that `work` takes.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn in_turns<const N: usize>(rounds: usize, contenders: [Contender; N]) -> Result<[Samples; N]> {
    let mut samples = each_in_turns(rounds, 0..N, |index| contenders[index]())?;
    Ok(std::array::from_fn(|index| samples.remove(&index).unwrap_or_default()))
}

/// Each round has a new order, so that no case always pays for what one other leaves behind.
pub fn each_in_turns<Case: Copy + Ord>(
    rounds: usize,
    cases: impl IntoIterator<Item = Case>,
    mut measure: impl FnMut(Case) -> Result<f64>,
) -> Result<BTreeMap<Case, Samples>> {
    let mut samples = BTreeMap::<Case, Samples>::new();
    let mut order = Vec::from_iter(cases);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..rounds {
        random.shuffle(&mut order);
        for &case in &order {
            samples.entry(case).or_default().0.push(measure(case)?);
        }
    }
    Ok(samples)
}

impl Samples {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// The median, over the rounds, of this measurement divided by the baseline's in the same round.
    pub fn ratio_to(&self, baseline: &Self) -> f64 {
        Self(self.0.iter().zip(&baseline.0).map(|(ours, theirs)| ours / theirs).collect()).median()
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.1?}", Duration::from_secs_f64(self.median()))
    }
}
