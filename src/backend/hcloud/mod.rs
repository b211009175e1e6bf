//! The `hcloud` backend: Hetzner Cloud volumes, compatible with those of hetznercloud/csi-driver.

mod actions;
mod api;
mod attachments;
mod controller;
mod error;
mod fence;
mod first_use;
mod identity;
mod imports;
mod labels;
mod marks;
mod metrics;
mod model;
mod names;
mod node;
mod operations;
mod options;
mod scsi;
mod startup;
mod topology;

use api::{Api, required};
use controller::Cloud;
use error::Error;
use identity::Identity;
use labels::Labels;
use operations::{NewVolume, Operations};
pub use startup::{DEFINITION, Flags, UPSTREAM_NAME};
use topology::Topologies;

use crate::volume::{self, NodeId, VolumeId};

/// Hetzner's limit.
const VOLUMES_PER_SERVER: u32 = 16;

/// No volume has an id that is not a number.
fn number(id: &VolumeId) -> volume::Result<u64> {
    id.as_str().parse().map_err(|_| volume::Error::NoVolume(id.clone()))
}

/// No server has an id that is not a number.
fn server_number(node: &NodeId) -> error::Result<u64> {
    node.as_str().parse().map_err(|_| Error::NoServer(node.to_string()))
}
