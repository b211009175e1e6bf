//! Snapshots within the cluster. LINSTOR pauses DRBD's I/O while each replica takes its own.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::ids::{Address, ObjectName, Shipping, SnapshotAddress};
use super::model::{self, VolumeDefinition};
use super::{COPY_TIMEOUT, Cluster, DEFINITIONS, Error as LinstorError, Tolerate, code, options, poll};
use crate::volume::{Description, Error, Name, Parameters, Result, Snapshot, SnapshotId, VolumeType};

const PREFIX: &str = "snap.linstor.csi.linbit.com/";

/// Every upstream parameter except `type` is for shipping snapshots out of the cluster, and is refused.
pub fn check_parameters(mut given: Parameters) -> Result<()> {
    let is_usual = |key: &str, value: &str| {
        value.is_empty() || key.eq_ignore_ascii_case("type") && value.eq_ignore_ascii_case("InCluster")
    };
    if let Some((key, _)) = given.take_under(PREFIX).into_iter().find(|(key, value)| !is_usual(key, value)) {
        let advice = "ship snapshots with `linstor backup`";
        return Err(options::unimplemented_parameter(&format!("{PREFIX}{key}"), advice));
    }
    given.without_foreign().finish()
}

/// Gives one snapshot for each CSI volume in LINSTOR's snapshot.
pub fn describe(snapshot: &model::Snapshot) -> Vec<Snapshot> {
    let names = ObjectName::parse(&snapshot.resource_name).zip(ObjectName::parse(&snapshot.name));
    let Some((resource, name)) = names.filter(|_| snapshot.is_ready()) else { return Vec::new() };
    let milliseconds = snapshot.snapshots.iter().filter_map(|one| one.create_timestamp).min().unwrap_or(0);
    let created = UNIX_EPOCH + Duration::from_millis(milliseconds);
    let describe = |volume: &VolumeDefinition| {
        let source = Address { resource: resource.clone(), number: volume.volume_number };
        let id = SnapshotAddress::id_for(&source, &name);
        let description =
            Description { name: Some(name.to_string()), kind: Some(VolumeType::Disk), ..Description::default() };
        Snapshot { id, source: source.id(), size: volume.size(), created, description }
    };
    snapshot.volume_definitions.iter().filter(|volume| volume.is_csi_volume()).map(describe).collect()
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
                let ready = describe(&one).into_iter().find(|one| one.source == source.id());
                ready.ok_or_else(|| LinstorError::StillRunning(format!("taking {what}")).into())
            }
            _ => Err(LinstorError::Failed(what).into()),
        }
    }

    async fn start_snapshot(&self, name: &ObjectName, source: &Address) -> Result<()> {
        let (definition, _) = self.api.volume(source).await?;
        if definition.volumes().filter(|volume| volume.is_csi_volume()).count() > 1 {
            let reason =
                "it is one of a consistency group; take a snapshot of all with `linstor snapshot create`".into();
            return Err(Error::Unsuitable { id: source.id(), reason });
        }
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
        if found.is_none() && address.shipping.is_some() {
            let advice =
                format!("{id} has no copy in this cluster; fetch one with `linstor backup restore --download-only`");
            return Err(LinstorError::LeftAlone(advice).into());
        }
        let snapshot = found.filter(model::Snapshot::is_ready).ok_or_else(|| Error::NoSnapshot(id.clone()))?;
        let number = address.source.map_or(0, |source| source.number);
        let volume = snapshot.volume_definitions.iter().find(|volume| volume.volume_number == number).cloned();
        Ok((snapshot, volume.ok_or_else(|| Error::NoSnapshot(id.clone()))?))
    }

    pub async fn delete_snapshot(&self, address: &SnapshotAddress, resource: &ObjectName) -> Result<()> {
        let left_alone =
            |advice: &str| Err(LinstorError::LeftAlone(format!("the snapshot {} {advice}", address.name)).into());
        match self.find_snapshot(address).await? {
            _ if address.shipping == Some(Shipping::S3) => {
                return left_alone("has a backup in S3, which stowage does not manage; use `linstor backup delete`");
            }
            Some(snapshot) if describe(&snapshot).len() > 1 => {
                return left_alone("holds a whole consistency group; delete it with `linstor snapshot delete`");
            }
            Some(snapshot) => self.discard(&snapshot).await?,
            None => {}
        }
        self.prune(resource).await
    }

    async fn discard(&self, snapshot: &model::Snapshot) -> Result<()> {
        Ok(self.api.delete(&[DEFINITIONS, &snapshot.resource_name, "snapshots", &snapshot.name], &[]).await?)
    }
}
