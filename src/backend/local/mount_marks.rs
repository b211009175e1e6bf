//! Shows every process on the pool which directory volumes are mounted, whatever its mount namespace.
//!
//! An image's lock already shows this. A directory's mark is the sticky bit on its entry's folder, which takes no space
//! and so can be set in a full pool. It needs no sync, since no mount outlasts a power cut.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Pid;

use crate::host::lock::Sharing;
use crate::host::mount::{Location, MountTable};
use crate::host::{Context, Namespace, files};
use crate::pool::{self, EntryKind, Key};
use crate::volume::Result;

const MARK: u32 = 0o1000;

#[derive(Clone)]
pub struct MountMarks {
    pub pool: PathBuf,
    pub namespace: Namespace,
}

impl MountMarks {
    /// The caller holds the volume's lock, and is about to mount it.
    pub fn set(&self, key: &Key) -> Result<()> {
        if self.folder(key).join("data").is_dir() { self.write(key, true) } else { Ok(()) }
    }

    pub fn clear_if_unmounted(&self, key: &Key) -> Result<()> {
        if self.is_set(key)? && !self.is_mounted_here(key)? { self.write(key, false) } else { Ok(()) }
    }

    pub fn is_set(&self, key: &Key) -> Result<bool> {
        Ok(self.mode(key)?.is_some_and(|mode| mode & MARK != 0))
    }

    /// Where another process has a marked volume mounted. A mark without a mount was left by a reboot, a kill or
    /// `umount`.
    pub fn use_in_other_namespace(&self, key: &Key) -> Result<Option<String>> {
        if !self.is_set(key)? || self.is_mounted_here(key)? {
            return Ok(None);
        }
        let (folder, mut seen) = (pool::locate(&self.folder(key))?, BTreeSet::new());
        for pid in files::names_in("/proc".as_ref())?.iter().filter_map(|name| Pid::from_raw(name.parse().ok()?)) {
            let process = format!("/proc/{}", pid.as_raw_pid());
            let view =
                fs::read_link(format!("{process}/ns/mnt")).ok().zip(fs::read_link(format!("{process}/root")).ok());
            if view.is_some_and(|view| !seen.insert(view)) {
                continue;
            }
            // A process that has ended has no table, and no mounts.
            let Ok(table) = MountTable::of(pid) else { continue };
            if let Some(mount) = table.iter().find(|mount| folder.contains(&mount.root)) {
                return Ok(Some(format!("at {:?}, as process {} sees it", mount.point, pid.as_raw_pid())));
            }
        }
        Ok(None)
    }

    /// Marks what was mounted before this process started.
    pub fn set_all(&self) -> Result<()> {
        let volumes = pool::locate(&self.pool.join(EntryKind::Volumes.folder()))?;
        let key_of = |root: &Location| Key::of_volume_in(volumes.path_to(root)?);
        self.namespace.mounts()?.iter().filter_map(|mount| key_of(&mount.root)).try_for_each(|key| self.set(&key))
    }

    pub fn clear_stale(&self) -> Result<()> {
        let names = files::names_in(&self.pool.join(EntryKind::Volumes.folder()))?;
        for key in names.iter().filter_map(|name| Key::of_volume(name)) {
            if !self.is_set(&key)? || self.is_mounted_here(&key)? {
                continue;
            }
            // A mount is marked before it is made, under this lock.
            let pool = File::open(&self.pool).doing(|| format!("open {:?}", self.pool))?;
            if let Some(_lock) = pool::try_kernel_lock(&pool, &key, Sharing::Exclusive)?
                && self.use_in_other_namespace(&key)?.is_none()
            {
                self.clear_if_unmounted(&key)?;
            }
        }
        Ok(())
    }

    fn is_mounted_here(&self, key: &Key) -> Result<bool> {
        Ok(pool::mount_inside(&self.folder(key), &self.namespace)?.is_some())
    }

    fn write(&self, key: &Key, is_set: bool) -> Result<()> {
        let Some(mode) = self.mode(key)?.filter(|mode| (mode & MARK != 0) != is_set) else { return Ok(()) };
        match fs::set_permissions(self.folder(key), Permissions::from_mode(mode ^ MARK)) {
            // The volume must still mount, to be read or cleaned. Such a pool would refuse a delete too.
            Err(error) if matches!(error.kind(), ReadOnlyFilesystem | StorageFull | QuotaExceeded) => {
                tracing::warn!(%key, %error, "cannot note in the pool whether a volume is mounted");
                Ok(())
            }
            outcome => Ok(outcome.doing(|| format!("note whether {key} is mounted"))?),
        }
    }

    fn mode(&self, key: &Key) -> Result<Option<u32>> {
        let found = files::absent_as_none(fs::symlink_metadata(self.folder(key))).doing(|| format!("look at {key}"))?;
        Ok(found.filter(fs::Metadata::is_dir).map(|found| found.permissions().mode()))
    }

    fn folder(&self, key: &Key) -> PathBuf {
        self.pool.join(key.path())
    }
}
