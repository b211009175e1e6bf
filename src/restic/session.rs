//! Carries out a worker's requests, one after another.

use std::fs::File;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::adapter::{Adapter, Watch};
use super::cache::Cache;
use super::opening::Opened;
use super::protocol::*;
use super::reading::Reading;
use super::storage;
use super::storing::Draft;
use crate::host::descriptors;
use crate::volume::{BackupError, BackupId, Result};

pub struct Session {
    watch: Arc<Watch>,
    repository: Option<Opened>,
    draft: Option<Draft>,
}

impl Session {
    pub fn new(watch: Arc<Watch>) -> Self {
        Self { watch, repository: None, draft: None }
    }

    pub fn answer(&mut self, message: Message) -> Result<Box<RawValue>> {
        let out_of_turn = || BackupError::WorkerFailed("it was asked out of turn".into());
        let repository = self.repository.as_ref().ok_or_else(out_of_turn);
        Ok(match message {
            Message::Open(Open { location, password_file, may_create, has_cache, unlocked }) => {
                let cache = has_cache.then(next_file).transpose()?.map(Cache::new);
                let adapter = Adapter::new(storage::at(&location)?.into(), cache, self.watch.clone());
                self.repository = Opened::at(&location, adapter.into(), &password_file, may_create, unlocked)?;
                reply::<Open>(self.repository.as_ref().map(|it| (it.id(), it.unlocked.clone())))
            }
            Message::List => {
                let all = repository?.snapshots()?;
                let damaged = all.damaged.iter().map(|file| BackupId(file.to_hex().to_string())).collect();
                reply::<List>(BackupList {
                    backups: all.backups.into_iter().map(|stored| stored.backup).collect(),
                    damaged,
                })
            }
            Message::Describe(Describe(id)) => reply::<Describe>(repository?.backup(&id)?.backup),
            Message::ReadRecipe(ReadRecipe(id)) => {
                reply::<ReadRecipe>(Reading::of(repository?, &id)?.manifest()?.recipe)
            }
            Message::ListFiles(it) => reply::<ListFiles>(Reading::of(repository?, &it.id)?.list(&it.path)?),
            Message::Dump(it) => reply::<Dump>(Reading::of(repository?, &it.id)?.dump(&it.path, next_file()?)?),
            Message::Restore(it) => {
                reply::<Restore>(Reading::of(repository?, &it.id)?.restore(&next_file()?, it.neighbours)?)
            }
            Message::Begin(Begin { series }) => {
                let (draft, last_scheduled) = Draft::begin(repository?, &series)?;
                self.draft = Some(draft);
                reply::<Begin>(last_scheduled)
            }
            Message::Prepare => reply::<Prepare>(self.draft.as_mut().ok_or_else(out_of_turn)?.prepare(repository?)?),
            Message::Pass(Pass { format, instant, recipe }) => {
                let data = format.map(|format| next_file().map(|file| (format, file))).transpose()?;
                reply::<Pass>(self.draft.as_mut().ok_or_else(out_of_turn)?.pass(repository?, data, instant, *recipe)?)
            }
            Message::Commit(Commit(backup)) => {
                reply::<Commit>(self.draft.take().ok_or_else(out_of_turn)?.commit(repository?, *backup)?)
            }
            Message::Delete(Delete(ids)) => reply::<Delete>(repository?.delete(&ids)?),
            Message::Prune => reply::<Prune>(repository?.prune()?),
            Message::Check(Check(depth)) => reply::<Check>(repository?.check(depth)?),
        }?)
    }
}

/// The driver has made standard output the socket for files.
fn next_file() -> Result<File> {
    Ok(descriptors::receive(std::io::stdout())?)
}
