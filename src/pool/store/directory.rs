//! A volume that is a folder in the pool, and is bind-mounted. Its size is only a label.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use super::{Entry, OpenPool, Properties, Record, Store, VolumeOptions, until_whole};
use crate::host::mount::{Location, Mount, MountTable};
use crate::host::tree::{self, Neighbours};
use crate::host::{Context, files};
use crate::pool::{EntryKind, Key, Lock};
use crate::volume::{
    Access, Capability, Directory, Error, Format, OpenVolume, Result, Size, Tearing, TransferError, WriteFn,
};

const CONTENT: &str = "data";

pub struct DirectoryStore;

impl Store for DirectoryStore {
    fn properties(&self) -> Properties {
        Properties {
            noun: "a directory",
            content_name: CONTENT,
            record_format: 1,
            size_step: 1,
            allows_many_nodes: true,
        }
    }

    fn check_capability(&self, capability: &Capability) -> Result<()> {
        let Access::Mount { flags, .. } = &capability.access else {
            return Err(Error::Unsupported("a directory has no block device; make the volume with type=image".into()));
        };
        Ok(flags.check_known()?)
    }

    /// A directory without a requested size does not need room for the default size.
    fn space(&self, _: &OpenPool, record: &Record, has_size: bool) -> Result<Size> {
        Ok(if has_size { record.size } else { Size(1 << 20) })
    }

    fn create(&self, draft: &Entry) -> Result<()> {
        let path = draft.content();
        let made = fs::create_dir(&path).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)));
        Ok(made.doing(|| format!("create {path:?}"))?)
    }

    fn copy(&self, pool: &OpenPool, source: &Entry, draft: &Entry, tearing: Tearing) -> Result<()> {
        let lag = pool.pool.scope().use_elsewhere(&source.key)?.map_or(Duration::ZERO, |_| pool.pool.cache_time());
        until_whole(source, tearing, || {
            files::remove(&draft.content())?;
            files::make_private_folder(&draft.content())?;
            let (from, to) = (open(source)?, open(draft)?);
            let copied = tree::copy(from.as_fd(), to.as_fd())?;
            std::thread::sleep(lag);
            Ok(copied == tree::fingerprint(from.as_fd())?)
        })
    }

    fn finish(&self, draft: &Entry, options: &VolumeOptions, _: bool) -> Result<()> {
        Ok(options.owner.apply(&open(draft)?)?)
    }

    fn write(
        &self,
        _: &OpenPool,
        draft: &Entry,
        options: &VolumeOptions,
        format: Format,
        write: WriteFn,
    ) -> Result<()> {
        if format == Format::Image {
            return Err(TransferError::ImageAsDirectory.into());
        }
        self.create(draft)?;
        write(&open(draft)?, Neighbours::Some)?;
        self.finish(draft, options, false)
    }

    fn inspect(&self, _: &Entry, found: &Metadata) -> Result<Option<String>> {
        Ok((!found.is_dir()).then(|| format!("its {CONTENT} is the wrong kind of file")))
    }

    fn used(&self, entry: &Entry) -> Result<Size> {
        Ok(Size(tree::used_bytes(open(entry)?.as_fd())?))
    }

    fn open(&self, pool: &OpenPool, volume: Entry, _lock: Lock) -> Result<OpenVolume> {
        let (folder, size, cache_time) = (open(&volume)?, volume.record.size, pool.pool.cache_time());
        Ok(OpenVolume::Directory(Directory { folder, size, is_foreign: false, cache_time, _lock }))
    }

    fn read(&self, entry: &Entry, format: Format) -> Result<Option<File>> {
        match format {
            Format::Files => open(entry).map(Some),
            Format::Image => Err(TransferError::NoImage.into()),
        }
    }

    fn is_mount_of(&self, key: &Key, mount: &Mount) -> bool {
        mount.root.path().ends_with(key.path().join(CONTENT))
    }

    /// One mount point is enough, since a node's last record of a directory stays for as long as any mount does.
    fn mounted(&self, pool: &OpenPool, table: &MountTable) -> Result<BTreeMap<Key, Vec<PathBuf>>> {
        let volumes = Location::of(pool.folder.as_fd())?.join(EntryKind::Volumes.folder());
        let mut mounted = BTreeMap::new();
        for mount in table.iter() {
            if let Some(key) = volumes.path_to(&mount.root).and_then(Key::of_volume_in) {
                mounted.entry(key).or_insert_with(|| vec![mount.point.clone()]);
            }
        }
        Ok(mounted)
    }
}

fn open(entry: &Entry) -> Result<File> {
    Ok(files::open_folder(&entry.content())?)
}
