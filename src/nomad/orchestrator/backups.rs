//! What a backup keeps of a registration, and making it again from that.

use std::collections::BTreeMap;
use std::slice;

use serde_json::json;

use super::Session;
use super::specification::Specification;
use crate::nomad::Registration;
use crate::nomad::api::Result;
use crate::nomad::error::Error;
use crate::volume::{Claim, ClaimObjects, Policy, Volume, VolumeId};

impl Session<'_> {
    /// Nomad lets a volume's context change and not its parameters, so the context comes first.
    pub(super) async fn policies(&self) -> Result<BTreeMap<VolumeId, Policy>> {
        let mut policies = BTreeMap::new();
        for one in self.registrations().await? {
            let Specification { context, parameters, .. } = self.shown(&one).await?.unwrap_or_default();
            policies
                .insert(one.volume_id(), Policy::as_given(&context.into()).or(Policy::as_given(&parameters.into())));
        }
        Ok(policies)
    }

    pub(super) async fn claim(&self, volume: &VolumeId) -> Result<Option<Claim>> {
        let Some(one) = self.registrations().await?.into_iter().find(|one| one.is_of(volume)) else { return Ok(None) };
        let shown = match self.shown(&one).await {
            Err(Error::Denied(_)) => Some(Specification::bare(&one.namespace, &one.id)),
            other => other?,
        };
        Ok(shown.map(|it| Claim {
            known_as: Some(it.label()),
            is_block: it.is_block(),
            filesystem: it.filesystem(),
            many_nodes: it.many_nodes(),
            parameters: it.parameters.clone(),
            objects: ClaimObjects::Nomad(json!(it)),
        }))
    }

    /// An id that the API cannot address must not stop the backups, least of all those of other volumes.
    async fn shown(&self, one: &Registration) -> Result<Option<Specification>> {
        match self.specification(&one.namespace, &one.id).await {
            Err(Error::BadId(_)) => Ok(None),
            other => other,
        }
    }

    pub(super) async fn prepare_recovery(&self, lost: &VolumeId, saved: Option<&Claim>) -> Result<()> {
        self.check_may_move().await?;
        let mut holders = self.registrations().await?;
        holders.retain(|one| one.is_of(lost));
        for one in &holders {
            self.check_may_register(&one.namespace).await?;
        }
        match specification(saved) {
            Some(it) if !self.is_known(lost).await? => self.check_is_free(&it.namespace, &it.id).await,
            _ => self.check_can_register_again(&holders).await,
        }
    }

    pub(super) async fn recover(&self, lost: &VolumeId, to: &Volume, saved: Option<&Claim>) -> Result<()> {
        if self.is_known(lost).await? {
            self.rebind(lost, to).await?;
            return self.resume(slice::from_ref(lost)).await;
        }
        let Some(it) = specification(saved).map(|it| it.renewed(to, self.task.plugin_id())) else { return Ok(()) };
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
