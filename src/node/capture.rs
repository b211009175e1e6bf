//! Reads a volume for a backup where it is, and holds up its writers as briefly as the node allows.
//!
//! A filesystem in use is read through a passing snapshot. Without one it is read as it runs, again while that gets
//! quicker, and last under a freeze, which then has only the latest changes to wait for.
//!
//! An encrypted disk is read from under its encryption, so that it is restored encrypted and no snapshot keeps its data
//! in the clear. Only one that is mounted with no mapping there is read as files.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::disk::{renew_identity_if_due, wait_until_free};
use super::{
    Freeze, Freezer, Node, Scratch, is_unwritten_during, prepare_snapshot, repair, snapshot_budget, writable_root,
};
use crate::host::device_mapper::{self, Mapping};
use crate::host::filesystem::{self, FsType};
use crate::host::loop_device::{LoopDevice, SECTOR_BYTES};
use crate::host::space::Space;
use crate::host::{BlockDevice, Context, block_device, files, tree};
use crate::volume::{
    AccessMode, BackupError, Capability, CaptureTarget, Disk, Error, Format, NodeContext, OpenVolume, PendingStep,
    Result, Sink, View, VolumeId, uninterrupted,
};

/// Writers never wait longer for a backup.
const LONGEST_FREEZE: Duration = Duration::from_secs(10);
/// A pass this short is not worth repeating before the freeze.
const SHORT_PASS: Duration = Duration::from_secs(1);

impl Node {
    /// Keeps the volume's lock, since a disk must not be detached under the read. A call that needs it interrupts.
    pub async fn capture(self: &Arc<Self>, target: CaptureTarget, scratch: Scratch, sink: Arc<dyn Sink>) -> Result<()> {
        let (node, progress, demand) = (self.clone(), sink.progress().clone(), self.demand_for(target.id.clone()));
        let guard = self.volumes.lock(&target.id).await?;
        let mut work = pin!(uninterrupted(guard, move || node.capture_disk(&target, &scratch, &*sink)));
        tokio::select! {
            outcome = &mut work => return outcome,
            () = demand => progress.cancel(),
        }
        work.await
    }

    fn capture_disk(&self, target: &CaptureTarget, scratch: &Scratch, sink: &dyn Sink) -> Result<()> {
        let (id, table) = (&target.id, self.namespace.mounts()?);
        let mounts = self.backend.mounts_of(id, &table);
        if mounts.is_empty() && target.attachment.is_none() {
            return Err(BackupError::NotMounted(id.clone()).into());
        }
        let context =
            NodeContext { publish_context: target.attachment.clone().unwrap_or_default(), ..Default::default() };
        let is_raw = target.is_raw || mounts.iter().any(|mount| mount.is_device_file());
        // Opening it for writing would keep readers on other nodes out, but an idle disk may have a journal to replay.
        let as_reader = Capability { mode: AccessMode::ClusterReaders, ..Capability::mount(None) };
        let open = |capability| self.backend.open_mounted(id, capability, &context);
        self.undo_holding(scratch)?;
        let opened = match mounts.is_empty() {
            true => open(None).or_else(|error| open(Some(&as_reader)).map_err(|_| error)),
            false => open(Some(&as_reader)).or_else(|_| open(None)),
        };
        let outcome = opened.and_then(|open| {
            let OpenVolume::Disk(disk) = &open else { return Err(Error::NotOffered("disks")) };
            let stored = disk.encrypted_device().unwrap_or(disk.device());
            scratch.note_devices(id, disk.device(), stored)?;
            Capture { node: self, id, disk: &**disk, stored, scratch, sink }.run(is_raw, !mounts.is_empty())
        });
        if let Err(error) = self.undo_holding(scratch) {
            tracing::error!(volume = %id, %error, "cannot check that a volume is not frozen; run fsfreeze -u on it");
        }
        if let Err(error) = self.backend.release(id) {
            tracing::error!(volume = %id, %error, "left a volume's device set up");
        }
        outcome
    }
}

struct Capture<'a> {
    node: &'a Node,
    id: &'a VolumeId,
    disk: &'a dyn Disk,
    /// The disk's device, or what lies under its encryption.
    stored: &'a BlockDevice,
    scratch: &'a Scratch,
    sink: &'a dyn Sink,
}

