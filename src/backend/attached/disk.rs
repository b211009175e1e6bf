//! A disk that the backend attached to this node. A record of a pending step can be kept only on the disk itself.

use std::cell::Cell;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::host::device_mapper::{self, Mapping};
use crate::host::filesystem::{Allocation, FormatOptions, FsType, XfsCommand};
use crate::host::mount::Mount;
use crate::host::{self, BlockDevice, Context, Namespace, Owner, files, loop_device, luks, zeros};
use crate::volume::{Disk, PendingStep, Result, Size, VolumeId};

const MIB: u64 = 1 << 20;

/// The places where data is most likely, which are read first, and even on a new volume. The two ends hold the
/// signature of every known format, and ext4 and btrfs keep spare superblocks.
const START_BYTES: u64 = 64 * MIB;
const END_BYTES: u64 = 8 * MIB;
const SPARE_SUPERBLOCKS: [u64; 3] = [64 * MIB, 128 * MIB, 384 * MIB];
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 64 << 10;

/// The note that a format is under way lies this far from the end, clear of what mkfs wipes there.
const NOTE_DISTANCE: u64 = 4 * MIB;
const NOTE_BYTES: usize = 4096;

pub struct AttachedDisk {
    /// Lies over `raw`, so that a backup can take a passing snapshot.
    origin: Option<Mapping>,
    pub raw: BlockDevice,
    /// There is proof that the volume held nothing when it was opened, so it need not be read whole.
    pub is_new: Cell<bool>,
    pub xfs_command: Option<XfsCommand>,
    note: Vec<u8>,
    owner: Owner,
    format_options: FormatOptions,
}

impl AttachedDisk {
    pub fn new(raw: BlockDevice, id: &VolumeId, owner: Owner, format_options: FormatOptions) -> Result<Self> {
        // A mapping, or another node, writes past this device's cache.
        raw.forget_cache()?;
        let mut note = format!("stowage found volume {id} blank, and is formatting it\n").into_bytes();
        note.resize(NOTE_BYTES, 0);
        let is_new = Cell::new(false);
        Ok(Self { origin: None, raw, is_new, xfs_command: None, note, owner, format_options })
    }

    /// Takes up the disk's mapping. With `may_create`, a disk that nothing uses gets one, since none can be put under
    /// a workload later.
    pub fn map(&mut self, may_create: bool, namespace: &Namespace) -> Result<()> {
        let raw = &self.raw;
        // A raw device that is published is not held, and its writes would pass the mapping by.
        let is_published = || {
            let shows_it = |mount: &Mount| mount.shows_device(raw.name());
            host::Result::Ok(namespace.mounts_covering(shows_it)?.iter().any(shows_it))
        };
        self.origin = match Mapping::find(raw)? {
            Some(mapping) => mapping.reset(raw).map(|()| Some(mapping))?,
            None if may_create && raw.is_writable() && !raw.is_held_exclusively()? && !is_published()? => {
                let unmapped = |error: &_| tracing::debug!(%error, "using a disk without device-mapper");
                Mapping::create(raw, Allocation::Sparse).inspect_err(unmapped).ok()
            }
            None => None,
        };
        Ok(())
    }

    fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length.min(self.raw.size()?.saturating_sub(offset)) as usize];
        self.raw.file().read_exact_at(&mut bytes, offset).doing(|| format!("read {} at byte {offset}", self.raw))?;
        Ok(bytes)
    }

    fn note_offset(&self) -> Result<u64> {
        Ok(self.raw.size()?.saturating_sub(NOTE_DISTANCE) / 4096 * 4096)
    }

    fn has_note(&self) -> Result<bool> {
        self.raw.forget_cache()?;
        Ok(self.read(self.note_offset()?, NOTE_BYTES as u64)? == self.note)
    }

    fn write_note(&self, note: &[u8]) -> Result<()> {
        self.raw.file().write_all_at(note, self.note_offset()?).doing(|| format!("write to {}", self.raw))?;
        Ok(self.raw.flush()?)
    }
}

impl Disk for AttachedDisk {
    /// Has the same bytes as `raw`. Whatever is put on the disk must go through this.
    fn device(&self) -> &BlockDevice {
        self.origin.as_ref().map_or(&self.raw, Mapping::device)
    }

