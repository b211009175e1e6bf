//! What a thin pool holds, and what it can still promise.
//!
//! Thin volumes take their chunks as they are written, and a pool that runs out fails the writes of all. So each counts
//! at its whole size, whoever made it.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{TAG, ThinStore};
use crate::host::lvm::{self, LogicalVolume, Row};
use crate::host::space::Usage;
use crate::host::{Watchdog, block_device, device_mapper, loop_device};
use crate::pool::store::Supply;
use crate::volume::{Error, Mutex, Result};

/// What LVM sets aside in the metadata for each chunk when it makes a pool.
const METADATA_BYTES_PER_CHUNK: u64 = 64;
/// Each volume also has a block of its own there.
const METADATA_BYTES_PER_VOLUME: u64 = 4096;
/// From here on, LVM makes no more volumes.
pub const METADATA_LIMIT_PERCENT: f64 = 75.0;

/// How long another program's change may go unseen.
const REPORT_LIFETIME: Duration = Duration::from_secs(5);
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);

/// `VG/THINPOOL`, or with a share such as `VG/THINPOOL:200%`.
#[derive(Clone)]
pub struct ThinPool {
    pub volume: LogicalVolume,
    /// How much of its size may be promised.
    pub percent: u64,
}

impl FromStr for ThinPool {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, &'static str> {
        let (volume, share) = text.split_once(':').unwrap_or((text, "100%"));
        let percent = share.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let percent = percent.filter(|percent| (100..=10_000).contains(percent));
        Ok(Self {
            volume: volume.parse()?,
            percent: percent.ok_or("to overcommit, add from 100% to 10000%, as in vg0/thin:200%")?,
        })
    }
}

impl ThinPool {
    /// `None` for 512, and while the pool is not active.
    pub(super) fn sector_bytes(&self) -> Option<u32> {
        let data = device_mapper::find(&format!("{}_tdata", self.volume.mapping_name())).ok()??;
        block_device::sector_bytes(&data).filter(|&bytes| bytes > loop_device::SECTOR_BYTES)
    }
}

pub struct Report {
    pub pool: Row,
    pub volumes: Vec<Row>,
}

#[derive(Default)]
pub struct Reports {
    last: Mutex<Option<(Instant, Arc<Report>)>>,
    watchdog: Watchdog,
}

impl Reports {
    /// It waits for a report that is being made, which may be from before the caller's change.
    pub fn forget(&self) {
        self.last.lock().take();
    }
}

impl ThinStore {
    pub(super) fn report(&self) -> Result<Arc<Report>> {
        let mut last = self.reports.last.lock();
        if let Some((_, report)) = last.as_ref().filter(|(time, _)| time.elapsed() < REPORT_LIFETIME) {
            return Ok(report.clone());
        }
        let LogicalVolume { group, name } = self.thin_pool.volume.clone();
        let rows = match self.reports.watchdog.run(REPORT_TIMEOUT, move || lvm::report(&group))? {
            Some(Ok(rows)) => rows,
            Some(Err(cause)) => return Err(self.unusable(format!("{cause}; see that `lvs` on the node shows it"))),
            None => return Err(self.unusable("LVM does not answer; check the group's disks".into())),
        };
        let (volumes, others): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.thin_pool == name);
        let Some(pool) = others.into_iter().find(|row| row.name == name && row.kind == "thin-pool") else {
            let fix = format!("make one with `lvcreate --type thin-pool --extents 95%FREE {}`", self.thin_pool.volume);
            return Err(self.unusable(format!("the group has no thin pool of that name; {fix}")));
        };
        Ok(last.insert((Instant::now(), Arc::new(Report { pool, volumes }))).1.clone())
    }

    pub(super) fn unusable(&self, problem: String) -> Error {
        Error::PoolUnusable { pool: format!("lvm:{}", self.thin_pool.volume).into(), problem }
    }
}

pub fn tag_for_shared(bytes: u64) -> String {
    format!("{TAG}.shares={bytes}")
}

