//! The `linstor` backend: DRBD resources that a LINSTOR controller manages, compatible with those of
//! piraeusdatastore/linstor-csi.

mod api;
mod attachments;
mod capacity;
mod cloning;
mod cluster;
mod connection;
mod context;
mod controller;
mod create;
mod demotion;
mod device;
mod download;
mod drbd_options;
mod error;
mod fence;
mod group;
mod holders;
mod ids;
mod inherited;
mod model;
mod node;
mod options;
mod placement;
mod qos;
mod queries;
mod remotes;
mod removal;
mod request;
mod shipping;
mod snapshot_options;
mod snapshots;
mod startup;
mod status;
mod topology;

use api::Api;
use cluster::{COPY_TIMEOUT, Cluster, STATE_LAG, ask_briefly, poll};
use error::{Error, Tolerate, code};
use ids::{Address, ObjectName};
use queries::DEFINITIONS;
use request::CreateRequest;
pub use startup::{Access, DEFINITION, Flags};
use topology::{Labelling, LabellingFlags, RemoteAccess};

/// The upstream driver's name, which is also part of its parameters, context keys and hashes.
pub const UPSTREAM_NAME: &str = "linstor.csi.linbit.com";
