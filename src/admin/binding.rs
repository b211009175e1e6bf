//! Makes volumes known to the orchestrator.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Admin, Inventory};
use crate::volume::{Adoption, Error, Orchestrator, PartialList, Result, VolumeId};

const READ_AT_ONCE: usize = 8;

impl Admin {
    pub(super) async fn bind(&self, id: VolumeId, claim: &str) -> Result<()> {
        let controller = self.backend.controller()?;
        let volume = controller.get(id).await?;
        self.orchestrator()?.bind(&volume, claim).await?;
        // A later adoption goes by the record.
        if volume.description.claim.as_deref() == Some(claim) {
            return Ok(());
        }
        controller.record_claim(volume.id, claim.into()).await
    }

    pub(super) async fn adopt(&self, is_trial: bool) -> Result<Inventory<Adoption>> {
        let (orchestrator, controller) = (self.orchestrator()?, self.backend.controller()?);
        let PartialList { mut items, mut gaps, .. } = controller.survey_volumes().await?;
        // The node that is missing may have a later volume of the same claim.
        if let Some(gap) = gaps.pop_if(|_| !is_trial) {
            return Err(Error::Incomplete(gap.into()));
        }
        // A volume that is being moved may show twice, or seem unknown while it is rebound.
        let moves = self.list_moves().await.items;
        let moving: Vec<_> = moves.iter().filter(|it| !it.it.phase.is_undone()).flat_map(|it| &it.it.items).collect();
        items.retain(|volume| moving.iter().all(|item| Some(&item.name) != volume.description.name.as_ref()));
        // A list leaves out how each was bound.
        let volumes = stream::iter(items).map(|volume| controller.get(volume.id)).buffered(READ_AT_ONCE);
        let items = orchestrator.adopt(&volumes.try_collect::<Vec<_>>().await?, is_trial).await?;
        Ok(Inventory { items, gaps: gaps.iter().map(Error::to_string).collect() })
    }

    pub(super) fn orchestrator(&self) -> Result<&dyn Orchestrator> {
        let problem = "this process is no controller under Kubernetes or Nomad; run the command in the controller's \
                       pod, or in the plugin's task";
        self.orchestrator.as_deref().ok_or(Error::Unsupported(problem.into()))
    }
}
