//! The data of a pool's volumes and snapshots.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::runtime::Handle;

use crate::node::Node;
use crate::peers::{Answers, Cluster, protocol};
use crate::pool::{EntryKind, Key, Pools};
use crate::volume::{
    BackupAccess, CaptureTarget, Consistency, ContentSource, Contents, Context, ControllerBackend, Format, Name,
    Reader, Result, Sink, TransferError, Volume, VolumeSpec, Writer, uninterrupted,
};

#[derive(Clone)]
pub struct PoolContents {
    pub pools: Pools,
    pub node: Arc<Node>,
    pub cluster: Option<Arc<Cluster>>,
    /// Whether a controller keeps this pool's catalogs of the other nodes up to date.
    pub has_catalogs: bool,
}

#[async_trait]
impl Contents for PoolContents {
    async fn read(&self, source: ContentSource, format: Format, reader: Reader) -> Result<Consistency> {
        if let Some(data) = self.pools.find(source.id()).await?.open_unlocked(source.clone(), format).await? {
            return uninterrupted((), move || data.read(reader)).await;
        }
        let ContentSource::Volume(id) = source else { return Err(TransferError::ClosedSnapshot.into()) };
        let read =
            async { self.node.read(self.pools.get(id.clone()).await?, Context::new(), format, reader.read).await };
        self.node.interrupting_on_demand(&id, reader.interrupt, read).await
    }

    async fn write(&self, spec: VolumeSpec, format: Format, Writer { write, cancel, .. }: Writer) -> Result<Volume> {
        let (this, name, runtime) = (self.clone(), spec.name.clone(), Handle::current());
        if self.pools.survey(Key::new(EntryKind::Volumes, &name)).await?.has_it {
            return Err(TransferError::Exists(name).into());
        }
        self.check_free_elsewhere(&name).await?;
        // Writing may take hours, so the name is checked again just before the volume appears.
        let confirm =
            move || runtime.block_on(this.check_free_elsewhere(&name)).and_then(|()| cancel.check_before_commit());
        let volume = self.pools.pool_for(&spec).await?.import(spec, format, write, confirm).await?;
        if let Some(cluster) = self.other_pools() {
            // The other nodes must know the name as taken, should this one go down.
            cluster.sync_catalogs().await;
        }
        Ok(volume)
    }
}

#[async_trait]
impl BackupAccess for PoolContents {
    async fn capture(&self, target: CaptureTarget, sink: Arc<dyn Sink>) -> Result<Consistency> {
        self.pools.find(&target.id).await?.capture(&self.node, target, sink).await
    }
}

impl PoolContents {
    fn other_pools(&self) -> Option<&Cluster> {
        self.cluster.as_deref().filter(|cluster| cluster.keeps_catalogs)
    }

    /// Two local volumes of one name would make every later call for that name a matter of chance.
    async fn check_free_elsewhere(&self, name: &Name) -> Result<()> {
        if let Some(cluster) = self.other_pools() {
            return check_name_is_free(cluster, name).await;
        }
        let is_taken =
            self.has_catalogs && self.pools.home.is_in_another_catalog(Key::new(EntryKind::Volumes, name)).await?;
        if is_taken { Err(TransferError::Exists(name.clone()).into()) } else { Ok(()) }
    }
}

/// Fails unless every node says that it has no volume of that name.
pub async fn check_name_is_free(cluster: &Cluster, name: &Name) -> Result<()> {
    let key = Key::new(EntryKind::Volumes, name);
    let Answers { given, failures } = cluster.ask_everyone(protocol::Survey { key }).await;
    match failures.into_iter().next() {
        _ if given.values().any(|status| status.has_it) => Err(TransferError::Exists(name.clone()).into()),
        Some(cause) => Err(TransferError::NameUncertain { name: name.clone(), cause: cause.into() }.into()),
        None => Ok(()),
    }
}
