//! Fetching a snapshot from S3 to restore it. It lands, with the backups that it builds on, in a definition that
//! belongs to the one new volume and is deleted after the restore.

use serde::Deserialize;
use serde_json::json;

use super::ids::{Remote, SnapshotAddress};
use super::model::{Backup, ShippingState, Snapshot, VolumeDefinition};
use super::remotes::REMOTES;
use super::{COPY_TIMEOUT, Cluster, CreateRequest, DEFINITIONS, Error, ObjectName, UPSTREAM_NAME, code, poll};
use crate::volume::{self, Result, SnapshotId};

const PREFIX: &str = "stowage-s3";

fn definition_for(target: &ObjectName) -> ObjectName {
    ObjectName::hashed(PREFIX, UPSTREAM_NAME, &target.to_lowercase())
}

pub fn is_download(resource: &str) -> bool {
    ObjectName::is_hashed(PREFIX, resource)
}

/// What LINSTOR knows of a backup's disks.
#[derive(Deserialize)]
struct Contents {
    #[serde(default)]
    storpools: Vec<Pool>,
}

#[derive(Deserialize)]
struct Pool {
    name: String,
}

impl Cluster {
    /// The snapshot that the request restores. It is fetched first if the cluster has no copy.
    pub async fn snapshot_for(&self, request: &CreateRequest, id: &SnapshotId) -> Result<(Snapshot, VolumeDefinition)> {
        let (address, holder) = (SnapshotAddress::of(id)?, definition_for(&request.resource));
        if !address.may_be_in_s3() || self.find_snapshot(&address).await?.is_some() {
            return self.ready_snapshot(id).await;
        }
        let (look, missing) = (|| self.api.snapshots(Some(&holder)), || volume::Error::NoSnapshot(id.clone()));
        if !look().await?.iter().any(|one| address.name.is(&one.name)) {
            let (remote, backup) = self.api.find_backup(&address).await?.ok_or_else(missing)?;
            self.begin_download(request, &remote, &backup).await?;
        }
        let any = |all: &[Snapshot], state| all.iter().any(|one| one.download() == Some(state));
        let has_failed = |all: &[Snapshot]| any(all, ShippingState::Failed) || all.iter().any(Snapshot::has_failed);
        let has_ended = |all: &[Snapshot]| has_failed(all) || !any(all, ShippingState::Running);
        let all = poll(COPY_TIMEOUT, look, |all| has_ended(all)).await?;
        if !has_ended(&all) {
            return Err(Error::StillRunning(format!("fetching {id}")).into());
        }
        let own = all.into_iter().find(|one| address.name.is(&one.name) && one.is_ready());
        let own = own.ok_or_else(|| Error::Failed(format!("fetching {id}")))?;
        let volume = own.volume(address.number()).ok_or_else(missing)?;
        Ok((own, volume))
    }

    /// Takes the best node that has room, in the backup's own pool or else in one that the class names.
    async fn begin_download(&self, request: &CreateRequest, remote: &Remote, backup: &Backup) -> Result<()> {
        let path = |step| [REMOTES, &remote.name, "backups", step];
        let contents: Contents = self.api.ask(&path("info"), json!({ "last_backup": backup.id })).await?;
        let old = contents.storpools.first().map_or("", |pool| &pool.name);
        let (rules, mut pools) = (request.options.group.preview(&self.api).await?, self.api.storage_pools().await?);
        pools.retain(|pool| rules.allows(pool));
        pools.sort_by_key(|pool| !pool.storage_pool_name.eq_ignore_ascii_case(old));
        let nodes = self.by_preference(request).await?;
        let mut outcome = Err(Error::NoPlace);
        let places = nodes.iter().flat_map(|node| pools.iter().filter(move |pool| pool.node_name == *node));
        for pool in places.collect::<Vec<_>>() {
            let order = json!({
                "last_backup": backup.id, "target_rsc_name": *definition_for(&request.resource), "download_only": true,
                "node_name": pool.node_name, "stor_pool_map": { old: pool.storage_pool_name },
            });
            outcome = self.api.post(&path("restore"), order).await;
            match &outcome {
                Err(error) if error.has_code(code::IN_USE) => {
                    return Err(Error::StillRunning(format!("fetching {} for another volume", backup.id)).into());
                }
                Err(Error::Refused { .. }) => self.discard_download(&request.resource).await,
                _ => break,
            }
        }
        Ok(outcome?)
    }

    /// ZFS may keep a snapshot for as long as a volume that was restored from it. Deleting that volume tries again.
    pub async fn discard_download(&self, target: &ObjectName) {
        let holder = definition_for(target);
        let discard = async {
            if self.api.definition(&holder).await?.is_some() {
                for snapshot in self.api.snapshots(Some(&holder)).await? {
                    self.discard(&snapshot).await?;
                }
                self.api.delete(&[DEFINITIONS, &holder], &[]).await?;
            }
            Result::Ok(())
        };
        if let Err(error) = discard.await {
            tracing::warn!(%error, definition = %holder, "cannot delete the snapshots that were fetched for a restore");
        }
    }
}
