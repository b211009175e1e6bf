//! Has Nomad's registrations follow the volumes.
//!
//! Nomad lets neither a volume's external id nor its topology change. So a move deregisters the volume when its
//! workload stops, which also leaves the job waiting, and registers it again under the same Nomad id.

mod adopt;
mod backups;
mod clients;
mod constraints;
mod jobs;
mod notes;
mod rebind;
mod references;
mod rights;
mod specification;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::api::{self, Api};
use super::error::Error;
use super::{Registration, Registrations, Task};
use crate::volume::{Adoption, Claim, Orchestrator, Policy, Reference, Referent, Result, Volume, VolumeId, Workload};

pub struct Nomad {
    task: Arc<Task>,
    /// Keeps one move from making a client eligible while another relies on it not being so. One process drives all
    /// the moves that leave a client.
    turn: Mutex<()>,
}

/// What one call of the orchestrator works with.
struct Session<'a> {
    task: &'a Task,
    api: Api,
}

impl Nomad {
    pub fn new(task: Arc<Task>) -> Self {
        Self { task, turn: Mutex::default() }
    }

    fn session(&self) -> Result<Session<'_>> {
        Ok(Session { task: &self.task, api: self.task.api()?.map_err(Error::NoApi)? })
    }

    /// Gives a refusal the command that ends it.
    fn explain<T>(&self, outcome: api::Result<T>) -> Result<T> {
        let Task { namespace, job, .. } = &*self.task;
        outcome.map_err(|error| match error {
            Error::Denied(doing) => Error::LacksPolicy { doing, namespace: namespace.clone(), job: job.clone() }.into(),
            other => other.into(),
        })
    }
}

fn unless_denied<T>(outcome: api::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Denied(_)) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Session<'_> {
    async fn registrations(&self) -> api::Result<Vec<Registration>> {
        self.task.list_registrations(&self.api).await
    }
}

#[async_trait]
impl Orchestrator for Nomad {
    async fn workloads(&self, volumes: &[VolumeId]) -> Result<Vec<Workload>> {
        self.explain(self.session()?.workloads(volumes).await)
    }

    async fn stop(&self, volumes: &[VolumeId]) -> Result<Option<String>> {
        let _turn = self.turn.lock().await;
        self.explain(self.session()?.withdraw(volumes).await)
    }

    async fn rebind(&self, from: &VolumeId, to: &Volume) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.explain(self.session()?.rebind(from, to).await)
    }

    async fn resume(&self, volumes: &[VolumeId]) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.explain(self.session()?.resume(volumes).await)
    }

    async fn hold_claim(&self, claim: &str, _class: Option<&str>) -> Result<()> {
        self.explain(self.session()?.check_claim(claim).await)
    }

    async fn bind(&self, volume: &Volume, claim: &str) -> Result<()> {
        self.explain(self.session()?.bind(volume, claim).await)
    }

    async fn adopt(&self, volumes: &[Volume], is_trial: bool) -> Result<Vec<Adoption>> {
        self.explain(self.session()?.adopt(volumes, is_trial).await)
    }

    async fn references(&self, to: Referent) -> Result<Vec<Reference>> {
        // Nomad keeps no record of snapshots.
        let Referent::Volumes = to else { return Ok(Vec::new()) };
        match self.task.registrations().await? {
            Registrations::Visible(all) => Ok(all.iter().map(references::reference).collect()),
            Registrations::Hidden(why) => Err(Error::Hidden(why).into()),
        }
    }

    async fn users(&self) -> Result<BTreeMap<String, Vec<String>>> {
        self.explain(self.session()?.users_by_volume().await)
    }

    async fn policies(&self) -> Result<Option<BTreeMap<VolumeId, Policy>>> {
        let Ok(api) = self.task.api()? else { return Ok(None) };
        unless_denied(Session { task: &self.task, api }.policies().await)
    }

    async fn claim(&self, volume: &VolumeId) -> Result<Option<Claim>> {
        let Ok(api) = self.task.api()? else { return Ok(None) };
        Ok(unless_denied(Session { task: &self.task, api }.claim(volume).await)?.flatten())
    }

    async fn prepare_recovery(&self, lost: &VolumeId, claim: Option<&Claim>) -> Result<()> {
        self.explain(self.session()?.prepare_recovery(lost, claim).await)
    }

    async fn recover(&self, lost: &VolumeId, to: &Volume, claim: Option<&Claim>) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.explain(self.session()?.recover(lost, to, claim).await)
    }
}
