//! Brings back the volumes of a lost node, or of a whole cluster, from their backups.
//!
//! It keeps no record. A plan compares the repository with the volumes and claims that exist, so after any failure a
//! new plan has what is left to do.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Manager;
use super::subjects::without_old_copies;
use crate::pool::{EntryKind, Key};
use crate::restic::protocol::BackupList;
use crate::volume::{
    ALLOW_TORN, Backup, BackupError, BackupId, Capability, Error, NodeLabel, Placement, Requirements, Result, Topology,
    Volume, VolumeId, Workload,
};

/// A volume whose backups stopped this long before the others' is taken to have been deleted.
const STOPPED_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecoveryOrder {
    /// `None` for every volume that has backups and is missing.
    pub node: Option<NodeLabel>,
    /// Only these volumes, or these backups.
    pub only: Vec<String>,
    pub to: Option<NodeLabel>,
    pub allow_torn: bool,
}

/// The names of the fields are those of `--output json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct RecoveryPlan {
    pub items: Vec<Recovery>,
    /// Those that seem to have been deleted on purpose, and are left out unless they are named.
    pub deleted: Vec<String>,
    /// The node must first be forgotten, or if it answers, its pool.
    pub forgets_node: bool,
    pub forgets_pool: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recovery {
    /// The id that the orchestrator has, or had.
    pub lost: VolumeId,
    pub label: String,
    pub backup: Option<Backup>,
    /// The volume, if only its claim is missing.
    pub existing: Option<VolumeId>,
    pub to: Option<NodeLabel>,
    /// Why it is left out.
    pub problem: Option<String>,
}

/// What exists now.
struct Present {
    /// By their names.
    volumes: BTreeMap<String, Volume>,
    old_copies: Vec<Volume>,
    /// The ids that the orchestrator refers to, in lower case.
    claimed: Option<BTreeSet<String>>,
}

impl Present {
    fn is_claimed(&self, id: &VolumeId) -> bool {
        self.claimed.iter().any(|ids| ids.contains(&id.as_str().to_ascii_lowercase()))
    }
}

impl Manager {
    /// Changes nothing.
    pub async fn plan_recovery(&self, order: &RecoveryOrder) -> Result<RecoveryPlan> {
        let mut plan = self.empty_plan(order.node.as_ref()).await?;
        let BackupList { mut backups, damaged } = self.catalog().await?;
        if let Some(id) = damaged.first() {
            let problem = format!(
                "its snapshot {id} cannot be read, and may be a latest backup; `stowage backup delete {id}` gives it up"
            );
            return Err(BackupError::Damaged(problem).into());
        }
        backups.retain(|backup| backup.of.driver == self.driver);
        if backups.is_empty() {
            let (place, driver) = (self.repository()?.location.to_string(), self.driver.clone());
            return Err(BackupError::NoBackups { place, driver }.into());
        }
        let present = self.present(order.node.is_none()).await?;
        // A disk that has outlived its cluster is backed up with no claim, and only its earlier backups tell of one.
        let had_claim: BTreeSet<_> =
            backups.iter().filter(|it| it.of.claim.is_some()).map(|it| it.of.series.clone()).collect();
        let is_orphan =
            |it: &Backup| present.volumes.contains_key(&it.of.volume_name) && !present.is_claimed(&it.of.volume);
        backups.retain(|it| it.of.claim.is_some() || !had_claim.contains(&it.of.series) || !is_orphan(it));
        let (chosen, stopped) = (self.choose(&backups, &order.only)?, stopped(&backups, &present));
        let in_use = present.volumes.values().filter(|volume| present.is_claimed(&volume.id));
        let mut claims: BTreeSet<_> = in_use.filter_map(|volume| volume.description.claim.as_ref()).collect();
        for backup in &chosen {
            // Of several volumes that one claim has had, the latest comes first.
            let is_replaced = backup.of.claim.as_ref().is_some_and(|claim| !claims.insert(claim));
            let Some(item) = self.item(order, backup, &present).await? else { continue };
            let is_wanted = !order.only.is_empty() || present.is_claimed(&item.lost);
            // An orchestrator that has lost only a node still knows every claim that was not deleted.
            let has_lost_claim = order.node.is_some() && present.claimed.is_some() && backup.of.claim.is_some();
            if !is_wanted
                && (is_replaced
                    || has_lost_claim && item.existing.is_none()
                    || stopped.contains(&backup.of.series)
                    || self.was_deleted(order, backup).await)
            {
                plan.deleted.push(item.label);
            } else {
                plan.items.push(item);
            }
        }
        if let Some(node) = order.node.as_ref().filter(|_| order.only.is_empty()) {
            let unsaved = without_backup(node, &plan.items, &present);
            plan.items.extend(unsaved);
        }
        plan.items.sort_by(|one, other| one.label.cmp(&other.label));
        // A missing right must show before the node is given up.
        if let Some((orchestrator, item)) = self.orchestrator.as_ref().zip(plan.items.first()) {
            orchestrator.prepare_recovery(&item.lost, None).await?;
        }
        if self.kind.features().is_node_local {
            self.place(&mut plan.items, order, &present).await?;
        }
        Ok(plan)
    }

