//! The rules for a pool that several nodes use.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Settings;
use super::locks::{HELD, Locks};
use super::mount_records::{Exclusivity, MOUNT_RECORDS, MountRecords};
use super::presence::{self, Cards, Presence, Reply};
use crate::host::lock::Sharing;
use crate::host::mount::{self, Mount, MountTable};
use crate::host::{Context, Namespace, Watchdog, files, privileges};
use crate::pool::{Key, Lock, Pool, Scope, forgotten};
use crate::volume::{Absence, AccessMode, Error, NodeLabel, Result, VolumeId};

/// How long an unmount waits for the shared filesystem before it leaves its record for later.
const SETTLE_TIME: Duration = Duration::from_secs(6);

pub(super) struct AllNodes {
    pub settings: Arc<Settings>,
    pub records: MountRecords,
    pub locks: Locks,
    /// `None` in a process that mounts nothing. It treats no record as its own, so its node id matters little.
    pub presence: Option<Presence>,
    /// Whether this node may have records that no mount backs, or mounts with no record.
    pub is_unsettled: AtomicBool,
    watchdog: Watchdog,
}

impl AllNodes {
    pub fn pool(settings: Settings, namespace: Namespace) -> (Pool, Arc<Self>) {
        let settings = Arc::new(settings);
        let scope = Arc::new(Self {
            records: MountRecords(settings.clone()),
            locks: Locks::new(settings.clone()),
            presence: settings.identity.clone().map(|own| Presence::new(settings.node.clone(), own)),
            is_unsettled: true.into(),
            watchdog: Watchdog::default(),
            settings: settings.clone(),
        });
        (Pool::new(settings.path.clone(), settings.node.clone(), scope.clone(), namespace), scope)
    }

    /// An undo does not last while `--forget-nodes` still names the node.
    fn record_forgotten(&self, pool: &File) -> Result<()> {
        for node in &self.settings.to_forget {
            if !forgotten::is_forgotten(&self.settings.path, node)? {
                forgotten::set(pool, node, true)?;
            }
        }
        Ok(())
    }

    /// A pool made in a bare mount point would be this node's alone, and nobody would notice. So one is made unasked
    /// only where something has plainly been mounted for it.
    fn is_plainly_mounted(&self) -> Result<bool> {
        let Some(existing) = self.settings.path.ancestors().find(|path| path.exists()) else { return Ok(false) };
        let folder = File::open(existing).doing(|| format!("open {existing:?}"))?;
        let holder = Mount::holding(folder.as_fd())?;
        let real = existing.canonicalize().doing(|| format!("resolve {existing:?}"))?;
        let is_mount_point = existing == self.settings.path && mount::at(&real)?.is_some();
        // In a container any folder of the host is a mount point, the bare one too.
        // So is a folder that systemd has bound onto itself for a service.
        let is_bound_onto_itself = MountTable::own()?.covered_by(&holder).as_ref() == Some(&holder.root);
        let is_deliberate =
            holder.root.path() == Path::new("/") || !privileges::is_in_container() && !is_bound_onto_itself;
        Ok(holder.is_networked() || is_mount_point && is_deliberate)
    }
}

impl Scope for AllNodes {
    fn owner(&self) -> Option<&NodeLabel> {
        None
    }

    fn serves_node(&self) -> bool {
        self.presence.is_some()
    }

    fn expects_another_pool(&self, found: Option<&str>) -> Result<bool> {
        Ok(found.is_none() && !self.is_plainly_mounted()?)
    }

    fn on_open(&self, pool: &File, _: &str) -> Result<()> {
        self.record_forgotten(pool)?;
        // A node clears its locks later, once it knows that they are not another machine's.
        if !self.serves_node()
            && let Err(error) = self.locks.clear_abandoned()
        {
            tracing::warn!(%error, "cannot clear the locks that an earlier process left");
        }
        Ok(())
    }

