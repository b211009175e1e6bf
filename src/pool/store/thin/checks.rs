//! What `stowage doctor` says of a thin pool.

use std::collections::BTreeSet;

use super::supply::METADATA_LIMIT_PERCENT;
use super::{TAG, ThinStore, device};
use crate::doctor::{Check, Finding, bytes};
use crate::pool::{EntryKind, OpenPool};
use crate::volume::Result;

const HEALTH: Check = Check("lvm.health");
const METADATA: Check = Check("lvm.metadata");
const OVERCOMMIT: Check = Check("lvm.overcommit");
const UNKNOWN: Check = Check("lvm.unknown");

pub fn examine(store: &ThinStore, pool: &OpenPool) -> Result<Vec<Finding>> {
    store.reports.forget();
    let (report, thin_pool) = (store.report()?, &store.thin_pool.volume);
    let (size, promised, mappable) = (report.pool.bytes, report.promised_bytes(), report.mappable_bytes());
    let health = match report.supply(&store.thin_pool).obstacle {
        Some(problem) => HEALTH.failed_with(format!("{thin_pool} takes no new volumes: {problem}"), "see `lvs -a`"),
        None => HEALTH.ok(format!("{thin_pool} is sound, and clears its chunks")),
    };
    let used = report.pool.metadata_percent;
    let grow = format!("grow it with `lvextend --poolmetadatasize +1G {thin_pool}`");
    let metadata = if mappable < size / 10 * 9 {
        METADATA.warning(format!("its metadata can describe only {} of its {}", bytes(mappable), bytes(size)), grow)
    } else if used > METADATA_LIMIT_PERCENT * 0.8 {
        METADATA.warning(format!("{used:.0}% of its metadata is in use"), grow)
    } else {
        METADATA.ok(format!("{used:.0}% of its metadata is in use"))
    };
    let message = format!("its volumes can take {} of its {}", bytes(promised), bytes(size));
    let overcommit = match promised <= size {
        true => OVERCOMMIT.ok(message),
        false => OVERCOMMIT.warning(
            format!("{message}, and the writes of all fail if it fills"),
            format!("grow it in time with `lvextend {thin_pool}`"),
        ),
    };

    // In this order, an entry that is moved into place meanwhile is in one set or the other.
    let mut known: BTreeSet<_> = pool.unfinished()?;
    known.extend([pool.keys(EntryKind::Volumes)?, pool.keys(EntryKind::Snapshots)?].concat());
    let is_arriving = pool.has_incoming()?;
    let own = report.volumes.iter().filter(|row| !is_arriving && row.tags().any(|tag| tag == TAG));
    let unknown = own.filter(|row| device::key_in(&row.name).is_some_and(|key| !known.contains(&key))).map(|row| {
        let volume = format!("{}/{}", thin_pool.group, row.name);
        let fix =
            format!("see whose it was with `lvs -o +tags {volume}`, and if nothing needs it, run `lvremove {volume}`");
        UNKNOWN.warning(format!("{volume} was made by stowage, and this pool has no record of it"), fix).about(volume)
    });
    Ok([
        vec![health, metadata, overcommit],
        UNKNOWN.ok_unless(unknown, "each of stowage's volumes in it has its record"),
    ]
    .concat())
}