    async fn empty_plan(&self, node: Option<&NodeLabel>) -> Result<RecoveryPlan> {
        let mut plan =
            RecoveryPlan { items: Vec::new(), deleted: Vec::new(), forgets_node: false, forgets_pool: false };
        let Some(node) = node else { return Ok(plan) };
        let Some(members) = self.members.as_ref().filter(|_| self.kind.features().is_node_local) else {
            let kind = self.kind;
            return Err(Error::Unsupported(format!(
                "{kind} volumes are not lost with a node; for any that are missing, give --all"
            )));
        };
        let nodes = members.list().await?;
        match nodes.iter().find(|it| it.name.as_ref() == Some(node)) {
            Some(it) => {
                (plan.forgets_node, plan.forgets_pool) =
                    (!it.answers && !it.forgotten, it.answers && it.problem.is_some())
            }
            None => plan.forgets_node = nodes.iter().any(|it| it.name.is_none()),
        }
        Ok(plan)
    }

    async fn present(&self, must_be_complete: bool) -> Result<Present> {
        let mut all = self.inner.survey_volumes().await?;
        if let Some(gap) = all.gaps.pop().filter(|_| must_be_complete) {
            return Err(Error::Incomplete(gap.into()));
        }
        let (volumes, old_copies) = without_old_copies(all.items);
        let volumes =
            volumes.into_iter().filter_map(|volume| Some((volume.description.name.clone()?, volume))).collect();
        Ok(Present { volumes, old_copies, claimed: self.policies().await?.map(|all| all.into_keys().collect()) })
    }

    /// `None` if the volume needs nothing, or is not the node's.
    async fn item(&self, order: &RecoveryOrder, backup: &Backup, present: &Present) -> Result<Option<Recovery>> {
        // It may have moved to the node since its last backup.
        let key = Key::new(EntryKind::Volumes, &backup.of.volume_name.parse()?);
        let on_node = order.node.as_ref().map(|node| VolumeId::made(key.id(Some(node))));
        let lost = on_node.clone().filter(|id| present.is_claimed(id)).unwrap_or_else(|| backup.of.volume.clone());
        let existing = present.volumes.get(&backup.of.volume_name);
        let needs_claim = |volume: &Volume| {
            let is_restored =
                BackupId::in_origin(volume.origin.as_ref()).is_some() && self.series(volume) != backup.of.series;
            present.claimed.is_some() && !present.is_claimed(&volume.id) && (order.node.is_none() || is_restored)
        };
        if on_node.is_some_and(|id| id != lost) || existing.is_some_and(|volume| !needs_claim(volume)) {
            return Ok(None);
        }
        if existing.is_some() && !present.is_claimed(&lost) && self.recipe(backup.id.clone()).await?.claim.is_none() {
            return Ok(None);
        }
        // A later volume of the same name has the same id, and may be someone else's.
        let owner = if present.is_claimed(&lost) { self.claim(&lost).await?.and_then(|it| it.known_as) } else { None };
        let is_foreign = owner.as_ref().zip(backup.of.claim.as_ref()).is_some_and(|(now, then)| now != then);
        let problem = match (existing, backup) {
            (None, Backup { id, of, .. }) if is_foreign && !order.only.iter().any(|it| id.goes_by(it.trim())) => {
                Some(format!(
                    "the last backup under its name is of {}; if it is the same volume, give --only {id}",
                    of.label()
                ))
            }
            (None, Backup { torn: true, .. }) if !order.allow_torn => Some(
                "its last backup is torn; accept that with --allow-torn, or give an earlier backup to --only".into(),
            ),
            (None, Backup { decrypted: true, id, .. }) => Some(BackupError::Decrypted(id.clone()).to_string()),
            _ => None,
        };
        let (label, to) = (owner.unwrap_or_else(|| backup.of.label().into()), existing.and_then(Volume::node));
        Ok(Some(Recovery {
            lost,
            label,
            backup: Some(backup.clone()),
            existing: existing.map(|it| it.id.clone()),
            to,
            problem,
        }))
    }

