//! The files beside a device's data that mark its pending steps.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Entry, OPEN_TO_ALL, VolumeOptions};
use crate::host::filesystem::FormatOptions;
use crate::host::{Context, Owner, files};
use crate::pool::reserve;
use crate::volume::{Error, PendingStep, Result};

const STEPS: [(PendingStep, &str); 4] = [
    (PendingStep::Format, "pending-format"),
    (PendingStep::Owner, "pending-owner"),
    (PendingStep::Repair, "pending-repair"),
    (PendingStep::Identity, "pending-identity"),
];

impl Entry {
    pub(super) fn pool_path(&self) -> &Path {
        self.folder.ancestors().nth(2).unwrap_or(&self.folder)
    }

    pub(super) fn is_due(&self, step: PendingStep) -> Result<bool> {
        // A listing comes from a network filesystem's server. A stale mark could format an image that another node has
        // filled.
        let mark = self.mark(step);
        Ok(files::names_in(&self.folder)?.iter().any(|name| mark.ends_with(name)))
    }

    pub(super) fn set_due(&self, step: PendingStep, due: bool) -> Result<()> {
        let mark = self.mark(step);
        // A reserved volume must mount on a pool that others have filled.
        let pool = File::open(self.pool_path()).doing(|| "open the pool".into())?;
        reserve::spend_if_full(&pool, || Ok(if due { files::write(&mark, b"") } else { files::remove(&mark) }?))?;
        Ok(files::sync(&self.folder)?)
    }

    pub(super) fn take_steps_of(&self, source: &Entry) -> Result<()> {
        for (step, _) in STEPS {
            let is_due = source.is_due(step)?;
            if is_due != self.is_due(step)? {
                self.set_due(step, is_due)?;
            }
        }
        Ok(())
    }

    pub(super) fn set_owner_due(&self, options: &VolumeOptions, is_empty: bool) -> Result<()> {
        if is_empty || options.owner.is_given() { self.set_due(PendingStep::Owner, true) } else { Ok(()) }
    }

    /// For a reader of the whole device, who does not get the marks.
    pub(super) fn check_is_settled(&self) -> Result<()> {
        if self.is_due(PendingStep::Format)? || self.is_due(PendingStep::Repair)? {
            let reason = "a format or a resize of it was interrupted; mount it once, which finishes that".into();
            return Err(Error::Unsuitable { id: self.volume_id()?, reason });
        }
        Ok(())
    }

    pub(super) fn owner_of_new_root(&self) -> Owner {
        let owner = self.record.owner;
        if owner.is_given() { owner } else { Owner { mode: Some(OPEN_TO_ALL), ..Owner::default() } }
    }

    pub(super) fn format_options(&self) -> FormatOptions {
        self.record.format_options.as_deref().and_then(FormatOptions::parse).unwrap_or_default()
    }

    fn mark(&self, step: PendingStep) -> PathBuf {
        self.folder.join(STEPS.into_iter().find(|(other, _)| *other == step).map_or("", |(_, name)| name))
    }
}
