//! Which controller drives the moves that leave this node. Each step is safe with two, so this only saves work.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::volume::{MoveId, MoveStatus, Mutex, Phase};

/// A controller that has not renewed its lead for this long has lost it.
const TERM: Duration = Duration::from_secs(5);

/// What each move waits for, as its controller last said, and in which phase.
pub type Remarks = BTreeMap<MoveId, (Phase, String)>;

#[derive(Default)]
pub struct Lead(Mutex<Option<(String, Instant, Remarks)>>);

impl Lead {
    /// Whether `controller` has the lead now.
    pub fn take(&self, controller: String, remarks: Remarks) -> bool {
        let mut lead = self.0.lock();
        let is_free = lead.as_ref().is_none_or(|(holder, since, _)| *holder == controller || since.elapsed() > TERM);
        if is_free {
            *lead = Some((controller, Instant::now(), remarks));
        }
        is_free
    }

    pub fn give_up(&self, controller: &str) {
        self.0.lock().take_if(|(holder, ..)| holder == controller);
    }

    pub fn annotate(&self, mut moves: Vec<MoveStatus>) -> Vec<MoveStatus> {
        if let Some((_, _, remarks)) = &*self.0.lock() {
            for MoveStatus { it, waiting, .. } in &mut moves {
                *waiting =
                    remarks.get(&it.id).filter(|(phase, _)| *phase == it.phase).map(|(_, remark)| remark.clone());
            }
        }
        moves
    }
}
