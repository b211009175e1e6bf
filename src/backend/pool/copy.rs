//! Copies that show a volume as it was at one instant.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use super::entry::Entry;
use super::freeze::Freeze;
use super::record::Kind;
use super::root::{NEARLY_FULL, Root};
use crate::host::filesystem::FsType;
use crate::host::tree::{self, Method, Mirror};
use crate::host::{BlockDevice, Context, files};
use crate::volume::{Chore, Error, Result, ThinDisk};

const TRIES: usize = 3;

/// A FUSE client may keep attributes for a second, even when the kernel asks it afresh.
pub const CACHE_TIME: Duration = Duration::from_millis(1200);

/// What to do with a copy of something that cannot be frozen and was written to meanwhile.
#[derive(Clone, Copy, PartialEq)]
pub enum Tearing {
    Refuse,
    Allow,
}

impl Root<'_> {
    /// Durable on return. The caller holds the source's lock.
    pub fn copy(&self, source: &Entry, draft: &Entry, tearing: Tearing) -> Result<()> {
        match source.record.kind {
            Kind::Directory => {
                let lag = self.pool.scope().use_elsewhere(&source.key)?.map_or(Duration::ZERO, |_| CACHE_TIME);
                until_whole(source, tearing, || copy_directory(source, draft, lag))
            }
            Kind::Image => self.copy_image(source, draft, tearing),
        }
    }

    fn copy_image(&self, source: &Entry, draft: &Entry, tearing: Tearing) -> Result<()> {
        self.ensure_room(NEARLY_FULL)?;
        let (from, to) = (source.open_image()?, draft.create_image()?);
        tree::while_writing_back(&to, || self.fill_image(source, &from, &to, tearing))?;
        to.sync_all().doing(|| format!("sync the copy of {}", source.id))?;
        for chore in [Chore::Format, Chore::Owner, Chore::Repair] {
            if source.is_due(chore)? {
                draft.set_due(chore, true)?;
            }
        }
        Ok(())
    }

    fn fill_image(&self, source: &Entry, from: &File, to: &File, tearing: Tearing) -> Result<()> {
        let copy = || Ok(tree::copy_file(from, to).map(drop)?);
        let copy_watching = |device| until_whole(source, tearing, || copy_raw(device, from, to));
        match &self.own_loop_device(&source.key)? {
            None => self.while_unattached(source, copy),
            Some(raw) if raw.is_pinned()? => copy_watching(raw.device()),
            Some(mounted) => {
                // A freeze empties the journal into the image. Without room, ext4 fails and xfs waits for it.
                let kind = FsType::detect(mounted.device().file())?;
                let journal = kind.map_or(Ok(0), |kind| kind.replay_bytes(mounted.device()))?;
                let ensure_room = || source.ensure_room(journal, "be frozen for a copy");
                ensure_room()?;
                let mirror = Mirror::new(from, to);
                let catch_up = || Ok(mirror.iter().try_for_each(Mirror::catch_up)?);
                // The flush ahead of the freeze takes room too.
                let prepare = || catch_up().and_then(|()| ensure_room());
                self.while_frozen(&source.key, mounted.device(), prepare, |freeze| match freeze {
                    Freeze::Certain if mirror.is_some() => {
                        let before = mounted.device().changes()?;
                        catch_up()?;
                        // Someone may have thawed it by hand. A clone of the whole file is of one instant even so.
                        if mounted.device().changes()? == before { Ok(()) } else { copy() }
                    }
                    Freeze::Certain => copy(),
                    Freeze::Borrowed => copy_watching(mounted.device()),
                })
            }
        }
    }
}

/// `attempt` says whether the source stood still while it copied.
fn until_whole(source: &Entry, tearing: Tearing, mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
    for _ in 0..TRIES {
        if attempt()? || tearing == Tearing::Allow {
            return Ok(());
        }
    }
    Err(Error::KeptChanging(source.volume_id()?))
}

/// `lag` is how long a write may take to show on this node.
fn copy_directory(source: &Entry, draft: &Entry, lag: Duration) -> Result<bool> {
    files::remove(&draft.content())?;
    files::make_private_folder(&draft.content())?;
    let (from, to) = (files::open_folder(&source.content())?, files::open_folder(&draft.content())?);
    let copied = tree::copy(from.as_fd(), to.as_fd())?;
    std::thread::sleep(lag);
    Ok(copied == tree::fingerprint(from.as_fd())?)
}

fn copy_raw(device: &BlockDevice, from: &File, to: &File) -> Result<bool> {
    device.flush()?;
    let before = device.changes()?;
    if tree::copy_file(from, to)? == Method::Reflink {
        return Ok(true);
    }
    // A write is counted when it completes, so one that is under way must be waited for.
    device.flush()?;
    Ok(device.changes()? == before)
}
