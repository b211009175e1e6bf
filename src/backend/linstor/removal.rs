//! Deleting a volume. Its definition stays for as long as it has snapshots, which live under it.

use super::ids::SnapshotAddress;
use super::model::{Definition, Replica, property};
use super::{Address, Cluster, DEFINITIONS, Error as LinstorError, ObjectName, STATE_LAG, code, group, poll};
use crate::volume::{Error, Result};

impl Cluster {
    pub async fn delete(&self, address: &Address) -> Result<()> {
        let Address { resource, number } = address;
        let Some(definition) = self.api.definition(resource).await? else { return Ok(()) };
        if definition.volume(*number).is_none() {
            return self.prune(resource).await;
        }
        if !definition.is_made_by_a_driver() {
            let advice = format!("no CSI driver made {resource}; delete it with `linstor resource-definition delete`");
            return Err(LinstorError::LeftAlone(advice).into());
        }
        definition.check_not_exported(address.id())?;
        if definition.volumes().any(|other| other.volume_number != *number && other.is_csi_volume()) {
            return self.remove_volume(resource, *number).await;
        }
        let is_idle = |replicas: &Vec<Replica>| !replicas.iter().any(Replica::is_in_use);
        let replicas = poll(STATE_LAG, || self.api.replicas(resource), is_idle).await?;
        match replicas.iter().find(|replica| replica.is_in_use()) {
            Some(user) => return Err(Error::InUse { id: address.id(), place: format!("on node {}", user.node_name) }),
            None => self.remove(&definition).await?,
        }
        let snapshot =
            definition.property(property::ORIGIN).and_then(|origin| origin.strip_prefix(property::FROM_SNAPSHOT));
        if snapshot.and_then(SnapshotAddress::parse).is_some_and(|snapshot| snapshot.may_be_in_s3()) {
            self.discard_download(resource).await;
        }
        Ok(())
    }

    /// Removes the resource with all its volumes. An offline satellite deletes its part when it returns.
    pub async fn remove(&self, definition: &Definition) -> Result<()> {
        let Some(resource) = &ObjectName::parse(&definition.name) else { return Ok(()) };
        if self.api.snapshots(Some(resource)).await?.is_empty() {
            return self.remove_definition(definition).await;
        }
        // LINSTOR keeps the last disk while a node without one depends on it.
        let mut replicas = self.api.replicas(resource).await?;
        replicas.sort_by_key(Replica::holds_data);
        for replica in replicas {
            self.api.delete(&[DEFINITIONS, resource, "resources", &replica.node_name], &[]).await?;
        }
        // Highest first, so that a retry still finds the volume that the caller named.
        for number in definition.volumes().map(|volume| volume.volume_number).rev().collect::<Vec<_>>() {
            self.remove_volume(resource, number).await?;
        }
        self.prune(resource).await
    }

    pub async fn remove_volume(&self, resource: &ObjectName, number: u16) -> Result<()> {
        Ok(self.api.delete(&[DEFINITIONS, resource, "volume-definitions", &number.to_string()], &[]).await?)
    }

    /// Deletes a driver's definition once it has neither volumes nor snapshots.
    pub async fn prune(&self, resource: &ObjectName) -> Result<()> {
        let definition = self.api.definition(resource).await?;
        let is_empty = |found: &Definition| found.is_made_by_a_driver() && !found.has_volumes();
        match definition.filter(is_empty) {
            Some(empty) if self.api.snapshots(Some(resource)).await?.is_empty() => self.remove_definition(&empty).await,
            _ => Ok(()),
        }
    }

    async fn remove_definition(&self, definition: &Definition) -> Result<()> {
        match self.api.delete(&[DEFINITIONS, &definition.name], &[]).await {
            Err(error) if error.has_code(code::SNAPSHOT_EXISTS) => {
                return Err(LinstorError::StillRunning(format!("taking a snapshot of {}", definition.name)).into());
            }
            other => other?,
        }
        let _alone = self.groups.write().await;
        group::delete_if_unused(&self.api, &definition.resource_group_name).await
    }
}
