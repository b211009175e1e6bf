//! Restic's locks, which keep a prune from deleting what a running backup counts on.
//!
//! Whoever takes a lock for stale removes it before going on. So a holder that still finds its file has held the lock
//! throughout, whatever the clocks say. See <https://restic.readthedocs.io/en/stable/100_references.html#locks>.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use rustic_core::Id;
use serde::{Deserialize, Serialize};

use super::cipher::Cipher;
use super::storage::{Kind, Storage, id_of};
use crate::host::machine;
use crate::volume::{BackupError, Mutex, Result};

const USER: &str = "stowage";
const RENEW_EVERY: Duration = Duration::from_secs(60);
/// A holder that has not renewed its lock for this long changes nothing more.
const GOOD_FOR: Duration = Duration::from_secs(5 * 60);
const OWN_STALE_AFTER: Duration = Duration::from_secs(10 * 60);
const STALE_AFTER: Duration = Duration::from_secs(30 * 60);
/// As restic waits, for a store whose lists lag.
const SETTLING_TIME: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
struct Note {
    time: Timestamp,
    exclusive: bool,
    hostname: String,
    username: String,
    pid: u32,
}

pub struct Lock {
    storage: Arc<dyn Storage>,
    cipher: Arc<Cipher>,
    is_exclusive: bool,
    /// Its file, and when that was written. `None` before it is taken, and once it is lost or released.
    held: Mutex<Option<(Id, SystemTime)>>,
    /// Keeps a renewal from overlapping another, or the release.
    changing: Mutex<()>,
}

impl Lock {
    pub fn new(storage: Arc<dyn Storage>, cipher: Arc<Cipher>, is_exclusive: bool) -> Arc<Self> {
        Self { storage, cipher, is_exclusive, held: Mutex::default(), changing: Mutex::default() }.into()
    }

    /// It is renewed from then on, until it is released.
    pub fn take(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        let began = Instant::now();
        while let Some(holder) = self.try_to_take()? {
            if began.elapsed() >= timeout {
                return Err(BackupError::Locked(holder).into());
            }
            thread::sleep(Duration::from_millis(fastrand::u64(500..1500)).max(began.elapsed() / 20));
        }
        let lock = self.clone();
        thread::spawn(move || {
            while lock.held.lock().is_some() {
                thread::sleep(RENEW_EVERY);
                let _ = lock.renew();
            }
        });
        Ok(())
    }

    /// Returns whoever is in the way.
    fn try_to_take(&self) -> Result<Option<String>> {
        if let Some(holder) = self.rival(None)? {
            return Ok(Some(holder));
        }
        let own = {
            let _changing = self.changing.lock();
            self.write()?
        };
        thread::sleep(SETTLING_TIME);
        let rival = self.rival(Some(own))?;
        rival.inspect(|_| self.release()).map_or(Ok(None), |holder| Ok(Some(holder)))
    }

    fn rival(&self, own: Option<Id>) -> Result<Option<String>> {
        let others = self.storage.list(Kind::Lock)?.into_iter().filter(|(id, size)| Some(*id) != own && *size > 0);
        for (id, _) in others {
            // A lock that has gone since the list may have been renewed under another name.
            let Some(sealed) = self.storage.read(Kind::Lock, &id, None)? else { return self.rival(own) };
            let Some(Note { time, exclusive, hostname, username, .. }) = self.cipher.open_json(&sealed) else {
                return Ok(Some(format!("the unreadable file {}", Kind::Lock.path(&id))));
            };
            let stale_after = if username == USER { OWN_STALE_AFTER } else { STALE_AFTER };
            if SystemTime::from(time).elapsed().is_ok_and(|age| age > stale_after) {
                self.storage.remove(Kind::Lock, &id)?;
            } else if exclusive || self.is_exclusive {
                return Ok(Some(format!("{username:.64} on {hostname:.64}, as of {time:.0}")));
            }
        }
        Ok(None)
    }

    fn write(&self) -> Result<Id> {
        let (time, hostname, username) = (Timestamp::now(), machine::host_name(), USER.into());
        let sealed = self.cipher.seal(&Note {
            time,
            exclusive: self.is_exclusive,
            hostname,
            username,
            pid: std::process::id(),
        })?;
        let id = id_of(&sealed);
        self.storage.write(Kind::Lock, &id, sealed)?;
        *self.held.lock() = Some((id, time.into()));
        Ok(id)
    }

    /// Succeeds only if the lock has been held without a gap.
    pub fn renew(&self) -> Result<()> {
        let _changing = self.changing.lock();
        let (old, _) = self.held.lock().ok_or(BackupError::LockLost)?;
        let new = self.write()?;
        match self.storage.read(Kind::Lock, &old, None) {
            Ok(Some(_)) => self.storage.remove(Kind::Lock, &old),
            gap => {
                self.held.lock().take();
                let _ = self.storage.remove(Kind::Lock, &new);
                gap.and(Err(BackupError::LockLost.into()))
            }
        }
    }

    /// Asks the storage nothing.
    pub fn check(&self) -> Result<()> {
        let is_good = self.held.lock().is_some_and(|(_, since)| since.elapsed().unwrap_or_default() < GOOD_FOR);
        if is_good { Ok(()) } else { Err(BackupError::LockLost.into()) }
    }

    /// A file that cannot be removed goes stale.
    pub fn release(&self) {
        let _changing = self.changing.lock();
        let held = self.held.lock().take();
        held.inspect(|(id, _)| drop(self.storage.remove(Kind::Lock, id)));
    }
}
