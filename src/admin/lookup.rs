//! Finds a volume, a snapshot or a backup by what a person calls it.

use super::{Admin, Inventory, References, SnapshotInfo, VolumeInfo};
use crate::volume::{Backup, BackupId, Error, ErrorKind, Reference, Referent, Result, uninterrupted};

impl Admin {
    /// `named` is an id, a name, or a claim or Nomad volume with or without its namespace.
    pub async fn find_volume(&self, named: &str, measure: bool) -> Result<VolumeInfo> {
        let (controller, named) = (self.backend.controller()?, named.trim());
        let references = &self.references_in_sight(Referent::Volumes).await;
        let volume = match self.found(named, async { controller.get(named.parse()?).await }).await? {
            Some(volume) => volume,
            None => {
                let mut all = self.list_volumes(false, references).await?;
                // An old copy goes only by its id.
                all.items.retain(|one| !one.superseded);
                let names = |one: &VolumeInfo| {
                    let claims = references.to(one.id.as_str()).iter().filter_map(|it| it.known_as.as_ref());
                    names(&one.name, claims.chain(one.claim.as_ref().filter(|_| !one.displaced)))
                };
                let picked = all.pick("volume", named, names, |one| one.id.to_string());
                controller.get(or_referred_to(picked, named, references)?.parse()?).await?
            }
        };
        let mut info = self.describe(volume, measure).await;
        references.name_volumes(std::slice::from_mut(&mut info));
        if let Some(node) = self.nfs.agent.clone() {
            let id = info.id.clone();
            info.mounts = Some(uninterrupted((), move || node.mount_points(&id)).await?);
        }
        Ok(info)
    }

    /// `named` is an id, a name, or a VolumeSnapshot with or without its namespace.
    pub async fn find_snapshot(&self, named: &str) -> Result<SnapshotInfo> {
        let (controller, named) = (self.backend.controller()?, named.trim());
        let references = &self.references_in_sight(Referent::Snapshots).await;
        let snapshot = match self.found(named, async { controller.get_snapshot(named.parse()?).await }).await? {
            Some(snapshot) => snapshot,
            None => {
                let all = self.list_snapshots(references).await?;
                let picked = all.pick("snapshot", named, |one| names(&one.name, &one.known_as), |it| it.id.to_string());
                controller.get_snapshot(or_referred_to(picked, named, references)?.parse()?).await?
            }
        };
        Ok(references.name_snapshot(snapshot.into()))
    }

    /// `named` is a backup's id, a volume for its latest, or a VolumeSnapshot that is a backup.
    pub(super) async fn find_backup(&self, named: &str) -> Result<Backup> {
        let manager = self.backups.manager()?;
        let miss = match manager.find(named).await {
            Err(miss @ Error::NoneNamed { .. }) => miss,
            found => return found,
        };
        let references = self.references_in_sight(Referent::Snapshots).await;
        manager.find(&references.id_of(named.trim()).and_then(BackupId::in_snapshot_id).ok_or(miss)?.0).await
    }

    /// Gives `None` if `id` is malformed, or if nothing has that id.
    async fn found<T>(&self, id: &str, lookup: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let error = match lookup.await {
            Err(error @ Error::WentWithNode(_)) => return Err(error),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => return Ok(None),
            Err(error) => error,
            Ok(found) => return Ok(Some(found)),
        };
        match self.backend.members.as_ref().zip(self.backend.controller()?.node_of(id)) {
            Some((members, node)) if members.forgotten().await.is_ok_and(|all| all.contains(&node)) => {
                Err(Error::WentWithNode(node))
            }
            _ => Err(error),
        }
    }
}

fn names<'a>(name: &Option<String>, known_as: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let both = |full: &'a String| [Some(full.as_str()), Reference::short_name(full)];
    name.iter().cloned().chain(known_as.into_iter().flat_map(both).flatten().map(String::from)).collect()
}

/// The orchestrator knows the id of what is in no list. While a node is down, only a name with its namespace is sure.
fn or_referred_to(picked: Result<String>, named: &str, references: &References) -> Result<String> {
    match (picked, references.id_of(named)) {
        (Err(Error::NoneNamed { .. }), Some(id)) => Ok(id.into()),
        (Err(Error::NameUncertain { .. }), Some(id)) if named.contains('/') => Ok(id.into()),
        (picked, _) => picked,
    }
}

impl<T> Inventory<T> {
    /// The id of the one item that goes by this name. Letter case counts only where it tells two apart.
    fn pick(
        self,
        what: &'static str,
        named: &str,
        names: impl Fn(&T) -> Vec<String>,
        id: impl Fn(&T) -> String,
    ) -> Result<String> {
        let goes_by =
            |item: &T, is_same: fn(&str, &str) -> bool| names(item).iter().any(|name| is_same(name.trim(), named));
        let (exact, others): (Vec<_>, Vec<_>) = self.items.into_iter().partition(|item| goes_by(item, str::eq));
        let loose = || others.into_iter().filter(|item| goes_by(item, str::eq_ignore_ascii_case)).collect();
        let mut matches: Vec<_> = if exact.is_empty() { loose() } else { exact };
        let named = named.to_owned();
        if matches.len() > 1 {
            return Err(Error::Ambiguous { what, named, ids: matches.iter().map(id).collect::<Vec<_>>().join(", ") });
        }
        // A node that is down may hold an item of this name, so neither a match nor a miss is certain.
        match (matches.pop(), self.gaps.into_iter().next()) {
            (Some(item), None) => Ok(id(&item)),
            (None, None) => Err(Error::NoneNamed { what, named }),
            (_, Some(gap)) => Err(Error::NameUncertain { named, gap }),
        }
    }
}
