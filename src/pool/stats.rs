//! What the pool holds, as far as that is cheap to find out: no directory volume is read.

use std::time::SystemTime;

use super::{Entry, EntryKind, OpenPool};
use crate::volume::{Error, PoolUsage, Result, Size, VolumeType};

pub struct PoolStats {
    pub sound: Vec<EntryStats>,
    /// Why each of the others cannot be read.
    pub failures: Vec<Error>,
    pub taken: SystemTime,
}

/// Kept small, since there is one in memory for each volume.
pub struct EntryStats {
    pub id: Box<str>,
    pub name: Box<str>,
    pub claim: Option<Box<str>>,
    pub kind: VolumeType,
    pub size: Size,
    pub preallocate: bool,
    /// Known only for a device.
    pub used: Option<Size>,
}

impl OpenPool<'_> {
    pub fn usage(&self) -> Result<PoolUsage> {
        let (bytes, volumes) = (self.space()?.bytes, self.stats(EntryKind::Volumes)?.sound);
        Ok(PoolUsage {
            node: self.pool.owner().cloned(),
            name: self.pool.name().to_string(),
            size_bytes: Size(bytes.total),
            granted_bytes: Size(volumes.iter().fold(0, |sum, volume| volume.size.0.saturating_add(sum))),
            used_bytes: Size(bytes.used),
            free_bytes: Size(bytes.available),
            grantable_bytes: Some(self.room()?.grantable()),
            problem: None,
        })
    }

    /// Takes no lock.
    pub fn stats(&self, kind: EntryKind) -> Result<PoolStats> {
        let (taken, keys) = (SystemTime::now(), self.keys(kind)?);
        let mut stats = PoolStats { sound: Vec::with_capacity(keys.len()), failures: Vec::new(), taken };
        for key in keys {
            match self.read_own(&key).and_then(|found| found.map(measure).transpose()) {
                Ok(found) => stats.sound.extend(found),
                // The entry was deleted while it was read.
                Err(_) if matches!(self.read(&key), Ok(None)) => {}
                Err(error) => stats.failures.push(error),
            }
        }
        Ok(stats)
    }
}

fn measure(entry: Entry) -> Result<EntryStats> {
    entry.check_content()?;
    let used = entry.record.kind.is_device().then(|| entry.store.used(&entry)).transpose()?;
    let Entry { id, record, .. } = entry;
    let (name, claim) = (record.name.as_str().into(), record.claim.as_deref().map(Into::into));
    let (kind, size, preallocate) = (record.kind, record.size, record.preallocate);
    Ok(EntryStats { id: id.into(), name, claim, kind, size, preallocate, used })
}
