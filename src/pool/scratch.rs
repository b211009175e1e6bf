//! How an entry enters and leaves the pool whole, by way of the folder `tmp`. The caller holds the key's lock.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::open::{RECORD, SCRATCH};
use super::restore::{REPLACED, WHOLE};
use super::store::{Store, Stores};
use super::{Entry, Key, OpenPool, Record, record, reserve};
use crate::host::lock::Sharing;
use crate::host::{self, Progress, files};
use crate::volume::{Error, Job, JobKind, Result};

/// A removal that takes longer goes on as a job.
const REMOVAL_TIME: Duration = Duration::from_secs(3);

impl OpenPool<'_> {
    /// Builds an entry out of sight and moves it to `folder`.
    ///
    /// `fill` and `finish` together must make the content durable. What `fill` leaves unsynced shares a journal commit
    /// with the record, which makes the later syncs cheap.
    pub fn build(
        &self,
        (key, folder): (&Key, PathBuf),
        (record, store): (Record, &'static dyn Store),
        fill: impl FnOnce(&Entry) -> Result<()>,
        finish: impl FnOnce(&Entry) -> Result<()>,
    ) -> Result<Entry> {
        reserve::refill(&self.folder);
        let draft =
            Entry { key: key.clone(), id: self.pool.id(key), folder: self.new_scratch(key, "")?, record, store };
        let is_new_entry = folder == self.join(key.path());
        let build = || -> Result<()> {
            self.clear_scratch(key)?;
            files::make_private_folder(&draft.folder)?;
            if is_new_entry {
                self.add_pointer(key, &draft.record)?;
            }
            fill(&draft)?;
            files::write(&draft.folder.join(RECORD), &record::encode(&draft.record)?)?;
            finish(&draft)?;
            files::sync(&draft.folder)?;
            files::rename(&draft.folder, &folder)?;
            Ok(files::sync_parent(&folder)?)
        };
        let undo =
            || self.clear_scratch(key).and_then(|()| if is_new_entry { self.remove_pointer(key) } else { Ok(()) });
        build().inspect_err(|_| warn_if_left(undo()))?;
        Ok(Entry { folder, ..draft })
    }

    /// The key with the place that its entry belongs in.
    pub fn place<'key>(&self, key: &'key Key) -> (&'key Key, PathBuf) {
        (key, self.join(key.path()))
    }

    /// Removes the entry durably before it deletes any data.
    pub fn discard(&self, key: &Key) -> Result<()> {
        let (folder, scratch) = (self.join(key.path()), self.new_scratch(key, "")?);
        self.clear_scratch(key)?;
        if !self.was_removed_elsewhere(&folder) && files::exists(&folder)? {
            match files::rename(&folder, &scratch).map_err(Error::from) {
                Err(error) if reserve::is_lack_of_space(&error) => remove_in_place(self.pool.stores, &folder)?,
                other => other?,
            }
        }
        // A retry syncs too, since the process that renamed may have died before it synced.
        files::sync_parent(&folder)?;
        self.destroy(key, &scratch)?;
        reserve::refill(&self.folder);
        self.remove_pointer(key)
    }

    /// Removes an entry's folder that lies out of sight, with any data that it names. One that is missing is no error.
    pub(super) fn remove_draft(&self, folder: &Path) -> Result<()> {
        destroy(self.pool.stores, folder, &Progress::default())
    }

    /// Removes what killed processes left half built or half deleted. It takes each lock itself.
    pub fn sweep(&self) -> Result<()> {
        for key in self.unfinished()? {
            if let Some(_lock) = self.lock_within(Duration::from_secs(1), &key, Sharing::Exclusive)? {
                files::sync_parent(&self.join(key.path()))?;
                warn_if_left(self.clear_scratch(&key));
            }
        }
        if self.pool.marker_check.has_content()? {
            reserve::refill(&self.folder);
        }
        Ok(())
    }

    pub(super) fn clear_scratch(&self, key: &Key) -> Result<()> {
        let names = files::names_in(&self.join(SCRATCH))?;
        names.iter().filter(|name| key_of_scratch(name).as_ref() == Some(key)).try_for_each(|name| {
            let folder = self.join(SCRATCH).join(name);
            if name.starts_with(WHOLE) {
                reserve::spend_if_full(&self.folder, || self.finish_restore(key, &folder))?;
            }
            self.destroy(key, &folder)
        })
    }

    fn destroy(&self, key: &Key, folder: &Path) -> Result<()> {
        let progress = Progress::for_at_most(REMOVAL_TIME);
        let stores = self.pool.stores;
        match destroy(stores, folder, &progress) {
            Err(_) if progress.is_cancelled() => {}
            outcome => return outcome,
        }
        // Under a key of its own, the rest is not in the way of a new entry with the old name.
        let rest_key = Key::random(key.kind)?;
        let rest = self.new_scratch(&rest_key, "")?;
        files::rename(folder, &rest)?;
        let job = Job::new(JobKind::Delete, &self.pool.id(key), String::new());
        let remove = move |progress: &Progress| warn_if_left(destroy(stores, &rest, progress));
        self.pool.jobs.remove_in_background(rest_key.to_string(), job, remove);
        Ok(())
    }

    /// No name is used twice. After another node has moved a draft into place, this node's cache may still lead from
    /// the draft's name to the same folder, now a live volume.
    pub(super) fn new_scratch(&self, key: &Key, prefix: &str) -> Result<PathBuf> {
        Ok(self.join(SCRATCH).join(format!("{prefix}{key}.{}", host::random_name()?)))
    }
}

/// A rename can need space where a removal does not. Without its record the entry is damaged, so after a kill it can be
/// deleted but not mounted.
fn remove_in_place(stores: Stores, folder: &Path) -> Result<()> {
    files::remove(&folder.join(RECORD))?;
    files::sync(folder)?;
    destroy(stores, folder, &Progress::default())
}

/// Every store is asked, since the folder may have no record.
fn destroy(stores: Stores, folder: &Path, progress: &Progress) -> Result<()> {
    for holder in [folder, &folder.join(REPLACED)] {
        if holder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            stores.all().try_for_each(|store| store.destroy(holder, progress))?;
        }
    }
    Ok(files::remove_reporting(folder, progress)?)
}

pub fn key_of_scratch(name: &str) -> Option<Key> {
    Key::parse_any(name.trim_start_matches(WHOLE).split('.').next()?)
}

fn warn_if_left(removal: Result<()>) {
    if let Err(error) = removal {
        tracing::warn!(%error, "left a temporary folder for the next start to remove");
    }
}
