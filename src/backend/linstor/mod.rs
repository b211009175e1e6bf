//! The `linstor` backend: DRBD resources that a LINSTOR controller manages, compatible with those of
//! piraeusdatastore/linstor-csi.

mod api;
mod attachments;
mod capacity;
mod cluster;
mod connection;
mod context;
mod create;
mod device;
mod drbd_options;
mod error;
mod fence;
mod group;
mod holders;
mod ids;
mod imports;
mod model;
mod order;
mod placement;
mod queries;
mod removal;
mod resize;
mod snapshots;
mod sources;
mod topology;
mod volumes;
mod wish;

pub use api::Api;
pub use cluster::Settings;
pub use connection::{Connection, Controllers, Pace};
pub use error::Error;
pub use fence::Quorum;
pub use sources::Satellite;
pub use topology::{Labelling, RemoteAccess};
pub use volumes::Linstor;

/// The upstream driver's name, which is also part of its parameters, context keys and hashes.
pub const UPSTREAM_NAME: &str = "linstor.csi.linbit.com";
