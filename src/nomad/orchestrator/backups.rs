//! What a backup keeps of a registration, and making it again from that.

use std::collections::BTreeMap;
use std::slice;

use serde_json::json;

use super::Session;
use super::specification::Specification;
use crate::nomad::api::Result;
use crate::volume::{Claim, ClaimObjects, Policy, Volume, VolumeId};

impl Session<'_> {
    pub(super) async fn policies(&self) -> Result<BTreeMap<VolumeId, Policy>> {
        let mut policies = BTreeMap::new();
        for one in self.registrations().await? {
            let parameters = self.specification(&one.namespace, &one.id).await?.map(|it| it.parameters);
            policies.insert(one.volume_id(), Policy::as_given(&parameters.unwrap_or_default().into()));
        }
        Ok(policies)
    }

    pub(super) async fn claim(&self, volume: &VolumeId) -> Result<Option<Claim>> {
        let Some(one) = self.registrations().await?.into_iter().find(|one| one.is_of(volume)) else { return Ok(None) };
        Ok(self.specification(&one.namespace, &one.id).await?.map(|it| Claim {
            known_as: Some(it.label()),
            is_block: it.is_block(),
            filesystem: it.filesystem(),
            many_nodes: None,
            parameters: it.parameters.clone(),
            objects: ClaimObjects::Nomad(json!(it)),
        }))
    }

    pub(super) async fn prepare_recovery(&self, lost: &VolumeId, saved: Option<&Claim>) -> Result<()> {
        match specification(saved) {
            Some(it) if !self.is_known(lost).await? => self.check_is_free(&it.namespace, &it.id).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn recover(&self, lost: &VolumeId, to: &Volume, saved: Option<&Claim>) -> Result<()> {
        if self.is_known(lost).await? {
            self.rebind(lost, to).await?;
            return self.resume(slice::from_ref(lost)).await;
        }
        let Some(mut it) = specification(saved).map(Specification::restored).transpose()? else { return Ok(()) };
        it.point_at(to);
        it.plugin_id = self.task.plugin_id().into();
        self.register(&it).await?;
        self.evaluate_users(&it.namespace, &[&it.id]).await
    }

    /// A note stands for a registration that an earlier try has taken out.
    async fn is_known(&self, volume: &VolumeId) -> Result<bool> {
        Ok(self.registrations().await?.iter().any(|one| one.is_of(volume)) || self.read_note(volume).await?.is_some())
    }
}

/// `None` for a backup from another orchestrator.
fn specification(saved: Option<&Claim>) -> Option<Specification> {
    let ClaimObjects::Nomad(it) = &saved?.objects else { return None };
    serde_json::from_value(it.clone()).ok()
}
