//! Copies that show an image as it was at one instant.

use std::fs::File;

use super::freeze::Freeze;
use crate::host::filesystem::FsType;
use crate::host::tree::{self, Method, Mirror};
use crate::host::{BlockDevice, Context};
use crate::pool::open::NEARLY_FULL;
use crate::pool::store::until_whole;
use crate::pool::{Entry, EntryKind, OpenPool};
use crate::volume::{PendingStep, Result, Tearing, ThinDisk};

impl OpenPool<'_> {
    pub(super) fn copy_image(&self, source: &Entry, draft: &Entry, tearing: Tearing) -> Result<()> {
        self.ensure_room(NEARLY_FULL)?;
        let (from, to) = (source.open_image()?, draft.create_image()?);
        tree::while_writing_back(&to, || self.fill_image(source, &from, &to, tearing))?;
        to.sync_all().doing(|| format!("sync the copy of {}", source.id))?;
        for step in [PendingStep::Format, PendingStep::Owner, PendingStep::Repair] {
            if source.is_due(step)? {
                draft.set_due(step, true)?;
            }
        }
        Ok(())
    }

    fn fill_image(&self, source: &Entry, from: &File, to: &File, tearing: Tearing) -> Result<()> {
        let copy = || Ok(tree::copy_file(from, to).map(drop)?);
        let copy_watching = |device| until_whole(source, tearing, || copy_raw(device, from, to));
        match &self.own_loop_device(&source.key)? {
            // A snapshot is never attached, and any number of restores may read it at once.
            None if source.key.kind == EntryKind::Snapshots => copy(),
            None => {
                let _sole = self.sole_user(source)?;
                copy()
            }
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
                        // Someone may have thawed it by hand. A clone of the whole file is consistent even then.
                        if mounted.device().changes()? == before { Ok(()) } else { copy() }
                    }
                    Freeze::Certain => copy(),
                    Freeze::ByOther => copy_watching(mounted.device()),
                })
            }
        }
    }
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
