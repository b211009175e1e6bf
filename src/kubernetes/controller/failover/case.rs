//! When to look at a node again. A node may stay down for weeks, and a look may spend a cloud's requests.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::journal::Journal;
use super::survey::Finding;

/// The pause between looks is this share of the time since anything changed. It is thus no longer than a survey's own
/// for half a minute, in which the storage's timeouts run out.
const PAUSE_DIVISOR: u32 = 60;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Case {
    finding: Finding,
    changed: Instant,
    /// `None` while a look is under way.
    due: Option<Instant>,
    journal: Arc<Journal>,
}

impl Case {
    pub fn open(finding: Finding, now: Instant) -> Self {
        Self { finding, changed: now, due: Some(now), journal: Arc::default() }
    }

    pub fn update(&mut self, finding: Finding, now: Instant) {
        if finding != self.finding {
            (self.finding, self.changed, self.due) = (finding, now, Some(now));
        }
    }

    pub fn take_turn(&mut self, now: Instant) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }

    pub fn end_turn(&mut self, now: Instant) {
        self.due = Some(now + LONGEST_PAUSE.min((now - self.changed) / PAUSE_DIVISOR));
    }

    pub fn papers(&self) -> (Finding, Arc<Journal>) {
        (self.finding.clone(), self.journal.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn looks(case: &mut Case, start: Instant, seconds: std::ops::Range<u64>) -> usize {
        let rounds = seconds.map(|second| start + Duration::from_secs(second));
        rounds.filter(|now| case.take_turn(*now).then(|| case.end_turn(*now)).is_some()).count()
    }

    #[test]
    fn looks_grow_rare_until_something_changes() {
        let start = Instant::now();
        let mut case = Case::open(Finding::default(), start);
        assert_eq!(looks(&mut case, start, 0..30), 30);
        looks(&mut case, start, 30..3600);
        assert_eq!(looks(&mut case, start, 3600..7200), 120);

        case.update(Finding { is_back: true, ..Finding::default() }, start + Duration::from_secs(7200));
        assert_eq!(looks(&mut case, start, 7200..7230), 30);
    }
}
