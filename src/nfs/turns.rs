//! Lets controllers take turns at giving a disk to a server. Hetzner's labels have no conditional write, so two at once
//! would undo each other's record. Safety does not rest on it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::volume::{Mutex, VolumeId};

/// How long a controller that dies holds up the others.
const TURN_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Turns(Mutex<BTreeMap<VolumeId, (String, Instant)>>);

impl Turns {
    /// Says whether it was free.
    pub fn take(&self, id: VolumeId, taker: String) -> bool {
        let (mut turns, now) = (self.0.lock(), Instant::now());
        turns.retain(|_, (_, until)| *until > now);
        turns.entry(id).or_insert_with(|| (taker.clone(), now + TURN_TIME)).0 == taker
    }

    pub fn end(&self, taker: &str) {
        self.0.lock().retain(|_, (holder, _)| holder != taker);
    }
}
