//! A volume that is a folder in the pool, and is bind-mounted. Its size holds only where the pool's filesystem has
//! project quotas.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::source::{TRIES, keep_if_snapshot};
use super::{Entry, OPEN_TO_ALL, OpenPool, Properties, Record, Source, Store, VolumeOptions};
use crate::doctor::{Check, Finding};
use crate::host::mount::{Location, Mount, MountTable};
use crate::host::quota::Project;
use crate::host::space::Space;
use crate::host::tree::{self, Neighbours};
use crate::host::{Context, Progress, files};
use crate::node::LiveFiles;
use crate::pool::account::{Grant, Purpose};
use crate::pool::sync::{self, ReceiveOptions, Wire};
use crate::pool::{EntryKind, Key, Lock};
use crate::volume::{
    Access, Capability, Consistency, Directory, Error, Format, OpenVolume, Result, Sink, Size, Tearing, TransferError,
    VolumeType, WriteFn,
};

const CONTENT: &str = "data";
const QUOTAS: Check = Check("pool.quotas");

pub struct DirectoryStore;

impl Store for DirectoryStore {
    fn properties(&self) -> Properties {
        Properties {
            noun: "a directory",
            content_name: CONTENT,
            record_format: 1,
            kind: VolumeType::Directory,
            allows_many_nodes: true,
            always_reserves: false,
            copies_instantly: false,
        }
    }

