//! Taking, finding and deleting snapshots. LINSTOR pauses DRBD's I/O while each replica takes its own.

use serde_json::json;

use super::ids::{Address, ObjectName, Remote, RemoteKind, SnapshotAddress};
use super::model::{self, Backup, ShippingState, VolumeDefinition};
use super::{COPY_TIMEOUT, Cluster, DEFINITIONS, Error as LinstorError, Tolerate, code, poll};
use crate::volume::{Description, Error, Name, Result, Size, Snapshot, SnapshotId, VolumeType};

fn description(name: &ObjectName) -> Description {
    Description { name: Some(name.to_string()), kind: Some(VolumeType::Disk), ..Description::default() }
}

/// Gives one snapshot for each CSI volume in LINSTOR's snapshot.
pub fn describe(snapshot: &model::Snapshot, remote: Option<&Remote>) -> Vec<Snapshot> {
    let names = ObjectName::parse(&snapshot.resource_name).zip(ObjectName::parse(&snapshot.name));
    let Some((resource, name)) = names.filter(|_| snapshot.is_ready()) else { return Vec::new() };
    let describe = |volume: &VolumeDefinition| {
        let source = Address { resource: resource.clone(), number: volume.volume_number };
        let (id, created) = (SnapshotAddress::id_for(remote, &source, &name), snapshot.created());
        Snapshot { id, source: source.id(), size: volume.size(), created, description: description(&name) }
    };
    snapshot.volume_definitions.iter().filter(|volume| volume.is_csi_volume()).map(describe).collect()
}

/// LINSTOR's list has no sizes, and to CSI a size of zero is an unknown one.
pub fn describe_backup(remote: &Remote, backup: &Backup) -> Option<Snapshot> {
    let source = Address { resource: ObjectName::parse(&backup.origin_rsc)?, number: 0 };
    let name = ObjectName::parse(&backup.origin_snap).filter(|_| backup.restorable)?;
    let (id, created) = (SnapshotAddress::id_for(Some(remote), &source, &name), backup.created());
    Some(Snapshot { id, source: source.id(), size: Size(0), created, description: description(&name) })
}

impl Cluster {
    pub async fn take_snapshot(&self, given: &Name, name: &ObjectName, source: &Address) -> Result<Snapshot> {
        let resource = &source.resource;
        let earlier = self.api.snapshots(None).await?.into_iter().find(|one| name.is(&one.name));
        let what = format!("the snapshot {name} of {resource}");
        match &earlier {
            Some(one) if one.flags.is_deleted() => {
                return Err(LinstorError::StillRunning(format!("deleting {what}")).into());
            }
            Some(one) if !resource.is(&one.resource_name) || one.name != **name => {
                return Err(Error::NameTaken { name: given.clone(), difference: "source or letter case" });
            }
            Some(one) if one.has_failed() => self.discard(one).await?,
            _ => {}
        }
        let started = match earlier {
            Some(one) if !one.has_failed() => Ok(()),
            _ => self.start_snapshot(name, source).await,
        };

        let look =
            || async { Ok(self.api.snapshots(Some(resource)).await?.into_iter().find(|one| name.is(&one.name))) };
        let has_ended =
            |seen: &Option<model::Snapshot>| seen.as_ref().is_none_or(|one| one.is_ready() || one.has_failed());
        let seen = poll(COPY_TIMEOUT, look, has_ended).await?;
        if let Some(failed) = seen.as_ref().filter(|one| one.has_failed()) {
            self.discard(failed).await?;
        }
        started?;
        match seen {
            Some(one) if !one.has_failed() => {
                let ready = describe(&one, None).into_iter().find(|one| one.source == source.id());
                ready.ok_or_else(|| LinstorError::StillRunning(format!("taking {what}")).into())
            }
            _ => Err(LinstorError::Failed(what).into()),
        }
    }

    pub async fn check_alone_in_resource(&self, source: &Address) -> Result<()> {
        let (definition, _) = self.api.volume(source).await?;
        if definition.volumes().filter(|volume| volume.is_csi_volume()).count() > 1 {
            let reason =
                "it is one of a consistency group; take a snapshot of all with `linstor snapshot create`".into();
            return Err(Error::Unsuitable { id: source.id(), reason });
        }
        Ok(())
    }

    async fn start_snapshot(&self, name: &ObjectName, source: &Address) -> Result<()> {
        self.check_alone_in_resource(source).await?;
        let request = json!({ "snapshots": [{ "name": **name, "resource_name": *source.resource }] });
        let outcome = self.api.post(&["actions", "snapshot", "multi"], request).await;
        Ok(outcome.or_if(|error| error.has_code(code::SNAPSHOT_EXISTS))?)
    }

    /// Also finds an unfinished snapshot.
    pub async fn find_snapshot(&self, address: &SnapshotAddress) -> Result<Option<model::Snapshot>> {
        let mut found = self.api.snapshots(address.source.as_ref().map(|source| &source.resource)).await?;
        found.retain(|one| address.name.is(&one.name) && !one.flags.is_deleted());
        if found.len() > 1 {
            let advice =
                format!("several volumes have a snapshot {0}; name it as InCluster:///<volume>/{0}", address.name);
            return Err(LinstorError::LeftAlone(advice).into());
        }
        Ok(found.pop())
    }

