//! All the pools of one node, as one. Each call goes to the pool that it concerns, and waits for no other.

mod controller;
mod listing;
mod node;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use controller::KeyState;

use super::extra::{ExtraPool, Membership};
use super::marker::MarkerCheck;
use super::{EntryKind, HANG, Key, Pool, Scope};
use crate::host::files;
use crate::host::lock::Sharing;
use crate::volume::{Error, Name, Parameters, PoolName, Result, VolumeSpec, uninterrupted};

/// How often a pool is looked for whose disk this node has never had.
const ABSENT_RETRY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Pools {
    /// The default pool. It also keeps what belongs to the node: its catalogs, its moves, and a pointer for each entry
    /// of the others.
    pub home: Pool,
    extras: Arc<[Pool]>,
}

impl Pools {
    pub fn alone(home: Pool) -> Self {
        Self { home, extras: Arc::default() }
    }

    /// `scope_at` gives the scope for an extra pool's folder.
    pub fn new(
        home: Pool,
        extras: &[ExtraPool],
        lasting_folder: &std::path::Path,
        scope_at: impl Fn(PathBuf) -> Arc<dyn Scope>,
    ) -> Self {
        let make = |extra: &ExtraPool| {
            let (path, stores) = (extra.path(home.path()), extra.stores());
            let (name, lasting_folder) = (extra.name.clone(), lasting_folder.into());
            let membership = Membership { name, home: home.clone(), stores, lasting_folder };
            home.sibling(MarkerCheck::new(path.clone(), home.node().clone(), scope_at(path), Some(membership)), stores)
        };
        Self { extras: extras.iter().map(make).collect(), home }
    }

    pub fn all(&self) -> impl Iterator<Item = &Pool> {
        [&self.home].into_iter().chain(self.extras.iter())
    }

    pub fn has_extras(&self) -> bool {
        !self.extras.is_empty()
    }

    pub(super) fn named(&self, name: &PoolName) -> Result<&Pool> {
        self.all().find(|pool| pool.name() == name).ok_or_else(|| {
            let names: Vec<_> = self.all().map(|pool| pool.name().as_str()).collect();
            let why =
                format!("its driver was not given one; use one of {}, or add it with --extra-pool", names.join(", "));
            Error::NoPool { node: self.home.node().clone(), pool: name.clone(), why }
        })
    }

    /// The pool that has the entry if any does, or else the default one. This blocks.
    pub(super) fn holder(&self, key: &Key) -> &Pool {
        if !self.has_extras() {
            return &self.home;
        }
        let has_it = |pool: &&Pool| pool.root().is_ok_and(|root| root.join(key.path()).exists());
        match self.home.root().map(|home| (home.pointer(key), home)) {
            // For a pool that is not served, the default one gives the error.
            Ok((Some(pointer), _)) => self.named(&pointer.in_pool).ok(),
            Ok((None, home)) if home.join(key.path()).exists() => None,
            // A default pool that has been started afresh has yet to get its pointers.
            Ok((None, home)) => self.extras.iter().filter(|pool| home.has_yet_to_note(pool)).find(has_it),
            Err(_) => self.extras.iter().find(has_it),
        }
        .unwrap_or(&self.home)
    }

    pub(super) fn holder_of(&self, id: &str) -> &Pool {
        Key::in_id(id).map_or(&self.home, |key| self.holder(&key))
    }

    /// Like [`Self::holder_of`], without blocking.
    pub async fn find(&self, id: impl ToString) -> Result<Pool> {
        if !self.has_extras() {
            return Ok(self.home.clone());
        }
        let (pools, id) = (self.clone(), id.to_string());
        uninterrupted((), move || Ok(pools.holder_of(&id).clone())).await
    }

    /// A shared pool refuses the parameter itself.
    fn asked_for(&self, parameters: &Parameters) -> Result<Option<PoolName>> {
        Ok(self.home.owner().map(|_| PoolName::take_from(&mut parameters.clone())).transpose()?.flatten())
    }

    /// The pool to make the volume in, or that an earlier call has made it in. A copy that names neither a pool nor a
    /// class stays beside its source.
    pub async fn pool_for(&self, spec: &VolumeSpec) -> Result<Pool> {
        let parameters = &spec.requirements.parameters;
        let asked = self.asked_for(parameters)?;
        if !self.has_extras() && asked.as_ref().is_none_or(PoolName::is_default) {
            return Ok(self.home.clone());
        }
        let source = spec.origin.clone().filter(|_| parameters.class().is_none());
        let (pools, name) = (self.clone(), spec.name.clone());
        uninterrupted((), move || {
            Ok(match (pools.owner_of_name(&name)?, asked) {
                (Some(owner), Some(asked)) if *owner.name() != asked => {
                    return Err(Error::NameTaken { name, difference: "pool" });
                }
                (Some(owner), _) => owner,
                (None, Some(asked)) => pools.named(&asked)?,
                (None, None) => source.map_or(&pools.home, |source| pools.holder_of(source.id())),
            }
            .clone())
        })
        .await
    }

    /// The pool that has the volume of this name, or is making it. A pointer that stands for nothing is removed.
    fn owner_of_name(&self, name: &Name) -> Result<Option<&Pool>> {
        let key = Key::new(EntryKind::Volumes, name);
        let holder = self.holder(&key);
        let root = holder.root()?;
        if root.holds(&key)? {
            return Ok(Some(holder));
        }
        if holder.home().is_some() {
            let Some(_lock) = root.lock_within(Duration::ZERO, &key, Sharing::Exclusive)? else {
                return Ok(Some(holder));
            };
            root.remove_pointer(&key)?;
        }
        Ok(files::exists(&root.join(key.path()))?.then_some(holder))
    }

    /// Only the default pool is waited for.
    pub fn recover(&self) -> Result<()> {
        let outcome = self.home.recover();
        for pool in self.extras.iter() {
            let (pools, pool) = (self.clone(), pool.clone());
            std::thread::spawn(move || {
                loop {
                    pools.recover_extra(&pool);
                    // Either pool may be started afresh.
                    let ids = || (pools.home.known_id(), pool.known_id());
                    let recovered = ids();
                    while ids() == recovered {
                        std::thread::sleep(HANG);
                    }
                }
            });
        }
        outcome
    }

    fn recover_extra(&self, pool: &Pool) {
        let recover = || {
            let root = pool.root()?;
            root.recover_stores()?;
            root.sweep()?;
            root.mend_pointers(|name| self.named(name).is_ok())?;
            root.sweep_incoming()
        };
        let mut told = String::new();
        while let Err(error) = recover() {
            let is_absent = matches!(error, Error::NoPool { .. });
            if std::mem::replace(&mut told, error.to_string()) != told {
                match is_absent {
                    true => tracing::info!(%error, "serving without an extra pool"),
                    false => tracing::error!(%error, "serving without an extra pool until this is put right"),
                }
            }
            std::thread::sleep(if is_absent { ABSENT_RETRY } else { HANG });
        }
    }
}