    fn size_step(&self) -> Result<u64> {
        Ok(1)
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

    fn create(&self, _: &OpenPool, draft: &Entry) -> Result<()> {
        make(draft, new_project(draft)?)
    }

    fn copy(
        &self,
        pool: &OpenPool,
        Source { entry: source, lock, tearing, progress }: Source,
        draft: &Entry,
        _: Grant,
    ) -> Result<()> {
        let project = if draft.key.kind == EntryKind::Volumes { new_project(draft)? } else { None };
        let (from, _kept) = (open(source)?, keep_if_snapshot(source, lock));
        let bytes = source.measure_files(&from, pool.lag_of(source))?;
        let _grant = pool.grant(Size(if pool.has_reflinks() { 0 } else { bytes }), Purpose::Copy)?;
        for _ in 0..TRIES {
            files::remove(&draft.content())?;
            make(draft, project)?;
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
        enforce(draft, &root)?;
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

    fn receive(&self, draft: &Entry, wire: &mut Wire, is_new: bool, options: ReceiveOptions) -> Result<()> {
        let (content, earlier) = (draft.content(), draft.folder.with_added_extension("earlier"));
        if is_new {
            files::remove(&earlier)?;
            return sync::receive_tree(wire, &open(draft)?, None, options).and_then(|()| self.grow(draft));
        }
        // An interrupted pass leaves two trees, and the larger saves more.
        let used = |path| files::open_folder(path).and_then(|tree| tree::used_bytes(tree.as_fd())).ok();
        if files::exists(&earlier)? {
            files::remove(if used(&content) > used(&earlier) { &earlier } else { &content })?;
        }
        if files::exists(&content)? {
            files::rename(&content, &earlier)?;
        }
        // Files can be linked only within a project, which then holds both trees for a while.
        let earlier_tree = files::open_folder(&earlier).ok();
        let project = earlier_tree.as_ref().map_or_else(|| new_project(draft), |tree| Ok(Project::of(tree)))?;
        make(draft, project)?;
        lift_limit(&content);
        sync::receive_tree(wire, &open(draft)?, earlier_tree, options)?;
        files::remove(&earlier)?;
        self.grow(draft)
    }

    fn grow(&self, volume: &Entry) -> Result<()> {
        enforce(volume, &open(volume)?)
    }

    /// A filesystem shows a project's limit as its own size only while it enforces that.
    fn is_limited(&self, entry: &Entry) -> bool {
        let limit = open(entry).ok().and_then(|root| Project::of(&root)?.quota(&root)).map(|quota| quota.limit);
        let is_shown =
            |limit: u64| Space::at(&entry.content()).is_ok_and(|it| it.bytes.total <= limit.next_multiple_of(64 << 10));
        limit.is_some_and(|limit| limit > 0 && is_shown(limit))
    }

    fn examine(&self, pool: &OpenPool) -> Result<Vec<Finding>> {
        let how = match Mount::holding(pool.folder.as_fd())?.filesystem.as_str() {
            "xfs" => "unmount the pool's filesystem and mount it with the option prjquota",
            "ext4" => {
                "unmount the pool's filesystem, run `tune2fs -O project,quota` on it, and mount it with the option prjquota"
            }
            _ => "put the pool on xfs or ext4, mounted with the option prjquota",
        };
        Ok(vec![match Project::new_in(&pool.folder) {
            Err(error) => QUOTAS.skipped(format!("cannot tell: {error}")),
            Ok(Some(_)) => QUOTAS.ok("a project quota was seen to hold, so new directories keep to their size"),
            Ok(None) => QUOTAS.skipped(format!(
                "no project quota holds here, so a directory's size is not enforced; to change that, {how}"
            )),
        }])
    }

    fn destroy(&self, folder: &Path, progress: &Progress) -> Result<()> {
        lift_limit(&folder.join(CONTENT));
        Ok(files::remove_reporting(&folder.join(CONTENT), progress)?)
    }

    fn inspect(&self, _: &Entry, found: &Metadata) -> Result<Option<String>> {
        Ok((!found.is_dir()).then(|| format!("its {CONTENT} is the wrong kind of file")))
    }

    fn used(&self, entry: &Entry) -> Result<Size> {
        Ok(Size(tree::used_bytes(open(entry)?.as_fd())?))
    }

    fn open(&self, pool: &OpenPool, volume: Entry, _lock: Lock) -> Result<OpenVolume> {
        let (folder, size, cache_time) = (open(&volume)?, volume.record.size, pool.pool.cache_time());
        // An earlier release may have grown it. A pool that is full or read-only must still mount.
        if let Err(error) = enforce(&volume, &folder) {
            tracing::warn!(volume = volume.id, %error, "cannot bring a quota up to date");
        }
        Ok(OpenVolume::Directory(Directory { folder, size, is_foreign: false, cache_time, _lock }))
    }

    fn read(&self, entry: &Entry, format: Format) -> Result<Option<File>> {
        match format {
            Format::Files => open(entry).map(Some),
            Format::Image => Err(TransferError::NoImage.into()),
        }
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

pub fn is_mount_of(key: &Key, mount: &Mount) -> bool {
    mount.root.path().ends_with(key.path().join(CONTENT))
}

fn new_project(draft: &Entry) -> Result<Option<Project>> {
    Ok(Project::new_in(&files::open_folder(&draft.folder)?)?)
}

/// The limit comes later, since what is copied in may have outgrown its size.
fn make(draft: &Entry, project: Option<Project>) -> Result<()> {
    let path = draft.content();
    let made = fs::create_dir(&path).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)));
    made.doing(|| format!("create {path:?}"))?;
    project.map_or(Ok(()), |project| Ok(project.assign(&open(draft)?)?))
}

/// A volume that had outgrown its size where nothing enforced it gets no limit until it fits, or its workload would fail.
fn enforce(volume: &Entry, root: &File) -> Result<()> {
    let Some((project, quota)) = Project::of(root).and_then(|it| Some((it, it.quota(root)?))) else { return Ok(()) };
    let Size(size) = volume.record.size;
    if volume.key.kind == EntryKind::Volumes && quota.limit < size && (quota.limit > 0 || quota.used <= size) {
        project.set_limit(root, size)?;
    }
    Ok(())
}

fn lift_limit(content: &Path) {
    if let Ok(root) = files::open_folder(content) {
        let _ = Project::of(&root).map(|project| project.set_limit(&root, 0));
    }
}

fn open(entry: &Entry) -> Result<File> {
    Ok(files::open_folder(&entry.content())?)
}
