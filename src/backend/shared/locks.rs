//! Keeps the nodes' operations on one volume apart, also on a filesystem whose locks do not reach other nodes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Settings;
use crate::host::lock::{self, Sharing};
use crate::host::{self, Context, files, mount};
use crate::pool::{self, Key, Lock, forgotten, reserve};
use crate::volume::{Error, Mutex, NodeLabel, Result};

/// The folder of lock files, used where kernel locks do not work.
pub const HELD: &str = "held";
const DRAFT: &str = ".new";

pub struct Locks {
    settings: Arc<Settings>,
    /// Whether kernel locks work, and the mount that this was found out for.
    verdict: Mutex<Option<(u64, bool)>>,
    own: Arc<Own>,
}

/// The lock files of this process. Any other that bears its node and role is abandoned.
#[derive(Default)]
struct Own {
    live: Mutex<HashSet<String>>,
    /// Whether one could not be removed, as when the filesystem was away.
    has_leaked: AtomicBool,
}

impl Locks {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        Self { settings, verdict: Mutex::default(), own: Arc::default() }
    }

    pub fn kernel_locks_work(&self, pool: &File) -> Result<bool> {
        let mount = mount::id_holding(pool.as_fd())?;
        let mut verdict = self.verdict.lock();
        if let Some((_, work)) = verdict.filter(|(tested, _)| *tested == mount) {
            return Ok(work);
        }
        Ok(verdict.insert((mount, test_kernel_locks(pool)?)).1)
    }

    /// Once one node has had to use `held/`, all do, for they may have mounted the filesystem with different options.
    pub fn try_take(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        if !self.kernel_locks_work(pool)? {
            return self.try_lock_folder(pool, key);
        }
        let Some(kernel) = pool::try_kernel_lock(pool, key, sharing)? else { return Ok(None) };
        if !files::exists(&files::path_through(pool).join(HELD))? {
            return Ok(Some(kernel));
        }
        Ok(self.try_lock_folder(pool, key)?.map(|folder| Box::new((folder, kernel)) as Lock))
    }

    /// Ends the locks that a killed process left on this node, which no other node may take over.
    pub fn clear_abandoned(&self) -> Result<()> {
        let held = self.settings.path.join(HELD);
        for name in files::names_if_any(&held)?.iter().filter(|name| !name.ends_with(DRAFT)) {
            self.is_held(&held.join(name))?;
        }
        Ok(())
    }

    /// Ends the locks of a node that has stopped.
    pub fn end_all_of(&self, node: &NodeLabel) -> Result<()> {
        let (held, role) = (self.settings.path.join(HELD), format!("{node}@node@"));
        for folder in files::names_if_any(&held)?.iter().map(|name| held.join(name)) {
            for holder in files::names_if_any(&folder)?.iter().filter(|holder| holder.starts_with(&role)) {
                files::absent_as_none(end(&folder, holder)).doing(|| format!("clear {folder:?}"))?;
            }
        }
        Ok(())
    }

    /// The lock is `held/<key>/`, with one file in it that is named for the holder. A rename puts both there at once,
    /// and fails if a holder's file is there already.
    fn try_lock_folder(&self, pool: &File, key: &Key) -> Result<Option<Lock>> {
        // Any node may break a forgotten node's locks, so it takes none. It does need the marker's, to open the pool
        // for an undo.
        if *key != Key::of_marker() && forgotten::is_forgotten(&self.settings.path, &self.settings.node)? {
            return Err(Error::Forgotten(self.settings.node.clone()));
        }
        reserve::spend_if_full(pool, || self.try_move_in(pool, key))
    }

    fn try_move_in(&self, pool: &File, key: &Key) -> Result<Option<Lock>> {
        let pool = pool.try_clone().doing(|| "keep the pool open".into())?;
        let held = files::path_through(&pool).join(HELD);
        let folder = held.join(key.to_string());
        if self.is_held(&folder)? {
            return Ok(None);
        }
        let signature = self.role() + &host::random_name()?;
        let draft = held.join(host::random_name()? + DRAFT);
        files::make_private_folder(&held)?;
        files::make_private_folder(&draft)?;
        self.own.live.lock().insert(signature.clone());
        let moved = File::create_new(draft.join(&signature)).map(drop).and_then(|()| fs::rename(&draft, &folder));
        let Err(error) = moved else {
            return Ok(Some(Box::new(Held { folder, _pool: pool, signature, own: self.own.clone() })));
        };
        self.own.live.lock().remove(&signature);
        let _ = files::remove(&draft);
        let is_taken = matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists);
        if is_taken { Ok(None) } else { Ok(Err(error).doing(|| format!("take {folder:?}"))?) }
    }

    /// Whether a lock has been left behind since this was last asked.
    pub fn has_leaked(&self) -> bool {
        self.own.has_leaked.swap(false, Relaxed)
    }

    /// A lock outlives a holder that is killed. Only the holder's node can tell, so only it ends the lock. Any node may
    /// end a forgotten node's lock.
    fn is_held(&self, folder: &Path) -> Result<bool> {
        let role = self.role();
        for holder in files::names_if_any(folder)? {
            let node = holder.split('@').next().and_then(NodeLabel::parse);
            let is_forgotten = node.map_or(Ok(false), |node| forgotten::is_forgotten(&self.settings.path, &node))?;
            if !is_forgotten && (self.own.live.lock().contains(&holder) || !holder.starts_with(&role)) {
                return Ok(true);
            }
            files::absent_as_none(end(folder, &holder)).doing(|| format!("clear {folder:?}"))?;
        }
        Ok(false)
    }

    fn role(&self) -> String {
        format!("{}@{}@", self.settings.node, if self.settings.identity.is_some() { "node" } else { "controller" })
    }
}

/// A full pool has no room for a file to test on, so there the marker serves. Another node may be testing on it too.
fn test_kernel_locks(pool: &File) -> Result<bool> {
    let probe = files::path_through(pool).join(format!("locks-test-{}", host::random_name()?));
    let mut outcome = lock::reach_other_machines(&probe).map_err(Error::from);
    let _ = fs::remove_file(&probe);
    let marker = files::path_through(pool).join(crate::pool::MARKER);
    if outcome.as_ref().is_err_and(reserve::is_lack_of_space) && files::exists(&marker)? {
        host::wait_briefly(|| {
            outcome = lock::reach_other_machines(&marker).map_err(Error::from);
            Ok(outcome.is_ok())
        })?;
    }
    outcome
}

struct Held {
    /// This path is valid only while `_pool` is open.
    folder: PathBuf,
    _pool: File,
    signature: String,
    own: Arc<Own>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let outcome = end(&self.folder, &self.signature);
        self.own.live.lock().remove(&self.signature);
        if let Err(error) = outcome {
            tracing::warn!(lock = ?self.folder.file_name(), %error, "cannot end a lock now; will keep trying");
            self.own.has_leaked.store(true, Relaxed);
        }
    }
}

fn end(folder: &Path, holder: &str) -> std::io::Result<()> {
    fs::remove_file(folder.join(holder))?;
    // This fails, rightly, if the next holder has taken the lock.
    let _ = fs::remove_dir(folder);
    Ok(())
}
