//! Volumes and snapshots as streams. `docs/backup.md` says what each side may count on.
//!
//! The requests and reports cross the socket as JSON, under the same rule as [`super::Request`]. The reports' fields are
//! those of `--output json`.

mod borrowing;
mod error;
mod export;
mod import;
mod manifest;
mod pending;
mod pipe;
mod wish;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use error::Error;
pub use manifest::Format;
pub use pipe::PIECE_BYTES;
use serde::{Deserialize, Serialize};

use super::Admin;
use crate::host::filesystem::FsType;
use crate::node::Node;
use crate::volume::{Form, NodeId, Queues, Result, Size, VolumeId};

#[derive(Serialize, Deserialize)]
pub struct ExportRequest {
    pub subject: Subject,
    /// By default a directory goes as files, and anything else as an image.
    pub format: Option<Format>,
    pub allow_torn: bool,
}

/// By any name that `Admin` finds it by.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Volume(String),
    Snapshot(String),
}

impl Subject {
    pub fn named(&self) -> &str {
        let (Self::Volume(named) | Self::Snapshot(named)) = self;
        named
    }
}

#[derive(Serialize, Deserialize)]
pub struct Exported {
    pub id: String,
    pub format: Format,
    /// Whether it may show no single instant, as `allow_torn` permits.
    pub torn: bool,
    pub archive_bytes: Size,
    pub sha256: String,
}

/// What is left open is as the archive says.
#[derive(Serialize, Deserialize)]
pub struct ImportRequest {
    pub name: String,
    pub size: Option<Size>,
    pub filesystem: Option<FsType>,
    pub block: bool,
    pub parameters: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Imported {
    pub id: VolumeId,
    pub name: String,
    #[serde(rename = "type")]
    pub form: Form,
    pub size_bytes: Size,
    pub archive_bytes: Size,
    pub sha256: String,
}

pub struct Transfers {
    admin: Arc<Admin>,
    /// Has a file for each [`pending::Pending`].
    folder: PathBuf,
    /// Transfers of one disk take turns.
    names: Queues,
}

impl Transfers {
    /// Also clears up after the transfers of an earlier process that was killed.
    pub fn new(admin: Arc<Admin>, lasting_folder: &Path) -> Self {
        let folder = lasting_folder.join("transfers");
        pending::settle_abandoned(&admin, &folder);
        Self { admin, folder, names: Queues::default() }
    }

    /// Fails unless this process can both find a volume and open it.
    fn node(&self) -> Result<(&NodeId, &Arc<Node>)> {
        let Admin { info, node, volumes, .. } = &*self.admin;
        let here = info.node.as_ref().zip(node.as_ref()).filter(|_| volumes.is_some());
        let attaches = volumes.as_ref().is_none_or(|volumes| volumes.features().attach);
        Ok(here.ok_or_else(|| if attaches { Error::HalfADriver(info.backend.clone()) } else { Error::NoNode })?)
    }
}
