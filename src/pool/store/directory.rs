//! A volume that is a folder in the pool, and is bind-mounted. Its size is only a label.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::source::{TRIES, keep_if_snapshot};
use super::{Entry, OPEN_TO_ALL, OpenPool, Properties, Record, Source, Store, VolumeOptions};
use crate::host::mount::{Location, Mount, MountTable};
use crate::host::tree::{self, Neighbours};
use crate::host::{Context, files};
use crate::node::LiveFiles;
use crate::pool::account::Purpose;
use crate::pool::sync::{self, Care, Wire};
use crate::pool::{EntryKind, Key, Lock};
use crate::volume::{
    Access, Capability, Consistency, Directory, Error, Format, OpenVolume, Result, Sink, Size, Tearing, TransferError,
    WriteFn,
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

    fn copy(
        &self,
        pool: &OpenPool,
        Source { entry: source, lock, tearing, progress }: Source,
        draft: &Entry,
    ) -> Result<()> {
        let (from, _kept) = (open(source)?, keep_if_snapshot(source, lock));
        let bytes = source.measure_files(&from, pool.lag_of(source))?;
        let _grant = pool.grant(Size(if pool.has_reflinks() { 0 } else { bytes }), Purpose::Copy)?;
        for _ in 0..TRIES {
            files::remove(&draft.content())?;
            files::make_private_folder(&draft.content())?;
            progress.begin(bytes);
            let is_whole = source.copy_files(&from, &open(draft)?, Neighbours::Some, progress, pool.lag_of(source))?;
            if is_whole || tearing == Tearing::Allow {
                return Ok(());
            }
        }
        Err(Error::KeptChanging(source.volume_id()?))
    }

    fn finish(&self, draft: &Entry, options: &VolumeOptions, is_empty: bool) -> Result<()> {
        let root = open(draft)?;
        if is_empty && !options.owner.is_given() {
            // SMB, among others, has one mode for all files, which is no reason to refuse a volume that asked for none.
            let _ = root.set_permissions(Permissions::from_mode(OPEN_TO_ALL));
        }
        Ok(options.owner.apply(&root)?)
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
        write(&open(draft)?, Neighbours::Some)?;
        self.finish(draft, options, false)
    }

    fn capture(
        &self,
        pool: &OpenPool,
        volume: &Entry,
        lock: Lock,
        _: bool,
        sink: &dyn Sink,
    ) -> Result<Option<Consistency>> {
        let (root, cache_time) = (&open(volume)?, pool.lag_of(volume));
        drop(lock);
        let files = LiveFiles { root, filesystem: None, is_decrypted: false, cache_time, sink };
        let is_whole = (0..TRIES).map(|_| files.read_checked()).find(|outcome| !matches!(outcome, Ok(false)));
        volume.unless_deleted(root, cache_time, is_whole.unwrap_or(Ok(false))).map(Consistency::of).map(Some)
    }

    fn send(&self, entry: &Entry, wire: &mut Wire) -> Result<()> {
        sync::send_tree(wire, &open(entry)?)
    }

    fn receive(&self, draft: &Entry, wire: &mut Wire, is_new: bool, care: Care) -> Result<()> {
        let (content, earlier) = (draft.content(), draft.folder.with_added_extension("earlier"));
        if is_new {
            files::remove(&earlier)?;
            return sync::receive_tree(wire, &open(draft)?, None, care);
        }
        // An interrupted pass leaves two trees, and the larger saves more.
        let used = |path| files::open_folder(path).and_then(|tree| tree::used_bytes(tree.as_fd())).ok();
        if files::exists(&earlier)? {
            files::remove(if used(&content) > used(&earlier) { &earlier } else { &content })?;
        }
        if files::exists(&content)? {
            files::rename(&content, &earlier)?;
        }
        self.create(draft)?;
        sync::receive_tree(wire, &open(draft)?, files::open_folder(&earlier).ok(), care)?;
        Ok(files::remove(&earlier)?)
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
