//! Who owns a volume's root folder.

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use super::{Context, Error, Result};

/// A field that is not given is left unchanged. A new volume belongs to root, with mode 0755.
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