    /// Two machines with one id would each take the other's mount records for stale ones of its own.
    fn check_node_id(&self, pool: &File) -> Result<()> {
        let has_mounts = || Ok(!self.records.keys_of(&self.settings.node)?.is_empty());
        self.presence.as_ref().map_or(Ok(()), |presence| presence.ensure(pool, has_mounts))
    }

    fn keeps_files_in(&self, name: &str) -> bool {
        [MOUNT_RECORDS, HELD].contains(&name) || name.starts_with(presence::PREFIX)
    }

    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        if *key != Key::of_marker() {
            self.check_node_id(pool)?;
            self.record_forgotten(pool)?;
        }
        self.locks.try_take(pool, key, sharing)
    }

    fn check_images_are_safe(&self) -> Result<()> {
        let pool = File::open(&self.settings.path).doing(|| format!("open {:?}", self.settings.path))?;
        if self.locks.kernel_locks_work(&pool)? { Ok(()) } else { Err(Error::NoLocks(self.settings.path.clone())) }
    }

    fn note_mount(&self, pool: &Pool, key: &Key, point: &Path, mode: AccessMode, for_writer: bool) -> Result<()> {
        let is_for_many = mode.spans_nodes()
            || pool.mode_for_many_nodes(key)?.is_some_and(|many| many == AccessMode::ClusterWriters || !for_writer);
        let is_mounted = |path: &Path| super::settle::is_mounted(pool, key, &pool.namespace.mounts()?, path);
        let exclusivity =
            if is_for_many { Exclusivity::Many } else { self.records.exclusivity_for_one_node(key, is_mounted)? };
        self.records.add(&pool.open_folder()?, key, point, exclusivity)
    }

    fn note_unmount(self: Arc<Self>, pool: &Pool, key: Key) -> Result<()> {
        let (scope, pool, id) = (self.clone(), pool.clone(), key.to_string());
        if !matches!(self.watchdog.run(SETTLE_TIME, move || scope.settle(&pool, &key))?, Some(Ok(()))) {
            tracing::warn!(volume = %id, "cannot remove this node's mount record now; will keep trying");
            self.is_unsettled.store(true, Relaxed);
        }
        Ok(())
    }

    fn takeover(&self, key: &Key) -> Result<Option<Error>> {
        self.records.takeover(key)
    }

    fn release_node(&self, pool: &Pool, node: &NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        let (folder, records) = (pool.open_folder()?, &self.records);
        let cards = Cards::of(&files::path_through(&folder), node);
        match cards.ask()? {
            Reply::Answered => return Err(Error::NotGone(node.clone())),
            Reply::Nobody if records.keys_of(node)?.is_empty() => return Ok(Vec::new()),
            Reply::Nobody => return Err(Error::CannotAsk(node.clone())),
            Reply::Silence(_) => {}
        }
        // The volumes' locks are not taken, as the node may have died with one.
        let mut released = Vec::new();
        for key in records.keys_of(node)? {
            if absence == Absence::Off || pool.allows_many_nodes(&key)? {
                records.remove_those_of(node, &key)?;
                released.push(key);
            }
        }
        self.locks.end_all_of(node)?;
        // Should the node have returned meanwhile, either of these makes it record its mounts again.
        if records.keys_of(node)?.is_empty() { cards.clear() } else { cards.ask().map(drop) }?;
        if !released.is_empty() {
            tracing::info!(%node, volumes = released.len(), "released the volumes of a stopped node");
        }
        released.iter().map(|key| key.to_string().parse()).collect()
    }

    fn conflicts(&self, pool: &File) -> Result<Option<Vec<Error>>> {
        if !self.serves_node() {
            return Ok(None);
        }
        if let Err(error) = self.check_node_id(pool) {
            return Ok(Some(vec![error]));
        }
        let keys = self.records.keys_of(&self.settings.node)?;
        keys.iter().filter_map(|key| self.records.takeover(key).transpose()).collect::<Result<_>>().map(Some)
    }

    fn use_elsewhere(&self, key: &Key) -> Result<Option<String>> {
        self.records.of_others(key)
    }
}
