//! Recognising, making, growing and freezing filesystems.

mod btrfs;
pub mod ext4;
mod format_options;
mod freezing;
#[cfg(test)]
mod scratch;
mod xfs;
mod xfs_command;

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::str::FromStr;

pub use btrfs::{SUBVOLUME_INODE, change_uuid, make_subvolume_writable, renew_identity};
pub use ext4::recorded_errors;
pub use format_options::FormatOptions;
pub use freezing::{freeze, is_left_frozen, thaw, thaw_unless_copying};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;
pub use xfs_command::XfsCommand;

use super::{BlockDevice, Result, privileges};

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FsType {
    #[default]
    Ext4,
    Xfs,
    Btrfs,
}

#[derive(Debug, thiserror::Error)]
#[error("the filesystem {0:?} is not supported; use ext4, xfs or btrfs")]
pub struct UnknownFsType(String);

impl FromStr for FsType {
    type Err = UnknownFsType;

    fn from_str(text: &str) -> std::result::Result<Self, UnknownFsType> {
        match text.trim().to_ascii_lowercase().as_str() {
            // The kernel's ext4 also mounts ext2 and ext3, which volumes of other drivers may have.
            "ext2" | "ext3" => Ok(Self::Ext4),
            name => Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or(UnknownFsType(text.into())),
        }
    }
}

impl fmt::Display for FsType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Whether a device's space is reserved ahead of use, and so must not be given back.
#[derive(Clone, Copy, PartialEq)]
pub enum Allocation {
    Sparse,
    Full,
}

impl FsType {
    pub const ALL: [Self; 3] = [Self::Ext4, Self::Xfs, Self::Btrfs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Btrfs => "btrfs",
        }
    }

    pub fn check_tools(self) -> Result<()> {
        let tools = match self {
            Self::Ext4 => ext4::TOOLS,
            Self::Xfs => xfs::TOOLS,
            Self::Btrfs => btrfs::TOOLS,
        };
        tools.iter().try_for_each(|tool| tool.check_installed())
    }

    /// The smallest device on which mkfs makes this filesystem, journal included.
    pub fn minimum_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 8 << 20,
            Self::Xfs => 300 << 20,
            Self::Btrfs => 128 << 20,
        }
    }

    /// The smallest size that this filesystem can grow to. It may be made smaller than that.
    pub fn minimum_grown_bytes(self) -> u64 {
        match self {
            Self::Ext4 | Self::Xfs => 0,
            Self::Btrfs => btrfs::SMALLEST_RESIZE,
        }
    }

    /// The filesystem on a device or in an image. `None` does not mean blank: the content may be anything else.
    pub fn detect(content: &File) -> Result<Option<Self>> {
        // The signature of ext4 is a mere two bytes, so it comes last.
        Ok(if xfs::is_on(content)? {
            Some(Self::Xfs)
        } else if btrfs::is_on(content)? {
            Some(Self::Btrfs)
        } else {
            ext4::is_on(content)?.then_some(Self::Ext4)
        })
    }

    /// Overwrites whatever is there, so the caller must have proved the device blank.
    pub fn format(self, device: &BlockDevice, allocation: Allocation, options: &FormatOptions) -> Result<()> {
        match self {
            Self::Ext4 => ext4::format(device, allocation, options),
            Self::Xfs => xfs::format(device, options),
            Self::Btrfs => btrfs::format(device, options),
        }?;
        device.flush()
    }

    /// Whether the next mount replays a journal. `None` for xfs, whose superblock does not say.
    pub fn needs_replay(self, device: &BlockDevice) -> Result<Option<bool>> {
        match self {
            Self::Ext4 => ext4::needs_replay(device).map(Some),
            Self::Xfs => Ok(None),
            Self::Btrfs => btrfs::has_log(device.file()).map(Some),
        }
    }

    /// How much a replay may write, which is taken to be the size of the journal.
    pub fn replay_bytes(self, device: &BlockDevice) -> Result<u64> {
        match self {
            Self::Ext4 => ext4::journal_bytes(device),
            Self::Xfs => xfs::log_bytes(device),
            // The btrfs log has no fixed size, and its replay is atomic.
            Self::Btrfs => Ok(16 << 20),
        }
    }

    /// The mount option that stops the filesystem from giving space back to its device unasked. Ext4 would
    /// zero its inode tables in the background, which a loop device does by punching holes.
    pub fn option_against_holes(self) -> Option<&'static str> {
        match self {
            Self::Ext4 => Some("noinit_itable"),
            Self::Xfs => None,
            Self::Btrfs => Some("nodiscard"),
        }
    }

    pub fn can_grow_mounted(self) -> bool {
        self != Self::Ext4 || privileges::has(CapabilitySet::SYS_RESOURCE)
    }

    /// Grows the mounted filesystem to fill its device, if it does not already. This calls the resize tools' ioctls
    /// directly, because the tools need a mount point in their own namespace.
    pub fn grow(self, root: &File, device: &BlockDevice) -> Result<()> {
        match self {
            Self::Ext4 => ext4::grow(root, device),
            Self::Xfs => xfs::grow(root, device),
            Self::Btrfs => btrfs::grow(root, device),
        }
    }
}

/// Fails if the filesystem has shut down. An ext4 may still answer `stat` then, but reads no attribute.
pub fn check_runs(path: &Path) -> std::io::Result<()> {
    match rustix::fs::getxattr(path, "user.stowage", &mut [0; 1][..]) {
        Err(Errno::IO) => Err(Errno::IO.into()),
        _ => path.metadata().map(drop),
    }
}
