//! A backend's data. Export and import use only this.

use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Capability, ContentSource, Result, Size, TransferError, Volume, VolumeSpec};
use crate::host::filesystem::FsType;
use crate::host::tree::{Fingerprint, Neighbours};

/// The caller's work is passed in as a closure, which runs on a thread that may block. So the backend can release its
/// locks, mounts and attachments however that work ends.
#[async_trait]
pub trait Contents: Send + Sync {
    async fn read(&self, source: ContentSource, format: Format, reader: Reader) -> Result<Consistency>;

    /// Makes a new volume, which appears whole or not at all.
    async fn write(&self, spec: VolumeSpec, format: Format, writer: Writer) -> Result<Volume>;
}

/// How a volume's data is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// As the files below its root folder.
    Files,
    /// As the bytes of its device.
    Image,
}

impl Format {
    /// How a volume is opened to be read in this format.
    pub fn capability(self) -> Capability {
        match self {
            Self::Files => Capability::mount(None),
            Self::Image => Capability::block(),
        }
    }
}

/// What to do with a copy of something that cannot be frozen and was written to meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tearing {
    Refuse,
    Allow,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Consistency {
    OneInstant,
    Torn,
}

impl Consistency {
    pub fn of(was_unchanged: bool) -> Self {
        if was_unchanged { Self::OneInstant } else { Self::Torn }
    }
}

pub struct Data {
    /// The root folder for [`Format::Files`], and a file or a device for [`Format::Image`].
    pub file: File,
    pub size: Size,
    pub filesystem: Option<FsType>,
    /// It is the image of a volume that its pool has encrypted.
    pub is_ciphertext: bool,
}

/// For [`Format::Files`] it returns the fingerprint of what it read, by which the backend detects changes.
pub type ReadFn = Box<dyn FnOnce(&Data) -> Result<Option<Fingerprint>> + Send>;

pub struct Reader {
    pub read: ReadFn,
    /// With [`Tearing::Refuse`], a read that is sure to be torn is not begun.
    pub tearing: Tearing,
    /// The backend sends on this when it needs `read` to stop early.
    pub interrupt: oneshot::Sender<TransferError>,
}

/// It gets an empty root folder, or a file or device of zeros, and must make what it writes durable.
pub type WriteFn = Box<dyn FnOnce(&File, Neighbours) -> Result<()> + Send>;

pub struct Writer {
    pub write: WriteFn,
    /// The length of the image, for [`Format::Image`].
    pub size: Size,
    pub cancel: CancelToken,
}

/// Lets work notice that its caller has gone, even while it reads no input.
#[derive(Clone, Default)]
pub struct CancelToken(Arc<OnceLock<()>>);

impl CancelToken {
    pub fn cancel(&self) {
        self.0.get_or_init(|| ());
    }

    pub fn check(&self) -> io::Result<()> {
        self.0.get().map_or(Ok(()), |()| Err(io::ErrorKind::BrokenPipe.into()))
    }

    /// Call this just before the work becomes final, since syncing it may have taken long.
    pub fn check_before_commit(&self) -> Result<()> {
        Ok(self.check().map_err(|_| TransferError::HungUp)?)
    }
}
