//! Lets controllers take turns at giving a disk to a server. Hetzner's labels have no conditional write, so two at once
//! would undo each other's record. The disk has one writer with or without this.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::volume::{Mutex, VolumeId};

/// How long a controller that dies holds up the others.
pub const TURN_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Turns(Mutex<BTreeMap<VolumeId, (String, Instant)>>);

impl Turns {
    /// Says whether it was free, or the taker's already. It lasts from now.
    pub fn take(&self, id: VolumeId, taker: String) -> bool {
        let (mut turns, now) = (self.0.lock(), Instant::now());
        turns.retain(|held, (holder, until)| *until > now && (held, &*holder) != (&id, &taker));
        turns.entry(id).or_insert_with(|| (taker.clone(), now + TURN_TIME)).0 == taker
    }

    pub fn end(&self, taker: &str) {
        self.0.lock().retain(|_, (holder, _)| holder != taker);
    }
}