impl Capture<'_> {
    fn run(&self, is_raw: bool, is_mounted: bool) -> Result<()> {
        let (device, is_encrypted) = (self.disk.device(), self.disk.encrypted_device().is_some());
        let Some(kind) = FsType::detect(device.file())?.filter(|_| !is_raw) else {
            if !is_raw && (self.disk.is_due(PendingStep::Format)? || self.disk.is_blank()?) {
                return self.sink.pass(None);
            }
            return if self.through_snapshot(None)? { Ok(()) } else { self.whole_device() };
        };
        let root = match is_mounted || !wait_until_free(device)? {
            true => writable_root(device, &self.node.namespace)?,
            false => repair::ensure_room_to_replay(self.disk, kind).map(|()| None)?,
        };
        match &root {
            None if is_encrypted => self.whole_device(),
            None => renew_identity_if_due(self.disk)
                .and_then(|()| LiveFiles::read_only(device, kind, SystemTime::now(), self.sink)),
            Some(root) if self.through_snapshot(Some(root))? => Ok(()),
            Some(root) => {
                if is_encrypted {
                    tracing::warn!(
                        volume = %self.id,
                        "storing the files of an encrypted volume, which cannot be restored into an encrypted one; \
                         load the module dm_snapshot and restart its workload once"
                    );
                }
                let (filesystem, cache_time, sink) = (Some(kind), Duration::ZERO, self.sink);
                self.in_place(&LiveFiles { root, filesystem, is_decrypted: is_encrypted, cache_time, sink }, kind)
            }
        }
    }

    fn whole_device(&self) -> Result<()> {
        let read = || {
            self.stored.forget_cache()?;
            capture_copy(self.stored, true, SystemTime::now(), self.sink)
        };
        if is_unwritten_during(self.disk.device(), read)? { Ok(()) } else { Err(self.too_busy()) }
    }

    /// `root` is `None` for a raw device, whose filesystem, if it has one, is not stowage's to freeze. False if the disk
    /// has no mapping, or the kernel no snapshots.
    fn through_snapshot(&self, root: Option<&File>) -> Result<bool> {
        let (device, folder) = (self.disk.device(), self.scratch.note.as_deref().and_then(Path::parent));
        let Some((folder, base)) = folder.zip(device_mapper::under(self.stored.name())) else { return Ok(false) };
        let base = BlockDevice::open_read_only(&base)?;
        let Some(mapping) = Mapping::find(&base)? else { return Ok(false) };
        let store = snapshot_store(folder, self.stored, root)?;
        let Some(mut snapshot) = prepare_snapshot(&mapping, &base, &store)? else { return Ok(false) };
        let instant = SystemTime::now();
        match root {
            Some(_) => self.freezer(device).while_frozen(|| Ok(()), |_| Ok(snapshot.take()?))?,
            None => device.flush().and_then(|()| snapshot.take())?,
        }
        let is_raw = root.is_none() || self.disk.encrypted_device().is_some();
        let outcome = capture_copy(snapshot.device()?, is_raw, instant, self.sink);
        if snapshot.has_overflowed()? {
            Err(BackupError::Overflow(self.id.clone()).into())
        } else {
            outcome.map(|()| true)
        }
    }

    fn in_place(&self, files: &LiveFiles, kind: FsType) -> Result<()> {
        let mut previous = Duration::MAX;
        let took = loop {
            let start = Instant::now();
            if files.read_checked()? {
                return Ok(());
            }
            let took = start.elapsed();
            if took < SHORT_PASS || took > previous / 4 * 3 {
                break took;
            }
            previous = took;
        };
        if took < 2 * LONGEST_FREEZE && self.under_freeze(files, kind)? { Ok(()) } else { Err(self.too_busy()) }
    }

    /// Says whether the pass ended before the writers had to be let go.
    fn under_freeze(&self, files: &LiveFiles, kind: FsType) -> Result<bool> {
        let device = self.disk.device();
        // A freeze empties the journal into the image. Without room, ext4 fails and xfs waits for it.
        let journal = kind.replay_bytes(device)?;
        let ensure_room =
            || self.disk.thin().map_or(Ok(()), |thin| thin.ensure_room(journal, "be frozen for a backup"));
        ensure_room().and_then(|()| self.sink.prepare())?;
        thread::scope(|scope| {
            let ((reading, ended), mut pass, mut is_in_time) = (mpsc::channel::<()>(), None, false);
            self.freezer(device).while_frozen(ensure_room, |freeze| {
                let instant = SystemTime::now();
                pass = Some(scope.spawn(move || {
                    let _reading = reading;
                    if freeze == Freeze::Certain { files.read(instant).map(|()| true) } else { files.read_checked() }
                }));
                is_in_time = ended.recv_timeout(LONGEST_FREEZE) == Err(RecvTimeoutError::Disconnected);
                Ok(())
            })?;
            let join = |pass: thread::ScopedJoinHandle<_>| {
                pass.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            Ok(pass.map_or(Ok(false), join)? && is_in_time)
        })
    }

    fn freezer<'a>(&'a self, device: &'a BlockDevice) -> Freezer<'a> {
        // An empty mark counts as this node's, and no other node sees these.
        Freezer { device, namespace: &self.node.namespace, mark: &self.scratch.freeze_mark, node: "" }
    }

    fn too_busy(&self) -> Error {
        BackupError::TooBusy(self.id.clone()).into()
    }
}

