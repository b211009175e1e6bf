//! Volumes and snapshots as streams. `docs/export.md` says what each side may count on.
//!
//! Requests and reports cross the socket as JSON, under the same rule as [`crate::admin::protocol`]. The reports'
//! fields are those of `--output json`.

mod export;
mod from_backup;
mod import;
mod manifest;
mod pipe;
mod relayed;
mod spec;

use std::collections::BTreeMap;

pub use export::export;
pub use from_backup::{FileRequest, get_file};
pub use import::import;
pub use pipe::PIECE_BYTES;
use serde::{Deserialize, Serialize};

use crate::admin::Admin;
use crate::host::filesystem::FsType;
use crate::volume::{Contents, Format, NodeLabel, Result, Size, TransferError, VolumeId, VolumeType};

#[derive(Serialize, Deserialize)]
pub struct ExportRequest {
    pub subject: Subject,
    /// By default a directory goes as files, and anything else as an image.
    pub format: Option<Format>,
    pub allow_torn: bool,
}

/// Holds any name or id that `Admin` can look up.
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

/// Options that are not given are taken from the archive.
#[derive(Serialize, Deserialize)]
pub struct ImportRequest {
    pub name: String,
    pub size: Option<Size>,
    pub filesystem: Option<FsType>,
    pub block: bool,
    pub parameters: BTreeMap<String, String>,
    /// The node that is to make the volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeLabel>,
}

#[derive(Serialize, Deserialize)]
pub struct Imported {
    pub id: VolumeId,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: VolumeType,
    pub size_bytes: Size,
    pub archive_bytes: Size,
    pub sha256: String,
}

fn own_node(admin: &Admin) -> Option<NodeLabel> {
    admin.info.node.as_ref().map(|node| node.label())
}

fn contents(admin: &Admin) -> Result<&dyn Contents> {
    Ok(admin.backend.contents.as_deref().ok_or_else(|| match admin.backend.features.attaches {
        true => TransferError::NotBothRoles(admin.info.backend.to_string()),
        false => TransferError::NoNode,
    })?)
}
