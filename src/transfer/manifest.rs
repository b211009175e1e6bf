//! What an archive says of itself, before its first member.

use std::io::{Read, Write};

use serde::{Deserialize, Serialize};

use crate::archive::{Fault, Reader, Writer};
use crate::host::Context;
use crate::host::filesystem::FsType;
use crate::volume::{Format, Result, Size, TransferError, VolumeType};

const VERSION: u32 = 1;

/// Users keep archives for years, so no field may be renamed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub format: Format,
    /// What was exported.
    #[serde(rename = "type")]
    pub kind: VolumeType,
    /// For the format `image`, also the length of the member. Zero when it is not known.
    pub size_bytes: Size,
    pub filesystem: Option<FsType>,
    /// Its pool had encrypted the volume. An image is then ciphertext, and files are not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
    /// The archive is no export, and said nothing of itself.
    #[serde(skip)]
    pub is_plain_tar: bool,
}

impl Manifest {
    pub fn new(format: Format, kind: VolumeType, size_bytes: Size, filesystem: Option<FsType>) -> Self {
        Self { version: VERSION, format, kind, size_bytes, filesystem, encrypted: false, is_plain_tar: false }
    }

    pub fn encrypted_if(self, encrypted: bool) -> Self {
        Self { encrypted, ..self }
    }

    pub fn start_archive<W: Write>(self, out: W) -> Result<Writer<W>> {
        Ok(Writer::new(out, &serde_json::to_string(&self)?).doing(|| "start the archive".into())?)
    }

    /// A plain tar counts as the files of a directory.
    pub fn open_archive<R: Read>(input: R) -> Result<(Self, Reader<R>)> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let archive = Reader::new(input).doing(|| "import".into())?;
        let Some(label) = archive.label() else {
            let files = Self::new(Format::Files, VolumeType::Directory, Size(0), None);
            return Ok((Self { is_plain_tar: true, ..files }, archive));
        };
        if let Ok(Versioned { version }) = serde_json::from_slice(label)
            && version > VERSION
        {
            return Err(TransferError::Newer(version).into());
        }
        let manifest = serde_json::from_slice(label).map_err(|_| Fault::Corrupt("its label is malformed"));
        Ok((manifest.doing(|| "import".into())?, archive))
    }
}