    fn keep_attached(&self) -> Result<()> {
        Ok(self.origin.iter().try_for_each(Mapping::pin)?)
    }

    fn filesystem(&self) -> Option<FsType> {
        None
    }

    fn format_options(&self) -> FormatOptions {
        self.format_options.clone()
    }

    fn xfs_command(&self) -> Option<&XfsCommand> {
        self.xfs_command.as_ref()
    }

    fn owner(&self) -> Owner {
        self.owner
    }

    fn allocation(&self) -> Allocation {
        Allocation::Sparse
    }

    fn refresh_size(&self) -> Result<()> {
        self.raw.rescan();
        Ok(self.origin.iter().try_for_each(|origin| origin.reset(&self.raw))?)
    }

    fn capacity(&self) -> Result<Size> {
        Ok(Size(self.raw.size()?))
    }

    fn is_blank_from(&self, start: u64) -> Result<bool> {
        self.device().flush()?;
        self.raw.forget_cache()?;
        let size = self.device().size()?.saturating_sub(start);
        let part = |offset: u64, length: u64| start + offset.min(size)..start + (offset + length).min(size);
        let ends = [part(0, START_BYTES), part(size.saturating_sub(END_BYTES), END_BYTES)];
        let spread = (0..SAMPLES).map(|sample| size / SAMPLES / 4096 * 4096 * sample).chain(SPARE_SUPERBLOCKS);
        let likely = ends.into_iter().chain(spread.map(|offset| part(offset, SAMPLE_BYTES)));
        if size == 0 || !zeros::cover(&self.raw, likely)? {
            return Ok(false);
        }
        if !self.is_new.get() {
            tracing::info!(device = %self.raw, size = %Size(size), "reading a whole disk to prove it blank");
            self.is_new.set(zeros::cover(&self.raw, [part(START_BYTES, size)])?);
        }
        Ok(self.is_new.get())
    }

    fn is_due(&self, step: PendingStep) -> Result<bool> {
        Ok(matches!(step, PendingStep::Format) && self.is_format_due_in(self.device())?)
    }

    /// Another driver may have used the disk since the note was left. Each mkfs writes its signature last, so a disk
    /// that has one is never formatted again, note or no note.
    fn is_format_due_in(&self, view: &BlockDevice) -> Result<bool> {
        if !self.has_note()? {
            return Ok(false);
        }
        let is_finished = FsType::detect(view.file())?.is_some() || luks::is_finished(view)?;
        if is_finished && !view.is_held_exclusively()? {
            self.set_due(PendingStep::Format, false)?;
        }
        Ok(!is_finished)
    }

    /// Only a format is noted. An interrupted resize leaves ext4 marked as damaged, which the next fsck sees.
    fn set_due(&self, step: PendingStep, due: bool) -> Result<()> {
        match step {
            PendingStep::Format if due => self.write_note(&self.note),
            // mkfs may have put something of its own there.
            PendingStep::Format if self.has_note()? => self.write_note(&[0; NOTE_BYTES]),
            PendingStep::Format | PendingStep::Owner | PendingStep::Repair | PendingStep::Identity => Ok(()),
        }
    }
}

/// Frees the read-only views of a disk's mapping, and then the mapping, where no mount uses them.
pub fn release_mapping(mapping: &str, namespace: &Namespace) -> Result<()> {
    let Some(base) = device_mapper::under(mapping) else { return Ok(()) };
    loop_device::release_unused_views(mapping, namespace)?;
    let shows_it = |mount: &Mount| mount.shows_device(mapping);
    if !namespace.mounts_covering(shows_it)?.iter().any(shows_it) {
        device_mapper::remove_once_closed(&base)?;
    }
    Ok(())
}

/// Whether a mount shows all of its disk, and not one folder of it.
pub fn is_whole(mount: &Mount) -> bool {
    mount.is_device_file() || mount.root.path() == Path::new("/")
}

/// See [`crate::volume::NodeBackend::rescue_path`].
pub fn rescue_path(lasting_folder: &Path, name: &str) -> Result<PathBuf> {
    let rescued = lasting_folder.join("rescued");
    files::make_private_folder(&rescued)?;
    Ok(rescued.join(format!("{name}-{}", host::random_name()?)))
}
