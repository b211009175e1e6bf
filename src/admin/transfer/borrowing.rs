//! Having a volume on this node for the length of a transfer, whatever its backend.

use futures_util::FutureExt;

use super::Transfers;
use crate::host::filesystem::FsType;
use crate::host::mount::MountFlags;
use crate::node::Mounting;
use crate::volume::{Access, AccessMode, Capability, Context, Details, Error, Result, Source, Volume};

pub fn as_block() -> Capability {
    Capability { access: Access::Block, mode: AccessMode::NodeWriters }
}

pub fn as_filesystem(filesystem: Option<FsType>) -> Capability {
    Capability { access: Access::Mount { filesystem, flags: MountFlags::default() }, mode: AccessMode::NodeWriters }
}

impl Transfers {
    /// Attaches the volume if need be. An orchestrator may attach it meanwhile, and would not know of a detach. So it
    /// stays attached at any sign of a workload. A detach that fails is logged, and takes nothing from the work.
    pub(super) async fn borrow<T: Send + 'static>(
        &self,
        Volume { id, context: volume_context, .. }: Volume,
        capability: Capability,
        work: impl FnOnce(&Source) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((here, node), volumes) = (self.node()?, self.admin.volumes()?);
        let (attaches, demand) = (volumes.features().attach, node.demand_for(id.clone()));
        let was_attached = attaches && volumes.is_attached(id.clone(), here).await?;
        let outcome = async {
            let publish_context = match attaches {
                true => volumes.attach(id.clone(), here.clone(), capability.clone()).await?,
                false => Context::new(),
            };
            let details = Details { volume_context, publish_context, ..Details::default() };
            node.clone().lend(Mounting { id: id.clone(), capability, details }, work).await
        };
        let outcome = outcome.await;
        let is_in_use = matches!(outcome, Err(Error::InUse { .. } | Error::Busy(_)));
        let is_wanted = is_in_use || was_attached || demand.now_or_never().is_some();
        if attaches
            && !is_wanted
            && let Err(error) = volumes.detach(id.clone(), Some(here.clone())).await
        {
            tracing::error!(volume = %id, %error, "left a volume attached; run `stowage volume unmount --detach`");
        }
        outcome
    }
}