/// One of stowage's snapshots is never written to, so it needs no more than it shared with its origin.
pub fn promised_to(volume: &Row) -> u64 {
    let shared = |tag: &str| tag.strip_prefix(TAG)?.strip_prefix(".shares=")?.parse().ok();
    volume.tags().find_map(shared).unwrap_or(volume.bytes)
}

impl Report {
    pub fn find(&self, volume: &LogicalVolume) -> Option<&Row> {
        self.volumes.iter().find(|row| row.name == volume.name)
    }

    pub fn extent_bytes(&self) -> u64 {
        self.pool.extent_bytes.max(1)
    }

    /// As much of the data as the metadata can describe.
    pub fn mappable_bytes(&self) -> u64 {
        let for_chunks = self.pool.metadata_bytes.saturating_sub(METADATA_BYTES_PER_VOLUME * self.volumes.len() as u64);
        (for_chunks / METADATA_BYTES_PER_CHUNK).saturating_mul(self.pool.chunk_bytes).min(self.pool.bytes)
    }

    pub fn promised_bytes(&self) -> u64 {
        self.volumes.iter().map(promised_to).fold(0, u64::saturating_add)
    }

    pub fn supply(&self, ThinPool { volume, percent }: &ThinPool) -> Supply {
        let Row { bytes: total, data_percent, metadata_percent, health, .. } = &self.pool;
        let used = (*total as f64 * data_percent / 100.0) as u64;
        let bytes = Usage { total: *total, used, available: total.saturating_sub(used) };
        let trouble = match health.as_str() {
            "" => None,
            "out_of_data" => Some(format!("the thin pool is full, so writes fail; grow it with `lvextend {volume}`")),
            state => Some(format!("LVM shows the thin pool as {state}; see `lvs -a` and the kernel log on its node")),
        };
        let obstacle = trouble.clone().or_else(|| match (self.pool.zeroes(), *metadata_percent) {
            (false, _) => {
                Some(format!("a new volume could read a deleted one's data; run `lvchange --zero y {volume}`"))
            }
            (_, METADATA_LIMIT_PERCENT..) => {
                Some(format!("its metadata is nearly full; grow that with `lvextend --poolmetadatasize +1G {volume}`"))
            }
            _ => None,
        });
        let unpromised = (self.mappable_bytes().saturating_mul(*percent) / 100).saturating_sub(self.promised_bytes());
        let unpromised = unpromised.min(bytes.available.saturating_mul(*percent) / 100);
        Supply { bytes, unpromised, step: self.extent_bytes(), obstacle, trouble }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn row(mib: u64, metadata_mib: u64, tags: &str) -> Row {
        let [size, metadata] = [mib, metadata_mib].map(|mib| (mib * MIB).to_string());
        serde_json::from_value(json!({
            "lv_name": "", "lv_size": size, "pool_lv": "", "segtype": "", "lv_tags": tags, "data_percent": "1.00",
            "metadata_percent": "", "lv_metadata_size": metadata, "chunk_size": "65536", "vg_extent_size": "4194304",
            "zero": "zero", "lv_health_status": "",
        }))
        .unwrap()
    }

    #[test]
    fn no_more_is_promised_than_the_data_and_the_metadata_hold() {
        let unpromised = |mib, metadata_mib, place: &str| {
            let volumes = vec![row(100, 0, ""), row(500, 0, &format!("stowage,{}", tag_for_shared(20 * MIB)))];
            Report { pool: row(mib, metadata_mib, ""), volumes }.supply(&place.parse().unwrap()).unpromised / MIB
        };
        assert_eq!(unpromised(1000, 4, "vg/thin"), 880);
        assert_eq!(unpromised(1000, 4, "vg/thin:200%"), 1880);
        // 4 MiB describe 4 GiB, less 4 MiB for each volume.
        assert_eq!(unpromised(100_000, 4, "vg/thin"), 4096 - 8 - 120);
    }
}
