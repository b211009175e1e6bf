//! What stowage asks LINSTOR. Its filters are patterns that ignore case, so each answer is filtered again here.

use serde_json::json;

use super::error::{Error, Result};
use super::model::{
    Definition, Node, Progress, Properties, Replica, ReplicaVolume, Snapshot, StoragePool, VolumeDefinition,
};
use super::{Address, Api, ObjectName, download};
use crate::volume::{self, Holder};

pub const DEFINITIONS: &str = "resource-definitions";

const WITH_VOLUMES: (&str, &str) = ("with_volume_definitions", "true");

impl Api {
    /// Fails unless a controller answers and accepts our credentials.
    pub async fn greet(&self) -> Result<()> {
        self.get::<serde::de::IgnoredAny>(&["controller", "version"], &[]).await.map(drop)
    }

    /// The major and minor version of the REST API.
    pub(super) async fn version(&self) -> Result<(u32, u32)> {
        #[derive(serde::Deserialize)]
        struct Versions {
            rest_api_version: String,
        }
        let Versions { rest_api_version: text } = self.get(&["controller", "version"], &[]).await?;
        let mut numbers = text.split('.').map(|number| number.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        version.ok_or_else(|| Error::NoAnswer(format!("{text:?} is no version of the API")))
    }

    /// Gives the node's name as LINSTOR spells it. Fails if the node is offline.
    pub async fn online_node(&self, name: &str) -> Result<String> {
        match self.node(name).await? {
            node if node.is_online() => Ok(node.name),
            node => Err(Error::Offline { node: node.name, status: node.connection_status }),
        }
    }

    pub(super) async fn definitions(&self) -> Result<Vec<Definition>> {
        self.get(&[DEFINITIONS], &[WITH_VOLUMES]).await
    }

    pub(super) async fn definition(&self, name: &ObjectName) -> Result<Option<Definition>> {
        let found: Vec<Definition> = self.get(&[DEFINITIONS], &[WITH_VOLUMES, ("resource_definitions", name)]).await?;
        Ok(found.into_iter().find(|definition| name.is(&definition.name)))
    }

    /// Finds a volume whose id may have been given out, and refuses an unfinished import.
    pub(super) async fn volume(&self, address: &Address) -> volume::Result<(Definition, VolumeDefinition)> {
        let (definition, volume) = self.volume_or_import(address).await?;
        Holder::Workload.check_may_use(&address.id(), definition.importer()).map(|()| (definition, volume))
    }

    /// Like `volume`, but accepts an unfinished import.
    pub(super) async fn volume_or_import(&self, address: &Address) -> volume::Result<(Definition, VolumeDefinition)> {
        let has_id = |found: &Definition| found.progress() != Progress::Incomplete || found.importer().is_some();
        let definition = self.definition(&address.resource).await?.filter(has_id);
        let volume = definition.as_ref().and_then(|found| found.volume(address.number).cloned());
        definition.zip(volume).ok_or_else(|| volume::Error::NoVolume(address.id()))
    }

    pub(super) async fn set_properties(&self, name: &ObjectName, set: Properties, remove: &[&str]) -> Result<()> {
        self.put(&[DEFINITIONS, name], json!({ "override_props": set, "delete_props": remove })).await
    }

    /// Leaves out the replicas' volumes, so that LINSTOR can answer from memory.
    pub(super) async fn replicas(&self, name: &str) -> Result<Vec<Replica>> {
        Ok(self.find(&[DEFINITIONS, name, "resources"]).await?.unwrap_or_default())
    }

    /// This can be slow: LINSTOR has each satellite measure its thin volumes, and waits for one that has just died.
    pub(super) async fn replicas_with_volumes(&self, of: Option<&ObjectName>) -> Result<Vec<Replica>> {
        let found: Vec<Replica> =
            self.get(&["view", "resources"], of.map(|name| ("resources", &**name)).as_slice()).await?;
        Ok(found.into_iter().filter(|replica| of.is_none_or(|name| name.is(&replica.name))).collect())
    }

    /// `None` if the node has no device for the volume.
    pub(super) async fn device_path(&self, address: &Address, node: &str) -> Result<Option<String>> {
        let path = [DEFINITIONS, &address.resource, "resources", node, "volumes", &address.number.to_string()];
        let volume: Option<ReplicaVolume> = self.find(&path).await?;
        Ok(volume.and_then(|volume| volume.device_path).filter(|path| !path.is_empty()))
    }

    pub(super) async fn satellites(&self) -> Result<Vec<Node>> {
        let nodes: Vec<Node> = self.get(&["nodes"], &[]).await?;
        Ok(nodes.into_iter().filter(|node| !node.r#type.eq_ignore_ascii_case("controller")).collect())
    }

    pub(super) async fn node(&self, name: &str) -> Result<Node> {
        let found = self.satellites().await?.into_iter().find(|node| node.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::NoNode(name.to_owned()))
    }

    pub(super) async fn storage_pools(&self) -> Result<Vec<StoragePool>> {
        self.get(&["view", "storage-pools"], &[("cached", "true")]).await
    }

    /// Those that were fetched for a restore are given only to a caller that names their definition.
    pub(super) async fn snapshots(&self, of: Option<&ObjectName>) -> Result<Vec<Snapshot>> {
        let filter = of.map(|name| ("resources", &**name));
        let found: Vec<Snapshot> = self.get(&["view", "snapshots"], filter.as_slice()).await?;
        let is_meant = |resource: &str| of.map_or(!download::is_download(resource), |name| name.is(resource));
        Ok(found.into_iter().filter(|snapshot| is_meant(&snapshot.resource_name)).collect())
    }
}
