//! Snapshots that LINSTOR sends to an S3 bucket or to another LINSTOR cluster. One counts as taken once it has arrived.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::ids::{RemoteKind, SnapshotAddress};
use super::model::{self, Backup, Properties, ShippingState};
use super::remotes::REMOTES;
use super::snapshot_options::{ChainLimits, Shipping};
use super::{Address, Cluster, Error as LinstorError, ObjectName, poll, snapshots};
use crate::volume::{Error, Name, Result, Snapshot};

/// Well within the minute that the snapshotter sidecar gives a call.
const WAIT: Duration = Duration::from_secs(20);
/// LINSTOR chooses the name of a snapshot that goes to another cluster. Upstream's store of keys and values has it, as
/// `<resource>/<snapshot>`, under the name that was asked for.
const NAMES: [&str; 2] = ["key-value-store", "csi-backup-mapping"];

pub struct Shipment {
    pub given_name: Name,
    pub name: ObjectName,
    pub source: Address,
    pub how: Shipping,
}

pub enum Stage {
    /// The cluster has the snapshot under this name.
    Local(ObjectName),
    OnlyRemote(Box<Snapshot>),
}

impl Shipment {
    fn taken(&self) -> Error {
        Error::NameTaken { name: self.given_name.clone(), difference: "source or remote" }
    }

    fn address(&self, name: &ObjectName) -> SnapshotAddress {
        SnapshotAddress { source: Some(self.source.clone()), name: name.clone(), remote: Some(self.how.remote.clone()) }
    }

    fn transfer_of(&self, snapshot: &model::Snapshot) -> Option<ShippingState> {
        let upload = snapshot.upload_to(&self.how.remote.name);
        if snapshot.has_failed() { Some(ShippingState::Failed) } else { upload }
    }
}

impl Cluster {
    /// Starts the shipment, unless an earlier call has.
    pub async fn begin_shipment(&self, shipment: &Shipment) -> Result<Stage> {
        self.api.ensure_remote(&shipment.how).await?;
        match shipment.how.remote.kind {
            RemoteKind::S3 => self.begin_backup(shipment).await,
            RemoteKind::Linstor => self.begin_copy_to_cluster(shipment).await.map(Stage::Local),
        }
    }

    async fn begin_backup(&self, shipment: &Shipment) -> Result<Stage> {
        let Shipment { name, source, how, .. } = shipment;
        if let Some(earlier) = self.api.snapshots(None).await?.into_iter().find(|one| name.is(&one.name)) {
            let is_same = source.resource.is(&earlier.resource_name) && shipment.transfer_of(&earlier).is_some();
            return if is_same { Ok(Stage::Local(name.clone())) } else { Err(shipment.taken()) };
        }
        if let Some(earlier) = self.api.backups(&how.remote, None, Some(name)).await?.iter().find(|it| it.restorable) {
            let earlier = snapshots::describe_backup(&how.remote, earlier).filter(|it| it.source == source.id());
            return earlier.map(|it| Stage::OnlyRemote(it.into())).ok_or_else(|| shipment.taken());
        }
        self.check_alone_in_resource(source).await?;
        let incremental = match &how.chain {
            Some(limits) => may_grow(&self.api.backups(&how.remote, Some(&source.resource), None).await?, limits),
            None => false,
        };
        let request = json!({ "rsc_name": *source.resource, "snap_name": **name, "incremental": incremental });
        let outcome = self.api.post(&[REMOTES, &how.remote.name, "backups"], request).await;
        if let Err(LinstorError::Refused { .. }) = outcome {
            self.discard_named(&shipment.address(name)).await?;
        }
        Ok(outcome.map(|()| Stage::Local(name.clone()))?)
    }