/// It leaves a fifth of the folder's filesystem free, since a kubelet evicts pods below 15%.
fn snapshot_store(folder: &Path, device: &BlockDevice, root: Option<&File>) -> Result<LoopDevice> {
    let used = |root| Space::at(&files::path_through(root)).map(|space| space.bytes.used);
    let (here, data_bytes) = (Space::at(folder)?.bytes, root.map_or_else(|| device.size(), used)?);
    let budget = snapshot_budget(data_bytes, device.size()?, here.available.saturating_sub(here.total / 5));
    let sector_bytes = block_device::sector_bytes(device.name()).unwrap_or(SECTOR_BYTES);
    Ok(LoopDevice::for_snapshot(&File::open(folder).doing(|| format!("open {folder:?}"))?, budget.0, sector_bytes)?)
}

/// Passes on a device that shows the volume as it was at `instant`. Unless it is raw, it may be written to.
pub fn capture_copy(copy: &BlockDevice, is_raw: bool, instant: SystemTime, sink: &dyn Sink) -> Result<()> {
    let Some(kind) = FsType::detect(copy.file())?.filter(|_| !is_raw) else {
        let (format, data) = (Format::Image, copy.file());
        return sink.pass(Some(View { format, data, filesystem: None, instant, is_decrypted: false }));
    };
    filesystem::change_uuid(copy)?;
    LiveFiles::read_only(copy, kind, instant, sink)
}

/// Files that a workload may be writing to.
pub struct LiveFiles<'a> {
    pub root: &'a File,
    pub filesystem: Option<FsType>,
    pub is_decrypted: bool,
    /// How long another node's write may take to show on this one.
    pub cache_time: Duration,
    pub sink: &'a dyn Sink,
}

impl LiveFiles<'_> {
    /// Says whether nothing changed during the pass.
    pub fn read_checked(&self) -> Result<bool> {
        self.sink.prepare()?;
        let before = tree::fingerprint(self.root.as_fd())?;
        thread::sleep(tree::TIMESTAMP_GRAIN + self.cache_time);
        // A store into a mapped page moves the file's times only if the page is clean.
        let _ = files::sync_filesystem(self.root);
        self.read(SystemTime::now())?;
        thread::sleep(self.cache_time);
        Ok(tree::fingerprint(self.root.as_fd())? == before)
    }

    fn read(&self, instant: SystemTime) -> Result<()> {
        let Self { root: data, filesystem, is_decrypted, .. } = *self;
        self.sink.pass(Some(View { format: Format::Files, data, filesystem, instant, is_decrypted }))
    }

    fn read_only(device: &BlockDevice, kind: FsType, instant: SystemTime, sink: &dyn Sink) -> Result<()> {
        let root = &repair::mount_read_only(device, kind)?.open_root()?;
        LiveFiles { root, filesystem: Some(kind), is_decrypted: false, cache_time: Duration::ZERO, sink }.read(instant)
    }
}
