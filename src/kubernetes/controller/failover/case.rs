//! What is remembered of a suspect node between checks, and when its next check is due.
//!
//! A node may stay down for weeks, and each check may count against a cloud's rate limit.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::journal::Journal;
use super::survey::Suspicion;
use crate::volume::{FenceStatus, Mutex, VolumeId};

/// The pause between checks is the time since the last change, divided by this. So every survey checks the node for
/// the first half minute, while the storage's timeouts run out.
const PAUSE_DIVISOR: u32 = 60;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Case {
    suspicion: Suspicion,
    changed: Instant,
    /// `None` while a check is under way.
    due: Option<Instant>,
    notes: Arc<Notes>,
}

#[derive(Default)]
pub struct Notes {
    pub journal: Journal,
    statuses: Mutex<BTreeMap<VolumeId, StatusSince>>,
}

impl Notes {
    /// Records a check, and returns how long the volume has had this kind of status without a break.
    pub fn time_in(&self, volume: &VolumeId, status: Option<&FenceStatus>) -> Duration {
        let mut statuses = self.statuses.lock();
        let seen = (status.map(discriminant), Instant::now());
        let first = statuses.entry(volume.clone()).or_insert(seen);
        if first.0 != seen.0 {
            *first = seen;
        }
        first.1.elapsed()
    }
}

impl Case {
    pub fn open(suspicion: Suspicion, now: Instant) -> Self {
        Self { suspicion, changed: now, due: Some(now), notes: Arc::default() }
    }

    pub fn update(&mut self, suspicion: Suspicion, now: Instant) {
        if suspicion != self.suspicion {
            (self.suspicion, self.changed, self.due) = (suspicion, now, Some(now));
        }
    }

    pub fn begin_check(&mut self, now: Instant) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }

    pub fn end_check(&mut self, now: Instant) {
        self.due = Some(now + LONGEST_PAUSE.min((now - self.changed) / PAUSE_DIVISOR));
    }

    pub fn state(&self) -> (Suspicion, Arc<Notes>) {
        (self.suspicion.clone(), self.notes.clone())
    }
}

/// The kind of a volume's status, and when it was first seen.
type StatusSince = (Option<Discriminant<FenceStatus>>, Instant);

#[cfg(test)]
mod tests {
    use super::*;

    fn looks(case: &mut Case, start: Instant, seconds: std::ops::Range<u64>) -> usize {
        let rounds = seconds.map(|second| start + Duration::from_secs(second));
        rounds.filter(|now| case.begin_check(*now).then(|| case.end_check(*now)).is_some()).count()
    }

    #[test]
    fn looks_grow_rare_until_something_changes() {
        let start = Instant::now();
        let mut case = Case::open(Suspicion::default(), start);
        assert_eq!(looks(&mut case, start, 0..30), 30);
        looks(&mut case, start, 30..3600);
        assert_eq!(looks(&mut case, start, 3600..7200), 120);

        case.update(Suspicion { is_back: true, ..Suspicion::default() }, start + Duration::from_secs(7200));
        assert_eq!(looks(&mut case, start, 7200..7230), 30);
    }
}