    /// Until a node is forgotten, the other pools remember what it held.
    async fn was_deleted(&self, order: &RecoveryOrder, backup: &Backup) -> bool {
        let found = order.node.as_ref().zip(self.nodes.cluster.as_ref()).zip(Key::in_id(backup.of.volume.as_str()));
        let Some(((node, cluster), key)) = found else { return false };
        let survey = cluster.survey(&key).await;
        let mut catalogs =
            survey.catalogs().filter(|it| it.pool.node == *node && !survey.is_given_up(&it.pool)).peekable();
        let is_remembered = survey.catalogs().any(|it| it.pool.node == *node && it.is_complete && it.holds_data);
        is_remembered && catalogs.peek().is_some() && catalogs.all(|it| !it.has_it)
    }

    /// Volumes that a workload uses together go to one node. With no workload to ask, those that shared a node do.
    async fn place(&self, items: &mut [Recovery], order: &RecoveryOrder, present: &Present) -> Result<()> {
        let mut room = BTreeMap::new();
        for site in self.nodes.answering().await.0 {
            let requirements =
                Requirements { capabilities: vec![Capability::mount(None)], parameters: Default::default() };
            let capacity = self.inner.capacity(requirements, Some(Topology::of_node(&site.node))).await;
            room.extend(capacity.ok().map(|it| (site.node, it.available.0)));
        }
        let forgotten = self.members.as_ref().ok_or(Error::NoController)?.forgotten().await?;
        room.retain(|node, _| !forgotten.contains(node));
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        items
            .iter()
            .for_each(|item| by_node.entry(Key::node_in(item.lost.as_str())).or_default().push(item.lost.clone()));
        for (old_node, ids) in by_node {
            let (claimed, others): (Vec<_>, Vec<_>) = ids.into_iter().partition(|id| present.is_claimed(id));
            let mut groups = match self.orchestrator.as_ref().filter(|_| !claimed.is_empty()) {
                Some(orchestrator) => orchestrator.workloads(&claimed).await?,
                None => Vec::new(),
            };
            let alone = |volumes| Workload { volumes, ..Workload::default() };
            groups.extend(claimed.into_iter().map(|id| alone([id].into())));
            groups.push(alone(others.into_iter().collect()));
            for Workload { volumes, nodes, .. } in groups {
                let mut members: Vec<_> = items.iter_mut().filter(|item| volumes.contains(&item.lost)).collect();
                let is_member = |old: &&Volume| {
                    members
                        .iter()
                        .flat_map(|it| &it.backup)
                        .any(|it| old.description.name.as_ref() == Some(&it.of.volume_name))
                };
                let taken: Vec<_> = present.old_copies.iter().filter(is_member).filter_map(Volume::node).collect();
                let suits = |node: &&NodeLabel| {
                    nodes.as_ref().is_none_or(|nodes| nodes.contains(node)) && !taken.contains(node)
                };
                let settled = members.iter().find_map(|item| item.to.clone()).or(order.to.clone());
                let best =
                    room.keys().filter(suits).max_by_key(|node| (Some(*node) == old_node.as_ref(), room.get(*node)));
                let node = settled.or(best.cloned());
                for item in members.iter_mut().filter(|item| item.to.is_none() && item.problem.is_none()) {
                    let bytes = item.backup.as_ref().map_or(0, |backup| backup.of.size_bytes.0);
                    node.iter().for_each(|node| {
                        _ = room.entry(node.clone()).and_modify(|left| *left = left.saturating_sub(bytes))
                    });
                    item.problem =
                        node.is_none().then(|| "no node that is up can run its workload; name one with --to".into());
                    item.to = node.clone();
                }
            }
        }
        Ok(())
    }

