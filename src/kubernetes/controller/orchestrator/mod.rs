//! Makes Kubernetes' objects follow the volumes. Any controller may be asked, so nothing here needs the leader's caches.

mod adopt;
mod api;
mod backups;
mod claims;
pub(super) mod eviction;
mod fit;
mod moving;
mod references;
mod rights;
mod workloads;

use std::collections::BTreeMap;

use async_trait::async_trait;

use super::Settings;
use crate::volume::{
    Adoption, Claim, Error, Features, NodeLabel, Orchestrator, Policy, Reference, Referent, Result, Volume, VolumeId,
    Workload,
};
use api::Cluster;

pub struct Kubernetes {
    cluster: Cluster,
    features: Features,
}

impl Kubernetes {
    /// `client` must not repeat a request that is refused with "too many requests".
    pub fn new(client: kube::Client, settings: Settings, features: Features) -> Self {
        Self { cluster: Cluster::new(client, settings), features }
    }

    fn for_pools(&self) -> Result<&Cluster> {
        let problem = "a disk does not record all that its PersistentVolume needs, so only local and shared volumes can \
                       be given to a claim; write the PersistentVolume by hand";
        if self.features.attaches { Err(Error::Unsupported(problem.into())) } else { Ok(&self.cluster) }
    }
}

#[async_trait]
impl Orchestrator for Kubernetes {
    async fn workloads(&self, volumes: &[VolumeId]) -> Result<Vec<Workload>> {
        rights::check(&self.cluster).await?;
        Ok(workloads::find(&self.cluster, volumes).await?)
    }

    async fn stop(&self, volumes: &[VolumeId]) -> Result<Option<String>> {
        Ok(moving::stop(&self.cluster, volumes).await?)
    }

    async fn rebind(&self, from: &VolumeId, to: &Volume) -> Result<()> {
        Ok(moving::rebind(&self.cluster, from, to).await?)
    }

    async fn resume(&self, volumes: &[VolumeId]) -> Result<()> {
        Ok(moving::resume(&self.cluster, volumes).await?)
    }

    async fn hold_claim(&self, claim: &str, class: Option<&str>) -> Result<()> {
        Ok(claims::hold(self.for_pools()?, claim, class).await?)
    }

    async fn bind(&self, volume: &Volume, claim: &str) -> Result<()> {
        Ok(claims::bind(self.for_pools()?, volume, claim).await?)
    }

    async fn adopt(&self, volumes: &[Volume], is_trial: bool) -> Result<Vec<Adoption>> {
        Ok(adopt::all(self.for_pools()?, volumes, is_trial).await?)
    }

    async fn references(&self, to: Referent) -> Result<Vec<Reference>> {
        Ok(match to {
            Referent::Volumes => references::to_volumes(&self.cluster).await?,
            Referent::Snapshots => references::to_snapshots(&self.cluster).await?,
        })
    }

    async fn users(&self) -> Result<BTreeMap<String, Vec<String>>> {
        Ok(references::users(&self.cluster).await?)
    }

    async fn is_used_on(&self, volume: &VolumeId, node: &NodeLabel) -> Result<bool> {
        Ok(moving::is_used_on(&self.cluster, volume, node).await?)
    }

    async fn policies(&self) -> Result<Option<BTreeMap<VolumeId, Policy>>> {
        Ok(Some(backups::policies(&self.cluster).await?))
    }

    async fn claim(&self, volume: &VolumeId) -> Result<Option<Claim>> {
        Ok(backups::claim(&self.cluster, volume).await?)
    }

    async fn prepare_recovery(&self, lost: &VolumeId, claim: Option<&Claim>) -> Result<()> {
        Ok(backups::prepare(&self.cluster, lost, claim).await?)
    }

    async fn recover(&self, lost: &VolumeId, to: &Volume, claim: Option<&Claim>) -> Result<()> {
        Ok(backups::recover(&self.cluster, lost, to, claim).await?)
    }

    async fn report_backup(&self, claim: &Claim, outcome: std::result::Result<&str, &str>) {
        backups::report(&self.cluster, claim, outcome).await;
    }
}
