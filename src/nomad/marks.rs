//! The mark that says which namespace a volume belongs to, and the rule by which it is set.

use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;

use super::Registration;
use crate::host::{self, files, xattr};
use crate::volume::{CONTESTED_MARK, ID_MARK, OWNER_MARK, Result, VolumeId};

const ATTRIBUTE: &str = "trusted.stowage.nomad-namespace";

pub enum Mark<'a> {
    /// A folder beside the record of a pool's volume. NFS 3 has no extended attributes, and no copy takes this along.
    Folder(&'a Path),
    /// An attribute of a disk's root folder, since a node may have no access to the backend. It includes the volume's
    /// id, so that a copy of the disk counts as unmarked.
    Attribute { root: &'a Path, id: &'a VolumeId },
}

impl Mark<'_> {
    /// Returns the namespace that owns the volume, and marks it if need be. An owner keeps the volume until it is seen
    /// to have no registration of it. The volume then goes to the oldest of `holders`, or if none is known, to
    /// `first_user`.
    pub fn settle(&self, asking: &str, holders: &[Registration], first_user: Option<&str>) -> Result<Option<String>> {
        let next = holders.first().map(|oldest| oldest.namespace.as_str()).or(first_user);
        let owner = match (self.read()?, next) {
            (Some(owner), _) if holders.is_empty() || holders.iter().any(|one| one.namespace == owner) => owner,
            (Some(_), Some(next)) => self.replace(next).map(|()| next.to_owned())?,
            (None, Some(next)) => self.create(next)?,
            (_, None) => return Ok(None),
        };
        if let (Self::Folder(folder), false) = (self, owner == asking) {
            files::write(&folder.join(CONTESTED_MARK), b"")
                .unwrap_or_else(|error| tracing::warn!(%error, "cannot note that two namespaces have the volume"));
        }
        Ok(Some(owner))
    }

    fn read(&self) -> host::Result<Option<String>> {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim().to_owned();
        Ok(match self {
            Self::Folder(folder) => files::read(&folder.join(OWNER_MARK))?.map(text),
            Self::Attribute { root, id } => xattr::get(root, ATTRIBUTE)?.map(text).and_then(|value| {
                let (namespace, of) = value.split_once(' ')?;
                of.eq_ignore_ascii_case(id.as_str()).then(|| namespace.to_owned())
            }),
        })
    }

    /// Returns the namespace that came first. No rename replaces a folder that has a file in it, so of two nodes only
    /// one succeeds, with no lock.
    fn create(&self, namespace: &str) -> host::Result<String> {
        let Self::Folder(folder) = self else { return self.replace(namespace).map(|()| namespace.to_owned()) };
        let draft = folder.with_added_extension(host::random_name()?);
        let made = files::make_private_folder(&draft)
            .and_then(|()| files::write(&draft.join(OWNER_MARK), namespace.as_bytes()))
            .and_then(|()| files::sync(&draft))
            .and_then(|()| files::rename(&draft, folder));
        match made {
            Ok(()) => files::sync_parent(folder).map(|()| namespace.to_owned()),
            Err(error) => {
                let _ = files::remove(&draft);
                // An SMB client goes on believing for a second that the winner's file is absent.
                if matches!(error.errno(), Some(Errno::NOTEMPTY | Errno::EXIST)) {
                    host::wait_until(Duration::from_secs(3), || Ok(self.read()?.is_some()))?;
                }
                self.read()?.ok_or(error)
            }
        }
    }

    fn replace(&self, namespace: &str) -> host::Result<()> {
        match self {
            Self::Folder(folder) => {
                files::remove(&folder.join(ID_MARK))?;
                files::replace(&folder.join(OWNER_MARK), namespace.as_bytes())?;
                files::remove(&folder.join(CONTESTED_MARK))
            }
            Self::Attribute { root, id } => xattr::set(root, ATTRIBUTE, format!("{namespace} {id}").as_bytes()),
        }
    }
}

/// Keeps the id for `stowage adopt`. No mount fails for want of it.
pub fn note_id(folder: &Path, id: &str) {
    let file = folder.join(ID_MARK);
    if !files::read(&file).is_ok_and(|noted| noted.as_deref() == Some(id.as_bytes())) {
        files::replace(&file, id.as_bytes())
            .unwrap_or_else(|error| tracing::warn!(%error, "cannot note the volume's id in Nomad"));
    }
}
