//! Snapshots, restores and clones.

mod freezing;
mod listing;
mod writers;

use crate::harness::proto::Snapshot;
use crate::harness::*;

pub fn restore(driver: &Driver, name: &str, kind: Kind, snapshot: &Snapshot) -> Reply<Volume> {
    driver.create_with(NewVolume::new(name, kind).restoring(snapshot))
}
