//! `stowage doctor`: asks each driver on this node to examine itself and its peers, examines the rest, and prints the findings.

mod examiner;
pub mod report;
mod sockets;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures_util::future::{OptionFuture, join_all};
use serde_json::json;
use sockets::Socket;
use tokio::time::timeout;

use super::Options;
use crate::admin::{DriverInfo, protocol};
use crate::backend::{self, BackendKind};
use crate::doctor::{self, Check, Finding, Status};
use crate::host::container::Container;
use crate::kubernetes::checks as kubelet;
use crate::kubernetes::kubelet::Home;
use crate::settings::{Result, choice, host_name, path};

const DRIVER: Check = Check("driver.answers");

const DEFAULT_POOL: &str = "/var/lib/stowage";
const GREETING_TIME: Duration = Duration::from_secs(5);
/// Longer than the driver's own limits add up to.
const CHECKUP_TIME: Duration = Duration::from_secs(45);
/// The controller first waits for the backup repository, and then for the nodes.
const NODES_TIME: Duration = Duration::from_secs(80);

const EXAMPLES: &str = "\
Examples:
  stowage doctor
  stowage doctor --pool /mnt/disk --output json
  kubectl stowage doctor
  nomad-stowage doctor

Run it as root. It changes nothing, and exits with 1 if a check fails.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Command {
    #[command(flatten)]
    options: Options,

    /// A pool to check even if no driver serves it [default: /var/lib/stowage, if no driver is found]
    #[arg(long, env = "STOWAGE_POOL", value_name = "DIR", value_parser = path)]
    pool: Option<PathBuf>,

    /// The kubelet's directory [default: found from the kubelet's process, or from a driver]
    #[arg(long, env = "STOWAGE_KUBELET_DIR", value_name = "DIR", value_parser = path)]
    kubelet_dir: Option<PathBuf>,

    /// The backend to check this machine for, if no driver answers: local, shared, linstor or hcloud.
    #[arg(long, env = "STOWAGE_BACKEND", default_value = "local", value_parser = choice::<BackendKind>)]
    backend: BackendKind,

    /// Do not have the other nodes checked.
    #[arg(long)]
    this_node: bool,

    #[arg(long, hide = true)]
    examiner: bool,
}

pub async fn run(command: Command) -> Result<()> {
    if command.examiner {
        return examiner::report(command.examine().await);
    }
    let findings = examiner::spawn()?;
    command.options.output.print(&json!({ "items": findings }), |_| report::for_people(&findings))?;
    check_passed(&findings)
}

pub fn check_passed(findings: &[Finding]) -> Result<()> {
    let failed: BTreeSet<_> = findings.iter().filter(|one| one.status == Status::Failure).map(|one| &*one.id).collect();
    if failed.is_empty() { Ok(()) } else { Err(format!("failed: {}", Vec::from_iter(failed).join(", ")).into()) }
}

impl Command {
    async fn examine(&self) -> Result<Vec<Finding>> {
        let mut home = kubelet::find(self.kubelet_dir.clone()).await;
        let sockets = sockets::find(self.options.endpoint.clone(), home.as_ref().ok())?;
        let (mut findings, mut drivers) = (Vec::new(), Vec::new());
        for outcome in join_all(sockets.iter().map(|socket| self.ask(socket))).await {
            match outcome {
                Ok((driver, checkup)) => {
                    findings.extend(checkup);
                    drivers.push(driver);
                }
                Err(problem) => findings.push(*problem),
            }
        }
        if sockets.is_empty() {
            let fix =
                "start one with `stowage serve`, or give its socket with --endpoint; to find one, run this as root";
            findings.push(DRIVER.warning("no driver answers, so this checks the machine alone", fix));
        }
        let of_driver = drivers.iter().find_map(|driver| driver.kubelet_dir.clone());
        if home.is_err() && self.kubelet_dir.is_none() && of_driver.is_some() {
            home = kubelet::find(of_driver).await;
        }
        findings.extend(self.examine_unserved(&drivers, !sockets.is_empty(), home.as_ref().ok()).await?);
        let (own, of_other_nodes): (Vec<_>, Vec<_>) = findings.into_iter().partition(|one| one.node.is_none());
        let of_kubelet = match home {
            Ok(home) => kubelet::examine(home, &own).await,
            Err(findings) => findings,
        };
        let of_other_nodes = of_other_nodes.into_iter().filter(|one| is_news(one, &own)).collect();
        Ok([own, of_kubelet, of_other_nodes].concat())
    }

    /// Runs the checks that no driver ran. A driver that has a socket may be running even if it did not answer.
    async fn examine_unserved(
        &self,
        drivers: &[DriverInfo],
        has_socket: bool,
        home: Option<&Home>,
    ) -> Result<Vec<Finding>> {
        let (features, mut pool, mut findings) = (self.backend.features(), self.pool.clone(), Vec::new());
        if drivers.is_empty() {
            findings = doctor::examine_machine(features, Container::around(false).as_ref());
            pool = pool.or((!features.attaches && !has_socket).then(|| DEFAULT_POOL.into()));
        }
        if let Some(pool) = pool.filter(|pool| drivers.iter().all(|driver| driver.pool.as_ref() != Some(pool))) {
            let (node, namespace) = (host_name()?.label(), home.map(Home::namespace).unwrap_or_default());
            findings.extend(backend::examine_pool(pool, node, namespace, has_socket).await);
        }
        Ok(findings)
    }

    async fn ask(&self, socket: &Socket) -> std::result::Result<(DriverInfo, Vec<Finding>), Box<Finding>> {
        let options = Options { endpoint: Some(socket.endpoint.clone()), output: self.options.output };
        let silence = |time: Duration| format!("it is silent after {} s", time.as_secs());
        let asking = async {
            let greeting = async {
                let client = options.connect().await?;
                Result::<_>::Ok((client.ask(protocol::Describe).await?, client))
            };
            let (driver, client) = timeout(GREETING_TIME, greeting).await.map_err(|_| silence(GREETING_TIME))??;
            let nodes = (driver.has_peers && !self.this_node).then(|| client.ask(protocol::CheckNodes));
            let (checkup, nodes) = tokio::join!(
                timeout(CHECKUP_TIME, client.ask(protocol::Checkup)),
                timeout(NODES_TIME, OptionFuture::from(nodes))
            );
            let checkup = checkup.map_err(|_| silence(CHECKUP_TIME))??;
            let nodes = nodes.map_err(|_| silence(NODES_TIME))?.transpose()?.unwrap_or_default();
            Result::<_>::Ok((driver, [checkup, nodes].concat()))
        };
        let (driver, checkup) = asking.await.map_err(|error| socket.explain(DRIVER, &*error))?;
        let DriverInfo { version, backend, .. } = &driver;
        let role = driver.node.as_ref().map_or("a controller".into(), |node| format!("node {node}"));
        let answers = DRIVER.ok(format!("stowage {version}, backend {backend}, {role}")).about(&socket.name);
        let answers = Finding { driver: Some(driver.driver.clone()), ..answers };
        Ok((driver, [vec![answers], checkup].concat()))
    }
}

/// What every node finds of the cluster is said once.
fn is_news(found: &Finding, own: &[Finding]) -> bool {
    let is_of_cluster = found.id.starts_with("peers.") || found.id == "backend.volumes";
    let is_same = |it: &Finding| (&it.id, &it.subject, it.status) == (&found.id, &found.subject, found.status);
    !(is_of_cluster && (found.status == Status::Skipped || own.iter().any(is_same)))
}
