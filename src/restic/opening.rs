//! Opens a repository, and makes one where there is none.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use jiff::Zoned;
use rustic_core::repofile::{KeyFile, MasterKey};
use rustic_core::{ConfigOptions, Credentials, Id, KeyOptions, OpenStatus, RepositoryBackends, RepositoryOptions};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::Location;
use super::adapter::{Adapter, explain};
use super::cipher::Cipher;
use super::lock::Lock;
use super::packer::PACK_BYTES;
use super::storage::{Kind, id_of};
use crate::host::{self, machine};
use crate::http::Secret;
use crate::volume::{BackupError, Result};

/// The least that restic itself chooses. The library's own choice would take 128 MiB at each opening, and this 32.
const SCRYPT_LOG_N: u8 = 15;
const SCRYPT_R: u32 = 8;
const SCRYPT_P: u32 = 3;
/// A key that has had no configuration beside it for this long is left from a creation that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
const CREATION_TRIES: usize = 10;

/// The outcome of deriving a key, which is slow on purpose. The driver passes it from one worker to the next.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unlocked {
    /// Of the password and the repository's keys, so that a change of either shows at once.
    digest: Id,
    key: MasterKey,
}

impl fmt::Debug for Unlocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unlocked").finish_non_exhaustive()
    }
}

pub struct Opened {
    pub unlocked: Unlocked,
    pub adapter: Arc<Adapter>,
    pub cipher: Arc<Cipher>,
    pub rustic: rustic_core::Repository<OpenStatus>,
}

impl Opened {
    /// Another handle, since loading an index uses one up.
    pub fn reopen(&self) -> Result<rustic_core::Repository<OpenStatus>> {
        unopened(&self.adapter)?.open(&Credentials::Masterkey(self.rustic.key())).map_err(explain)
    }

    /// `None` if there is no repository, and none is to be made.
    pub fn at(
        location: &Location,
        adapter: Arc<Adapter>,
        password_file: &Path,
        may_create: bool,
        earlier: Option<Unlocked>,
    ) -> Result<Option<Self>> {
        let password = password(location, password_file)?;
        let mut tries = 0..CREATION_TRIES;
        let config = loop {
            if let Some(config) = adapter.storage.read(Kind::Config, &Id::default(), None)? {
                break config;
            }
            // Another process may have made it, and begun a backup, since the look above.
            let has_data = [Kind::Snapshot, Kind::Index].iter().map(|kind| adapter.storage.list(*kind));
            if has_data.collect::<Result<Vec<_>>>()?.iter().any(|files| !files.is_empty()) {
                let missing = || BackupError::Damaged("its file config is missing".into());
                break adapter.storage.read(Kind::Config, &Id::default(), None)?.ok_or_else(missing)?;
            }
            if !may_create {
                return Ok(None);
            }
            tries.next().ok_or_else(|| BackupError::Locked("another process that is making it".into()))?;
            try_to_create(&adapter, &password)?;
        };
        *adapter.config.lock() = Some(config);
        let keys: BTreeSet<_> = adapter.storage.list(Kind::Key)?.into_iter().map(|(id, _)| id).collect();
        let digest = id_of(&serde_json::to_vec(&(keys, password.expose_secret()))?);
        let known = earlier.filter(|it| it.digest == digest).map(|it| Credentials::Masterkey(it.key));
        let credentials = known.unwrap_or_else(|| Credentials::password(password.expose_secret()));
        let mut rustic = match unopened(&adapter)?.open(&credentials) {
            Err(error) if error.is_incorrect_password() => {
                return Err(BackupError::WrongPassword(location.to_string()).into());
            }
            other => other.map_err(explain)?,
        };
        // For a prune, which has several packs in memory at a time. The adapter keeps this change to itself.
        let sizes =
            ConfigOptions::default().set_datapack_size(ByteSize(PACK_BYTES as u64)).set_datapack_growfactor(0u32);
        rustic.apply_config(&sizes.set_treepack_growfactor(0u32)).map_err(explain)?;
        let unlocked = Unlocked { digest, key: rustic.key() };
        Ok(Some(Self { cipher: Cipher::of(&unlocked.key)?.into(), unlocked, adapter, rustic }))
    }

