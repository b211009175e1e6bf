//! The use of volumes that have no filesystem of their own to report it, measured in the background.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::MountPoint;
use crate::host::Context;
use crate::host::mount::Detached;
use crate::host::space::{Space, Usage};
use crate::host::tree::{self, Used};
use crate::volume::{Condition, Result, Size, VolumeId};

/// A folder that is walked within this time is walked for every call. No call waits for longer.
const BRIEF: Duration = Duration::from_secs(1);

/// After a longer walk, none starts for this many times as long.
const REST: u32 = 19;

/// A meter for each volume whose stats have been asked for, until it has left every path that they were asked at.
#[derive(Default)]
pub struct Meters(Mutex<BTreeMap<VolumeId, Watched>>);

#[derive(Default)]
struct Watched {
    paths: BTreeSet<PathBuf>,
    meter: Arc<Meter>,
}

impl Meters {
    /// `None` until a first walk has ended, and after one that failed.
    pub fn read(
        &self,
        id: &VolumeId,
        point: &MountPoint,
        check_mounted: impl Fn() -> Result<()>,
    ) -> Result<Option<Used>> {
        let meter = {
            let mut all = locked(&self.0);
            let watched = all.entry(id.clone()).or_default();
            watched.paths.insert(point.path().to_owned());
            watched.meter.clone()
        };
        // The walk gets a mount of its own, so that it never keeps the workload's busy. The check comes after it,
        // because an unmount may have come in between.
        let copy = point.enter(Detached::copy_of);
        check_mounted().inspect_err(|_| self.forget(id, point))?;
        let (copy, id) = (copy?, id.clone());
        meter.read(move || {
            let used = copy.open_root().and_then(|root| tree::usage(root.as_fd()));
            used.inspect_err(|error| tracing::warn!(volume = %id, %error, "cannot measure a volume")).ok()
        })
    }

    pub fn forget(&self, id: &VolumeId, point: &MountPoint) {
        let mut all = locked(&self.0);
        let Some(watched) = all.get_mut(id) else { return };
        watched.paths.remove(point.path());
        if watched.paths.is_empty() {
            all.remove(id);
        }
    }
}

#[derive(Default)]
struct Meter {
    state: Mutex<State>,
    walk_ended: Condvar,
}

#[derive(Default)]
struct State {
    last: Option<Used>,
    walking_since: Option<Instant>,
    /// Set if the last walk was a long one.
    rests_until: Option<Instant>,
}

impl Meter {
    fn read(self: Arc<Self>, walk: impl FnOnce() -> Option<Used> + Send + 'static) -> Result<Option<Used>> {
        let mut state = locked(&self.state);
        if state.walking_since.is_none() && state.rests_until.is_none_or(|end| end <= Instant::now()) {
            let (meter, started) = (self.clone(), Instant::now());
            let measure = move || {
                let (last, took) = (walk(), started.elapsed());
                let rests_until = (took > BRIEF).then(|| Instant::now() + took * REST);
                *locked(&meter.state) = State { last, walking_since: None, rests_until };
                meter.walk_ended.notify_all();
            };
            // The runtime's threads would not do, because a shutdown waits for those.
            std::thread::Builder::new().spawn(measure).doing(|| "start to measure a volume".into())?;
            state.walking_since = Some(started);
        }
        let may_end_soon = state.walking_since.filter(|_| state.rests_until.is_none());
        let timeout = may_end_soon.map_or(Duration::ZERO, |started| BRIEF.saturating_sub(started.elapsed()));
        let waited = self.walk_ended.wait_timeout_while(state, timeout, |state| state.walking_since.is_some());
        Ok(waited.unwrap_or_else(PoisonError::into_inner).0.last)
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The figures of a volume of this size, in a pool that has this space.
pub fn space_of(used: Used, size: Size, pool: &Space) -> Space {
    let available = size.0.saturating_sub(used.bytes).min(pool.bytes.available);
    let inodes = match pool.inodes {
        // Btrfs has no limit, and reports zeros. Any inode in use would then look like the last.
        unlimited @ Usage { total: 0, .. } => unlimited,
        Usage { available, .. } => Usage { total: used.inodes.saturating_add(available), used: used.inodes, available },
    };
    Space { bytes: Usage { total: size.0, used: used.bytes, available }, inodes }
}

pub fn condition_of(used: Used, size: Size) -> Condition {
    if used.bytes <= size.0 {
        return Condition::Healthy;
    }
    Condition::Abnormal(format!(
        "the volume holds {}, which is more than its size of {size}, and nothing stops a directory from filling its \
         pool; delete files, expand the volume, or clone it with type=image",
        Size(used.bytes)
    ))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_long_walk_is_not_waited_for_nor_started_twice_and_is_followed_by_a_rest() {
        let (meter, (finish, finished)) = (Arc::new(Meter::default()), mpsc::channel());
        let used = |bytes| Some(Used { bytes, inodes: 1 });

        assert_eq!(meter.clone().read(move || finished.recv().unwrap()).unwrap(), None);
        assert_eq!(meter.clone().read(move || used(1)).unwrap(), None);
        finish.send(used(2)).unwrap();
        drop(meter.walk_ended.wait_while(locked(&meter.state), |state| state.walking_since.is_some()));

        assert_eq!(meter.clone().read(move || used(3)).unwrap(), used(2));
        let state = locked(&meter.state);
        assert!(state.walking_since.is_none() && state.last == used(2));
    }
}