    async fn begin_copy_to_cluster(&self, shipment: &Shipment) -> Result<ObjectName> {
        let Shipment { name, source, how, .. } = shipment;
        let resource = &source.resource;
        if let Some((its_resource, own)) = self.shipped_names().await?.get(&**name).and_then(|it| it.split_once('/')) {
            let own = ObjectName::parse(own).filter(|_| resource.is(its_resource)).ok_or_else(|| shipment.taken())?;
            if let Some(earlier) = self.find_snapshot(&shipment.address(&own)).await? {
                return shipment.transfer_of(&earlier).map(|_| own).ok_or_else(|| shipment.taken());
            }
        }
        self.check_alone_in_resource(source).await?;
        let request = json!({
            "src_rsc_name": **resource, "dst_rsc_name": format!("backup-{resource}"),
            "dst_stor_pool": how.target_pool, "download_only": true,
        });
        let made = self.api.post_making("Snapshot", &[REMOTES, &how.remote.name, "backups", "ship"], request).await?;
        let unnamed = || LinstorError::NoAnswer("the reply names no snapshot".into());
        let own = made.as_deref().and_then(ObjectName::parse).ok_or_else(unnamed)?;
        self.api.put(&NAMES, json!({ "override_props": { &**name: format!("{resource}/{own}") } })).await?;
        Ok(own)
    }

    /// Waits for a while. It changes nothing, so the volume need not be locked meanwhile.
    pub async fn await_shipment(&self, shipment: &Shipment, name: &ObjectName) -> Result<()> {
        let look = || self.api.snapshots(Some(&shipment.source.resource));
        let is_running = |all: &[model::Snapshot]| {
            all.iter().any(|one| name.is(&one.name) && shipment.transfer_of(one) == Some(ShippingState::Running))
        };
        if is_running(&poll(WAIT, look, |all| !is_running(all)).await?) {
            let remote = &shipment.how.remote.name;
            return Err(Error::StillShipping(format!("LINSTOR is sending the snapshot {name} to {remote}")));
        }
        Ok(())
    }

    /// Leaves nothing of a shipment that has failed, so that a retry starts afresh.
    pub async fn finish_shipment(&self, shipment: &Shipment, name: &ObjectName) -> Result<Snapshot> {
        let (address, Shipment { source, how, .. }) = (shipment.address(name), shipment);
        let local = self.find_snapshot(&address).await?;
        let sent = local.filter(|one| shipment.transfer_of(one) == Some(ShippingState::Done));
        let described = sent.map(|one| snapshots::describe(&one, Some(&how.remote))).unwrap_or_default();
        let arrived = described.into_iter().find(|one| one.source == source.id());
        if arrived.is_none() || how.deletes_local {
            self.discard_named(&address).await?;
            self.prune(&source.resource).await?;
        }
        let failed = || LinstorError::Failed(format!("sending the snapshot {name} to {}", how.remote.name));
        Ok(arrived.ok_or_else(failed)?)
    }

    /// Removes the note of the name that this snapshot was asked for by.
    pub async fn forget_shipped_name(&self, resource: &str, snapshot: &str) -> Result<()> {
        let names = self.shipped_names().await?.into_iter();
        let own: Vec<_> = names.filter(|(_, it)| *it == format!("{resource}/{snapshot}")).map(|(key, _)| key).collect();
        if !own.is_empty() {
            self.api.put(&NAMES, json!({ "delete_props": own })).await?;
        }
        Ok(())
    }

    async fn shipped_names(&self) -> Result<Properties> {
        #[derive(Deserialize)]
        struct Store {
            #[serde(default)]
            props: Properties,
        }
        let stores: Option<Vec<Store>> = self.api.find(&NAMES).await?;
        Ok(stores.into_iter().flatten().flat_map(|store| store.props).collect())
    }
}

/// Whether the chain that ends in the volume's newest backup may get another increment.
fn may_grow(backups: &[Backup], limits: &ChainLimits) -> bool {
    let newest = backups.iter().filter(|one| one.restorable).max_by_key(|one| one.created());
    let base = |one: &&Backup| backups.iter().find(|other| one.base() == Some(&other.id));
    let chain: Vec<_> = std::iter::successors(newest, base).take(backups.len()).collect();
    let age = chain.last().and_then(|full| full.created().elapsed().ok()).unwrap_or_default();
    limits.increments.is_none_or(|most| chain.len() <= most) && limits.age.is_none_or(|most| age < most)
}
