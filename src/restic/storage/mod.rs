//! The files of a repository, wherever it lies.

mod folder;
mod http;
mod rest;
mod s3;
mod watched;

use std::ops::Range;

use bytes::Bytes;
use rustic_core::Id;

use super::Location;
use crate::volume::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// There is one, whatever the id.
    Config,
    Key,
    Lock,
    Snapshot,
    Index,
    Pack,
}

impl Kind {
    pub fn folder(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::Key => "keys",
            Self::Lock => "locks",
            Self::Snapshot => "snapshots",
            Self::Index => "index",
            Self::Pack => "data",
        }
    }

    /// As in a folder or a bucket.
    pub fn path(self, id: &Id) -> String {
        let (folder, name) = (self.folder(), id.to_hex());
        match self {
            Self::Config => folder.into(),
            Self::Pack => format!("{folder}/{}/{}", &name[..2], name.as_str()),
            _ => format!("{folder}/{}", name.as_str()),
        }
    }
}

/// Every call blocks, is safe to repeat, and rides out a passing failure by itself.
pub trait Storage: Send + Sync {
    /// Makes whatever must exist before a new repository's first file.
    fn create(&self) -> Result<()> {
        Ok(())
    }

    /// Each file with its size. Not for [`Kind::Config`].
    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>>;

    /// `None` if there is no such file. It gives less than the range if the file ends first.
    fn read(&self, kind: Kind, id: &Id, range: Option<Range<u32>>) -> Result<Option<Bytes>>;

    /// The file appears whole and durable, or not at all.
    fn write(&self, kind: Kind, id: &Id, content: Bytes) -> Result<()>;

    fn remove(&self, kind: Kind, id: &Id) -> Result<()>;

    /// Removes what killed writers have left.
    fn tidy(&self) -> Result<()> {
        Ok(())
    }
}

pub fn at(location: &Location) -> Result<Box<dyn Storage>> {
    Ok(match location {
        Location::Folder(path) => Box::new(watched::Watched::new(folder::Folder(path.clone()))),
        Location::S3 { endpoint, bucket, prefix } => {
            Box::new(s3::S3::new(http::Http::new(location)?, endpoint, bucket, prefix)?)
        }
        Location::Rest(url) => Box::new(rest::Rest::new(http::Http::new(location)?, url)),
    })
}

/// A file's name is the digest of its content, as is a blob's id.
pub fn id_of(content: &[u8]) -> Id {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    Id::new(digest.as_ref().try_into().unwrap_or_default())
}
