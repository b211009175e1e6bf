//! Who owns a volume's root folder, or its device file.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::Path;

use super::{Context, Error, Result};

/// A field that is not given is left unchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Owner {
    /// `uid`, such as `999`.
    pub uid: Option<u32>,
    /// `gid`, such as `999`.
    pub gid: Option<u32>,
    /// `mode`, in octal, such as `0770`.
    pub mode: Option<u32>,
}

impl Owner {
    pub fn is_given(self) -> bool {
        self != Self::default()
    }

    /// With no mode given, the device is open to its user, and to its group if that is given.
    pub(super) fn apply_to_device_file(self, path: &Path) -> Result<()> {
        let mode = self.mode.unwrap_or(if self.gid.is_some() { 0o660 } else { 0o600 });
        chown(path, self.uid, self.gid)
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            .doing(|| "set the owner of the volume's device file".into())
    }

    /// Durable on return.
    pub fn apply(self, root: &File) -> Result<()> {
        let apply = || {
            if self.uid.is_some() || self.gid.is_some() {
                fchown(root, self.uid, self.gid)?;
            }
            if let Some(mode) = self.mode {
                root.set_permissions(Permissions::from_mode(mode))?;
            }
            root.sync_all()?;
            root.metadata()
        };
        let found = apply().doing(|| "set the owner of the volume's root".into())?;
        // SMB, among others, accepts these changes and drops them.
        let (uid, gid, mode) = (found.uid(), found.gid(), found.mode() & 0o7777);
        let holds = |(wanted, found): (Option<u32>, u32)| wanted.is_none_or(|wanted| wanted == found);
        if [(self.uid, uid), (self.gid, gid), (self.mode, mode)].into_iter().all(holds) {
            return Ok(());
        }
        Err(Error::IgnoredOwner { uid, gid, mode })
    }
}
