//! Keeps the nodes' operations on one volume apart, also on a filesystem whose locks do not reach other nodes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::Settings;
use crate::backend::pool::{self, Key, Lock};
use crate::host::lock::{self, Sharing};
use crate::host::{self, Context, files, mount};
use crate::volume::{NodeLabel, Result};

/// Lock files, for want of kernel locks.
pub const HELD: &str = "held";

pub struct Locks {
    settings: Arc<Settings>,
    /// Whether kernel locks work, and the mount that this was found out for.
    verdict: Mutex<Option<(u64, bool)>>,
    /// The name that tells this process's lock files from those of an earlier one on this node.
    process: Mutex<Option<String>>,
}

impl Locks {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, verdict: Mutex::default(), process: Mutex::default() }
    }

    pub fn kernel_locks_work(&self) -> Result<bool> {
        let pool = &self.settings.path;
        let mount = mount::id_holding(File::open(pool).doing(|| format!("open {pool:?}"))?.as_fd())?;
        let mut verdict = self.verdict.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, work)) = verdict.filter(|(tested, _)| *tested == mount) {
            return Ok(work);
        }
        let probe = pool.join(format!("locks-test-{}", host::random_name()?));
        let work = lock::reach_other_machines(&probe);
        let _ = fs::remove_file(&probe);
        Ok(verdict.insert((mount, work?)).1)
    }

    pub fn try_take(&self, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        if self.kernel_locks_work()? {
            pool::try_kernel_lock(&self.settings.path, key, sharing)
        } else {
            self.try_lock_file(key)
        }
    }

    /// A lock file outlives a holder that is killed. Only the holder's own node can tell that, and it takes the lock
    /// over; for a forgotten node, any may.
    fn try_lock_file(&self, key: &Key) -> Result<Option<Lock>> {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        let name = process.clone().map_or_else(host::random_name, Ok)?;
        let Settings { path: pool, node, serves_node, forgotten } = &*self.settings;
        let role = if *serves_node { "node" } else { "controller" };
        let signature = format!("{node} {role} {}", process.insert(name));
        files::make_private_folder(&pool.join(HELD))?;
        let path = pool.join(HELD).join(key.to_string());

        if let Some(holder) = files::read(&path)?.map(|text| String::from_utf8_lossy(&text).into_owned()) {
            let is_own_earlier = holder.starts_with(&format!("{node} {role} ")) && holder != signature;
            let is_forgotten =
                holder.split(' ').next().and_then(NodeLabel::parse).is_some_and(|it| forgotten.contains(&it));
            if !is_own_earlier && !is_forgotten {
                return Ok(None);
            }
            files::remove(&path)?;
        }
        let mut file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            other => other.doing(|| format!("create {path:?}"))?,
        };
        let held = LockFile(path.clone());
        file.write_all(signature.as_bytes()).doing(|| format!("write {path:?}"))?;
        Ok(Some(Box::new(held)))
    }
}

struct LockFile(PathBuf);

impl Drop for LockFile {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.0) {
            tracing::error!(file = ?self.0, %error, "cannot remove a lock file; restart stowage on this node");
        }
    }
}
