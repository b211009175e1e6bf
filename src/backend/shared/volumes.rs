//! The shared pool as the controller sees it.

use async_trait::async_trait;

use super::Shared;
use super::folder::Folder;
use crate::volume::{
    Absence, Capacity, Error, Expansion, Listing, NodeLabel, Origin, Page, Result, Size, SizeRange, Snapshot,
    SnapshotId, SnapshotSpec, Topology, Usage, Volume, VolumeId, VolumeSpec, Volumes, uninterrupted,
};

fn refuse_folder(id: &VolumeId) -> Result<()> {
    match Folder::from_id(id) {
        None => Ok(()),
        Some(_) => Err(Error::Unsupported(format!(
            "{id} is an existing folder, which stowage only mounts; to size or copy it, move its files into a volume"
        ))),
    }
}

#[async_trait]
impl Volumes for Shared {
    async fn check_health(&self) -> Result<()> {
        self.pool.check_health().await?;
        let shared = self.clone();
        uninterrupted((), move || shared.scope.check_node_id(&shared.pool.open_folder()?)).await
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        if let Some(Origin::Volume(source)) = &spec.origin {
            refuse_folder(source)?;
        }
        self.pool.create(spec).await
    }

    /// An existing folder's id is none of the pool's, so this succeeds and the folder stays.
    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.pool.delete(id).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        let Some(folder) = Folder::from_id(&id) else { return self.pool.get(id).await };
        let pool = self.pool.clone();
        uninterrupted((), move || folder.describe(&pool)).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.pool.list(page).await
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        if Folder::from_id(&id).is_some() { Ok(None) } else { self.pool.used(id).await }
    }

    async fn objection(&self, id: VolumeId, usage: Usage) -> Result<Option<String>> {
        let Some(folder) = Folder::from_id(&id) else { return self.pool.objection(id, usage).await };
        self.get(id).await?;
        Ok(usage.capabilities.iter().find_map(|capability| folder.check(capability).err()).map(|no| no.to_string()))
    }

    async fn capacity(&self, usage: Usage, at: Option<Topology>) -> Result<Capacity> {
        self.pool.capacity(usage, at).await
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        refuse_folder(&id)?;
        self.pool.expand(id, size).await
    }

    async fn release_node(&self, node: NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        let shared = self.clone();
        uninterrupted((), move || shared.release_stopped_node(&node, absence)).await
    }

    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        refuse_folder(&spec.source)?;
        self.pool.create_snapshot(spec).await
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        self.pool.delete_snapshot(id).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.pool.get_snapshot(id).await
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        self.pool.list_snapshots(of, page).await
    }
}