    pub fn id(&self) -> String {
        self.rustic.config().id.to_hex().to_string()
    }

    pub fn compresses(&self) -> bool {
        matches!(self.rustic.config().zstd(), Ok(Some(_)))
    }

    /// A worker takes one lock, and keeps it to its end.
    pub fn lock(&self, is_exclusive: bool, timeout: Duration) -> Result<()> {
        let new = || Lock::new(self.adapter.storage.clone(), self.cipher.clone(), is_exclusive);
        let lock = self.adapter.watch.lock.get_or_init(new);
        lock.check().or_else(|_| lock.take(timeout))
    }
}

/// Like restic, it drops a byte order mark and the white space at either end.
fn password(location: &Location, file: &Path) -> Result<SecretString> {
    let refused = |problem| BackupError::Refused { place: location.to_string(), problem };
    // The path is not shown, since the password itself may have been given in its place.
    let unreadable = |_: &Path, cause| {
        refused(format!("its password file cannot be read ({cause}); give --backup-password-file a file of UTF-8 text"))
    };
    let password = Secret::File(file.into()).read(unreadable)?;
    if password.expose_secret().is_empty() {
        return Err(refused(format!("its password file {file:?} is empty; put the repository's password in it, or for a new one a long random one")).into());
    }
    Ok(password)
}

fn unopened(adapter: &Arc<Adapter>) -> Result<rustic_core::Repository<()>> {
    let backends = RepositoryBackends::new(adapter.clone(), None);
    rustic_core::Repository::new(&RepositoryOptions::default().no_cache(true), &backends).map_err(explain)
}

/// Two that do this at once must not both write the configuration, since each has its own key. So each writes its key
/// first, and withdraws it unless it is the only one.
fn try_to_create(adapter: &Arc<Adapter>, password: &SecretString) -> Result<()> {
    let (storage, master) = (&adapter.storage, MasterKey::new());
    storage.create()?;
    let key = serde_json::to_vec(&key_file(&master, password)?)?;
    let own = id_of(&key);
    storage.write(Kind::Key, &own, key.into())?;
    let others: Vec<_> = storage.list(Kind::Key)?.into_iter().map(|(id, _)| id).filter(|id| *id != own).collect();
    let has_config = || Result::Ok(storage.read(Kind::Config, &Id::default(), None)?.is_some());
    if others.is_empty() && !has_config()? {
        let made =
            unopened(adapter)?.init(&Credentials::Masterkey(master), &KeyOptions::default(), &ConfigOptions::default());
        let config = made.map(|_| adapter.config.lock().clone().unwrap_or_default()).map_err(explain)?;
        return storage.write(Kind::Config, &Id::default(), config);
    }
    storage.remove(Kind::Key, &own)?;
    for id in others {
        let file = storage.read(Kind::Key, &id, None)?.and_then(|json| serde_json::from_slice::<KeyFile>(&json).ok());
        let age = file.and_then(|file| SystemTime::from(file.created?).elapsed().ok());
        if age.is_some_and(|age| age > ABANDONED_AFTER) && !has_config()? {
            storage.remove(Kind::Key, &id)?;
        }
    }
    thread::sleep(Duration::from_millis(fastrand::u64(100..1500)));
    Ok(())
}

fn key_file(master: &MasterKey, password: &SecretString) -> Result<KeyFile> {
    let (salt, mut key): ([u8; 64], _) = (host::random_bytes()?, [0; 64]);
    let derive = |cost| scrypt::scrypt(password.expose_secret().as_bytes(), &salt, &cost, &mut key).ok();
    let derived = scrypt::Params::new(SCRYPT_LOG_N, SCRYPT_R, SCRYPT_P).ok().and_then(derive);
    derived.ok_or_else(|| BackupError::WorkerFailed("it cannot derive a key".into()))?;
    Ok(KeyFile {
        hostname: Some(machine::host_name()),
        username: Some("stowage".into()),
        created: Some(Zoned::now()),
        kdf: "scrypt".into(),
        n: 1 << SCRYPT_LOG_N,
        r: SCRYPT_R,
        p: SCRYPT_P,
        data: Cipher::new(&key)?.seal(master)?.into(),
        salt: salt.into(),
    })
}
