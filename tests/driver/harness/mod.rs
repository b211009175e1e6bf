//! Starts the real `stowage` binary in a sandbox and talks to it as an orchestrator would.
//!
//! ```ignore
//! #[test]
//! fn data_survives_a_restart() -> Result<()> {
//!     sandbox(|sandbox| {
//!         let mut driver = sandbox.driver().start()?;
//!         let volume = driver.create("data", Kind::Ext4)?;
//!         let target = driver.mount(&volume)?;
//!         fs::write(target.join("file"), "kept")?;
//!
//!         driver.restart()?;
//!
//!         assert_eq!(fs::read_to_string(target.join("file"))?, "kept");
//!         driver.delete(&volume).assert_fails(Code::FailedPrecondition, "mounted");
//!         Ok(())
//!     })
//! }
//! ```
//!
//! Calls block. [`Client::call`] sends any request, and [`Client::spawn`] sends one in the background.

// Tests and benchmarks each compile this module and use a different part of it.
#![allow(dead_code, unused_imports, unused_macros)]

mod api_server;
mod backups;
mod client;
mod command;
mod content;
mod disk;
mod driver;
mod kinds;
mod loops;
mod lvm;
mod mounts;
mod payload;
mod requests;
mod rpc;
mod sandbox;
mod sanity;
mod stand_in;
mod tool;
mod usage;
mod variant;

pub use anyhow::{Context, Result, bail, ensure};
pub use api_server::ApiServer;
pub use backups::Repository;
pub use client::Client;
pub(crate) use command::cmd;
pub use command::{Process, run, wait_until};
pub use content::{allocated_bytes, check_filesystem, is_bare, visible_size};
pub use disk::Disk;
pub use driver::{Driver, DriverBuilder, STOWAGE};
pub use kinds::Kind;
pub(crate) use kinds::{define_kind, test_cases, test_each_kind, test_each_store, test_kind, with_kinds};
pub use loops::LoopDevice;
pub use lvm::ThinPool;
pub use mounts::{Mount, mounts_at, mounts_seen_by, mounts_under};
pub use payload::{expect_payload, is_frozen, write_payload};
pub use requests::{Capability, GIB, MIB, NewVolume, Volume, at_least, node_topology, snapshot_request, topology};
pub use rpc::{AssertFails, Pending, Reply, Rpc, block_on};
pub use sandbox::{Sandbox, sandbox};
pub use sanity::{csi_sanity, csi_sanity_for_many_nodes, csi_sanity_with};
pub use stand_in::{http_client, ready, repository, stand_in};
pub use stowage::proto;
pub use stowage::proto::volume_capability::access_mode::Mode;
pub use tonic::Code;
pub use tool::Tool;
pub use usage::Usage;
pub use variant::Variant;