    pub async fn ready_snapshot(&self, id: &SnapshotId) -> Result<(model::Snapshot, VolumeDefinition)> {
        let address = SnapshotAddress::of(id)?;
        let found = self.find_snapshot(&address).await?;
        if found.is_none() && address.remote.as_ref().is_some_and(|remote| remote.kind == RemoteKind::Linstor) {
            let advice = format!("{id} has no copy in this cluster; send one back with `linstor backup ship`");
            return Err(LinstorError::LeftAlone(advice).into());
        }
        let snapshot = found.filter(model::Snapshot::is_ready).ok_or_else(|| Error::NoSnapshot(id.clone()))?;
        let volume = snapshot.volume(address.number()).ok_or_else(|| Error::NoSnapshot(id.clone()))?;
        Ok((snapshot, volume))
    }

    /// Reports the snapshot under the id that was asked for, which may be of an older form.
    pub async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        let address = SnapshotAddress::of(&id)?;
        let found = if address.may_be_in_s3() && self.find_snapshot(&address).await?.is_none() {
            self.api.find_backup(&address).await?.and_then(|(remote, backup)| describe_backup(&remote, &backup))
        } else {
            let is_meant = |one: &Snapshot| Address::of(&one.source).is_ok_and(|it| it.number == address.number());
            describe(&self.ready_snapshot(&id).await?.0, None).into_iter().find(is_meant)
        };
        found.map(|found| Snapshot { id: id.clone(), ..found }).ok_or(Error::NoSnapshot(id))
    }

    /// The cluster's snapshots, and the backups in S3 that it has no copy of.
    pub async fn list_snapshots(&self, of: Option<&ObjectName>) -> Result<Vec<Snapshot>> {
        let (remotes, mut all) = (self.api.remotes().await?, Vec::new());
        for snapshot in self.api.snapshots(of).await? {
            let remote = remotes.iter().find(|remote| snapshot.remote().is_some_and(|name| remote.is_called(name)));
            let upload = remote.and_then(|remote| snapshot.upload_to(&remote.name));
            all.extend(describe(&snapshot, remote.filter(|_| upload.is_none_or(|it| it == ShippingState::Done))));
        }
        for remote in remotes.iter().filter(|remote| remote.kind == RemoteKind::S3) {
            // A bucket that is out of reach must not hide the cluster's own snapshots.
            match self.api.backups(remote, of.map(|name| &**name), None).await {
                Ok(backups) => all.extend(backups.iter().filter_map(|backup| describe_backup(remote, backup))),
                Err(error) => tracing::warn!(%error, remote = remote.name, "cannot list the backups in a remote"),
            }
        }
        all.sort_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        all.dedup_by(|later, first| later.id == first.id);
        Ok(all)
    }

    /// Deletes the backup in S3 too, but not a copy in another cluster. The backup goes first, since for a bare name
    /// only the cluster's copy tells that there is one.
    pub async fn delete_snapshot(&self, address: &SnapshotAddress) -> Result<()> {
        let local = self.find_snapshot(address).await?;
        if local.as_ref().is_some_and(|snapshot| describe(snapshot, None).len() > 1) {
            let advice = "holds a whole consistency group; delete it with `linstor snapshot delete`";
            return Err(LinstorError::LeftAlone(format!("the snapshot {} {advice}", address.name)).into());
        }
        if let Some((remote, backup)) = self.api.find_backup_to_delete(address).await? {
            self.api.delete_backup(&remote, &backup).await?;
        }
        self.discard_named(address).await?;
        match &address.source {
            Some(source) => self.prune(&source.resource).await,
            None => Ok(()),
        }
    }

    /// Deletes the cluster's copy.
    pub async fn discard_named(&self, address: &SnapshotAddress) -> Result<()> {
        if let Some(snapshot) = self.find_snapshot(address).await? {
            self.discard(&snapshot).await?;
        }
        match (&address.remote, &address.source) {
            (Some(Remote { kind: RemoteKind::Linstor, .. }), Some(source)) => {
                self.forget_shipped_name(&source.resource, &address.name).await
            }
            _ => Ok(()),
        }
    }

    pub async fn discard(&self, snapshot: &model::Snapshot) -> Result<()> {
        Ok(self.api.delete(&[DEFINITIONS, &snapshot.resource_name, "snapshots", &snapshot.name], &[]).await?)
    }

    /// An old id is a bare name. This gives it the source and the remote that the cluster's copy has.
    pub async fn locate(&self, address: SnapshotAddress) -> Result<SnapshotAddress> {
        let local = if address.source.is_none() { self.find_snapshot(&address).await? } else { None };
        let Some(local) = local else { return Ok(address) };
        let source = ObjectName::parse(&local.resource_name).map(|resource| Address { resource, number: 0 });
        let remote = match local.remote() {
            Some(name) => self.api.remotes().await?.into_iter().find(|remote| remote.is_called(name)),
            None => None,
        };
        Ok(SnapshotAddress { source, remote, ..address })
    }
}
