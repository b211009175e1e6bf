//! Having a volume on this node for the length of a transfer, whatever its backend.

use futures_util::FutureExt;

use super::pending::{self, Pending};
use super::{Error as TransferError, Transfers};
use crate::host::filesystem::FsType;
use crate::host::mount::MountFlags;
use crate::node::Mounting;
use crate::volume::{Access, AccessMode, Capability, Context, Details, Error, Release, Result, Source, Volume};

pub fn as_block() -> Capability {
    Capability { access: Access::Block, mode: AccessMode::NodeWriters }
}

pub fn as_filesystem(filesystem: Option<FsType>) -> Capability {
    Capability { access: Access::Mount { filesystem, flags: MountFlags::default() }, mode: AccessMode::NodeWriters }
}

impl Transfers {
    /// Runs `work` on a volume that exists. A detach that fails takes nothing from the work, and is tried again.
    pub(super) async fn with_volume<T: Send + 'static>(
        &self,
        volume: Volume,
        capability: Capability,
        work: impl FnOnce(&Source) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (node, id) = (self.node()?.1, volume.id.clone());
        if !self.admin.volumes()?.features().attach {
            return self.open(volume, capability, Context::new(), work).await;
        }
        let (_turn, demand) = (self.names.turn(&id).await?, node.demand_for(id.clone()));
        let pending = Pending::record(self, pending::new_holder()?, id.clone())?;
        let outcome = self.with_attached(&pending, volume, capability, work).await;
        let is_wanted =
            matches!(outcome, Ok(Err(Error::InUse { .. } | Error::Busy(_)))) || demand.now_or_never().is_some();
        let was_here = pending.settle(if is_wanted { Release::Keep } else { Release::Detach }).await;
        let outcome = outcome?;
        // Whatever was read, a workload on another node may have been writing.
        if matches!(was_here, Ok(false)) { Err(TransferError::Recalled(id).into()) } else { outcome }
    }

    /// The outer error is that of attaching.
    pub(super) async fn with_attached<T: Send + 'static>(
        &self,
        Pending { holder, id, .. }: &Pending,
        volume: Volume,
        capability: Capability,
        work: impl FnOnce(&Source) -> Result<T> + Send + 'static,
    ) -> Result<Result<T>> {
        let (disks, here) = pending::disks(&self.admin)?;
        let publish_context = disks.attach_for(holder.clone(), id.clone(), here, capability.clone()).await?;
        Ok(self.open(volume, capability, publish_context, work).await)
    }

    async fn open<T: Send + 'static>(
        &self,
        Volume { id, context: volume_context, .. }: Volume,
        capability: Capability,
        publish_context: Context,
        work: impl FnOnce(&Source) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let details = Details { volume_context, publish_context, ..Details::default() };
        self.node()?.1.clone().lend(Mounting { id, capability, details }, work).await
    }
}