    /// Restores one volume of a plan, and gives it to its claim. Safe to repeat.
    pub async fn recover(self: &Arc<Self>, Recovery { lost, backup, existing, to, .. }: Recovery) -> Result<Volume> {
        let backup = backup.ok_or(Error::Missing("backup"))?;
        let recipe = self.recipe(backup.id.clone()).await?;
        let (orchestrator, claim) = (self.orchestrator.as_ref(), recipe.claim.as_ref());
        // An encrypted disk is worth having back, and says at its mount what it lacks. A blank one is not.
        if let Some(claim) = claim.filter(|_| existing.is_none() && backup.format == crate::volume::Format::Files) {
            self.check_needs_no_secret(&backup, claim)?;
        }
        if let Some(orchestrator) = orchestrator {
            orchestrator.prepare_recovery(&lost, claim).await?;
        }
        let volume = match existing {
            Some(id) => self.inner.get(id).await?,
            None => {
                let placement =
                    Placement { requisite: to.iter().map(Topology::of_node).collect(), preferred: Vec::new() };
                let mut spec = self.spec_like(&backup.of.volume_name, &backup, &recipe, placement)?;
                // The plan has left it out unless this was accepted.
                spec.requirements.parameters.set(ALLOW_TORN, true);
                self.create(spec).await?
            }
        };
        if let Some(orchestrator) = orchestrator {
            orchestrator.recover(&lost, &volume, claim).await?;
        }
        self.inner.get(volume.id).await
    }

    /// One backup for each volume's name, the latest first.
    fn choose(&self, backups: &[Backup], only: &[String]) -> Result<Vec<Backup>> {
        let mut meant = if only.is_empty() { backups.to_vec() } else { Vec::new() };
        for named in only {
            meant.push(self.pick(backups.to_vec(), named)?);
        }
        meant.sort_by_key(|backup| Reverse(backup.recency()));
        let mut names = BTreeSet::new();
        meant.retain(|backup| names.insert(backup.of.volume_name.clone()));
        Ok(meant)
    }
}

/// The series whose backups had stopped well before the loss. The last backup from before the loss gives its time.
fn stopped(backups: &[Backup], present: &Present) -> BTreeSet<String> {
    let origins: BTreeSet<_> =
        present.volumes.values().filter_map(|it| BackupId::in_origin(it.origin.as_ref())).collect();
    let is_present =
        |backup: &Backup| present.volumes.get(&backup.of.volume_name).is_some_and(|it| it.id == backup.of.volume);
    let backups = backups.iter().filter(|backup| !backup.is_postdated());
    let before_loss = backups.clone().filter(|backup| !is_present(backup) || origins.contains(&backup.id));
    let Some(loss) = before_loss.map(|backup| backup.created).max() else { return BTreeSet::new() };
    let mut expected = BTreeMap::<_, Option<Timestamp>>::new();
    for backup in backups {
        let next = expected.entry(&backup.of.series).or_default();
        // A backup by hand shows that the volume was still there, and says nothing of a next one.
        *next = backup.of.next_due.or(next.filter(|next| *next > backup.created));
    }
    let has_stopped = |next: &Option<Timestamp>| {
        next.and_then(|next| next.checked_add(STOPPED_FOR).ok()).is_some_and(|end| end < loss)
    };
    expected.into_iter().filter(|(_, next)| has_stopped(next)).map(|(series, _)| series.clone()).collect()
}

/// The claims on the node that nothing can bring back.
fn without_backup(node: &NodeLabel, items: &[Recovery], present: &Present) -> Vec<Recovery> {
    let known = items.iter().map(|item| &item.lost).chain(present.volumes.values().map(|volume| &volume.id));
    let known: BTreeSet<_> = known.map(|id| id.as_str().to_ascii_lowercase()).collect();
    let is_on_node =
        |id: &&String| Key::node_in(id).is_some_and(|its| its.as_str().eq_ignore_ascii_case(node.as_str()));
    let unsaved = |id: &String| Recovery {
        lost: VolumeId::made(id.clone()),
        label: id.clone(),
        backup: None,
        existing: None,
        to: None,
        problem: Some("it has no backup; delete its claim to start empty".into()),
    };
    present.claimed.iter().flatten().filter(is_on_node).filter(|id| !known.contains(*id)).map(unsaved).collect()
}
