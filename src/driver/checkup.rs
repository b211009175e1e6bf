//! A driver examines itself for `stowage doctor`, since only it has its credentials, its peers and its container.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::sync::watch;

use crate::admin::{CheckupOrder, DriverInfo, Examiner};
use crate::backend::Backend;
use crate::backup::Backups;
use crate::doctor::propagation::PROPAGATION;
use crate::doctor::{self, Check, Checks, Finding, MOUNTS_NOTHING, RESCUED, Timeout, skip_all};
use crate::host::Namespace;
use crate::host::container::Container;
use crate::kubernetes::kubelet::{self, Obstacle};
use crate::{kubernetes, nomad};

const REGISTRATION: Check = Check("kubelet.registration");

static PROBING: Timeout = Timeout::of_seconds(10);
static READING: Timeout = Timeout::of_seconds(5);

pub struct Checkup {
    pub info: DriverInfo,
    pub backend: Arc<Backend>,
    pub backups: Arc<Backups>,
    pub container: Option<Container>,
    pub namespace: Namespace,
    pub registration: Option<watch::Receiver<Option<Obstacle>>>,
    pub nomad: Option<Arc<nomad::Task>>,
}

#[async_trait]
impl Checks for Checkup {
    async fn run(&self) -> Vec<Finding> {
        let Backend { controller, checks, .. } = &*self.backend;
        let of_nomad = self.nomad.as_ref().map(|task| nomad::checks::volumes(task, controller.as_deref()));
        let of_backups = self.backups.examine(self.info.pool.as_deref());
        let (node, backend, backups, nomad) =
            tokio::join!(self.of_node(), checks.run(), of_backups, OptionFuture::from(of_nomad));
        self.signed([node, backend, backups, nomad.unwrap_or_default()].concat())
    }
}

#[async_trait]
impl Examiner for Checkup {
    async fn for_controller(&self, order: CheckupOrder) -> Vec<Finding> {
        let of_node = async {
            let own = self.of_node().await;
            let Some(directory) = self.info.kubelet_dir.clone() else { return own };
            let of_kubelet = match kubernetes::checks::find(Some(directory)).await {
                Ok(home) => kubernetes::checks::examine(home, &own).await,
                Err(findings) => findings,
            };
            [own, of_kubelet].concat()
        };
        let of_backups = self.backups.examine_access(self.info.pool.as_deref(), order.repository);
        self.signed(<[_; 3]>::from(tokio::join!(of_node, self.backend.checks.run(), of_backups)).concat())
    }
}

impl Checkup {
    fn signed(&self, findings: Vec<Finding>) -> Vec<Finding> {
        findings.into_iter().map(|finding| Finding { driver: Some(self.info.driver.clone()), ..finding }).collect()
    }

    async fn of_node(&self) -> Vec<Finding> {
        if self.info.node.is_none() {
            return [doctor::skip_machine(), skip_all(&[REGISTRATION, PROPAGATION], MOUNTS_NOTHING)].concat();
        }
        let machine = doctor::examine_machine(self.backend.features, self.container.as_ref());
        let (rescued, propagation) = tokio::join!(self.rescued(), self.propagation());
        [machine, rescued, vec![self.registration(), propagation]].concat()
    }

    /// The driver's own folder in the kubelet's directory.
    fn kubelet_folder(&self) -> Option<PathBuf> {
        Some(kubelet::plugin_folder(self.info.kubelet_dir.as_ref()?, &self.info.driver))
    }

    fn registration(&self) -> Finding {
        let fix =
            "start the kubelet, see what its log says of the driver, and check any kubeletDir against its --root-dir";
        match self.registration.as_ref().map(|obstacle| obstacle.borrow().clone()) {
            None => REGISTRATION.skipped("the driver runs without --kubernetes"),
            Some(None) => REGISTRATION.ok("the kubelet has registered the driver"),
            Some(Some(obstacle)) => REGISTRATION.failure(obstacle.to_string(), fix),
        }
    }

    async fn propagation(&self) -> Finding {
        match (self.info.kubelet_dir.clone().zip(self.kubelet_folder()), &self.container) {
            _ if !self.namespace.is_own() => Ok(PROPAGATION.ok("mounts are made in the kubelet's own namespace")),
            (Some((directory, folder)), _) => {
                PROBING.run(move || kubernetes::checks::propagation(&directory, &folder)).await
            }
            (None, Some(Container::Nomad { .. })) => PROBING.run(nomad::checks::propagation).await,
            (None, _) => {
                Ok(PROPAGATION.skipped("the driver knows no orchestrator's folder; each publish proves its mount"))
            }
        }
        .unwrap_or_else(|error| PROPAGATION.cannot_tell(error))
    }

    /// A node with no pool keeps rescued files in the folder that its orchestrator gives it.
    async fn rescued(&self) -> Vec<Finding> {
        if self.info.pool.is_some() {
            return Vec::new();
        }
        let Some(folder) = self.kubelet_folder().or_else(|| self.container.as_ref()?.lasting_folder()) else {
            return vec![RESCUED.skipped("cannot tell: look for a folder named rescued beside the driver's socket")];
        };
        let namespace = self.namespace.clone();
        let read = move || namespace.enter(|| Ok(vec![doctor::rescued(&folder.join("rescued"))]));
        RESCUED.or_cannot_tell(READING.run(read).await)
    }
}
