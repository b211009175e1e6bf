//! `record.json`, which says what one volume or snapshot is.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::store::Properties;
use crate::host::filesystem::FsType;
use crate::host::{Owner, luks};
use crate::volume::{AccessMode, ContentSource, Error, Name, NodeLabel, Policy, Size, SizeRange, VolumeType};

/// Format 2 is for what a release that knows only format 1 would misread: a logical volume, encryption, or a pointer.
pub const NEWEST_FORMAT: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub name: Name,
    #[serde(rename = "type")]
    pub kind: VolumeType,
    pub size: Size,
    /// For an image, the filesystem that was asked for. What the image holds is read from the image.
    pub filesystem: Option<FsType>,
    pub owner: Owner,
    pub preallocate: bool,
    /// What it is a copy of. A snapshot always names its volume.
    pub origin: Option<ContentSource>,
    pub created: SystemTime,
    /// The Kubernetes claim that it was made for, as `namespace/name`. Older records have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// The widest of the access modes for many nodes that it was made with. The kubelet passes on only a volume's
    /// first mode, which may be one for a single node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub many_nodes: Option<AccessMode>,
    /// `fsFormatOptions`, as it was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format_options: Option<String>,
    /// The sector size of an image's device, if it is not 512. A filesystem records the size that it was made on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sector_bytes: Option<u32>,
    /// The Kubernetes storage class that it was made for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    /// Whether it was made as a raw device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_block: bool,
    /// Whether its device holds LUKS, or will from its first mount.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
    /// The nodes that it has been moved from, and that its old ids name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_nodes: Vec<NodeLabel>,
    #[serde(default, skip_serializing_if = "Policy::is_empty")]
    pub backups: Policy,
}

impl Record {
    /// Gives it the store's type, and the oldest format that can say what it is.
    pub fn for_store(self, Properties { kind, record_format, .. }: Properties) -> Self {
        Self { kind, format: if self.encrypted { NEWEST_FORMAT } else { record_format }, ..self }
    }

    /// What its device has that a filesystem cannot use.
    pub fn header_bytes(&self) -> u64 {
        if self.encrypted { luks::HEADER_BYTES } else { 0 }
    }

    /// Those that would make another volume like this one. Reserving is left to the default, which goes by the pool.
    pub fn parameters(&self) -> BTreeMap<String, String> {
        let Owner { uid, gid, mode } = self.owner;
        let given = [
            ("type", Some(self.kind.to_string())),
            ("preallocate", (self.kind.is_device() && !self.preallocate).then(|| "false".into())),
            ("encrypted", self.encrypted.then(|| "true".into())),
            ("fsFormatOptions", self.format_options.clone()),
            ("uid", uid.map(|it| it.to_string())),
            ("gid", gid.map(|it| it.to_string())),
            ("mode", mode.map(|it| format!("{it:04o}"))),
        ];
        let given = given.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        given.chain(self.backups.clone().parameters()).collect()
    }

    /// Raises `size` to one that the filesystem can grow to, so that what is granted reaches the workload.
    pub fn size_to_grow_to(&self, range: SizeRange, size: Size, step: u64) -> Result<Size, Error> {
        let least = Size(self.filesystem.map_or(0, FsType::minimum_grown_bytes) + self.header_bytes());
        if size <= self.size || size >= least {
            Ok(size)
        } else {
            range.choose(least, step, (least, "the least that its filesystem can grow to"))
        }
    }
}

pub enum Unreadable {
    Newer(u32),
    Malformed(serde_json::Error),
}

/// Reads the format number first, because nothing else can be assumed of a later format.
pub fn decode<T: serde::de::DeserializeOwned>(json: &[u8], newest: u32) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    match serde_json::from_slice(json).map_err(Unreadable::Malformed)? {
        Versioned { format } if format > newest => Err(Unreadable::Newer(format)),
        Versioned { .. } => serde_json::from_slice(json).map_err(Unreadable::Malformed),
    }
}

pub fn encode(value: &impl Serialize) -> crate::host::Result<Vec<u8>> {
    let json = crate::host::Context::doing(serde_json::to_vec_pretty(value), || "encode a record".into())?;
    Ok([json, b"\n".into()].concat())
}
