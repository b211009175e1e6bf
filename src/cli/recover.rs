//! `stowage node recover`, which brings volumes back from their backups.

use clap::Args;
use serde_json::json;

use super::jobs::Job;
use super::output::{Confirmation, Format, or_dash, printable, table};
use super::{Driver, Exit, Failure, refuse};
use crate::admin::protocol;
use crate::backup::{Recovery, RecoveryOrder, RecoveryPlan, age};
use crate::settings::Result;
use crate::volume::{JobKind, NodeId};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage node recover worker-3 --dry-run
  stowage node recover worker-3
  stowage node recover --all")]
pub struct Recover {
    /// The node that is gone, or has lost its disk.
    #[arg(required_unless_present = "all")]
    node: Option<NodeId>,

    /// Every volume that has backups and is missing, as in a new cluster.
    #[arg(long, conflicts_with = "node")]
    all: bool,

    /// Only this volume, by its name or claim, or from this backup, by its id. May be repeated.
    #[arg(long, value_name = "VOLUME")]
    only: Vec<String>,

    /// The node to restore local volumes on [default: one with room, where their workload can run]
    #[arg(long, value_name = "NODE")]
    to: Option<NodeId>,

    /// Accept a latest backup that is torn.
    #[arg(long)]
    allow_torn: bool,

    /// Show what would be restored, and change nothing.
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    confirmation: Confirmation,
}

impl Recover {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let [node, to] = [&self.node, &self.to].map(|node| node.as_ref().map(NodeId::label));
        let order = RecoveryOrder { node, only: self.only.clone(), to, allow_torn: self.allow_torn };
        let mut plan = driver.client.ask(protocol::PlanRecovery(order)).await?;
        if self.dry_run || driver.output == Format::Table && !plan.items.is_empty() {
            driver
                .output
                .print(&plan, |plan| table([HEADER.map(String::from)].into_iter().chain(plan.items.iter().map(row))))?;
        }
        if !plan.deleted.is_empty() {
            let names = printable(&plan.deleted.join(", "));
            eprintln!(
                "stowage: left out, since they seem to have been deleted earlier (--only brings one back): {names}"
            );
        }
        if plan.items.is_empty() {
            let of = self.node.as_ref().map(|node| format!(" of node {node}")).unwrap_or_default();
            let why = if self.node.is_some() { ", as when the node is up or has another name" } else { "" };
            let problem = format!(
                "no volume{of} is missing that has a backup{why}; see `stowage node list` and `stowage backup list`"
            );
            return Err(Failure::new(Exit::NotFound, problem).into());
        }
        if let Some(node) = self.node.as_ref().filter(|_| self.only.is_empty()) {
            eprintln!("stowage: any other volume that node {node} held has no backup, and does not come back");
        }
        if !self.dry_run && plan.items.iter().any(|item| item.problem.is_none()) {
            self.begin(driver, &plan).await?;
            let mut volumes = Vec::new();
            for item in plan.items.iter_mut().filter(|item| item.problem.is_none()) {
                let subject = item.backup.as_ref().map_or("", |backup| &backup.of.volume_name);
                let job = Job { driver, kind: JobKind::Volume, subject };
                match job.follow(driver.client.ask(protocol::Recover(item.clone().into()))).await {
                    Ok(volume) => {
                        eprintln!("recovered {} as volume {}", printable(&item.label), volume.id);
                        volumes.push(volume);
                    }
                    // Ctrl-C is no failure of this volume's.
                    Err(error) if !error.is::<Failure>() => return Err(error),
                    Err(error) => item.problem = Some(error.to_string()),
                }
            }
            let outcome = json!({ "recovered": volumes, "items": plan.items });
            driver
                .output
                .print(&outcome, |_| format!("recovered {} of {} volumes", volumes.len(), plan.items.len()))?;
        }
        let left = |item: &Recovery| Some(printable(&format!("{}: {}", item.label, item.problem.as_ref()?)));
        match plan.items.iter().filter_map(left).collect::<Vec<_>>() {
            problems if problems.is_empty() => Ok(()),
            problems => refuse(format!("these are left out; a repeat goes on with them:\n  {}", problems.join("\n  "))),
        }
    }

    async fn begin(&self, driver: &Driver, plan: &RecoveryPlan) -> Result<()> {
        let given_up = match (&self.node, plan.forgets_node, plan.forgets_pool) {
            (Some(node), true, _) => format!("This declares node {node} gone for good, so make sure that it is off. "),
            (Some(node), _, true) => format!("This gives up the pool that node {node} has lost. "),
            _ => String::new(),
        };
        self.confirmation.ask(&format!("{given_up}What was written after these backups is not in them. Recover?"))?;
        match self.node.clone() {
            Some(node) if plan.forgets_node => {
                driver.client.ask(protocol::Forget { node, undo: false }).await.map(drop)
            }
            Some(node) if plan.forgets_pool => driver.client.ask(protocol::ForgetLostPool { node }).await.map(drop),
            _ => Ok(()),
        }
    }
}

const HEADER: [&str; 5] = ["VOLUME", "BACKUP", "MADE", "TO", "ACTION"];

fn row(item: &Recovery) -> [String; 5] {
    let action = match item {
        Recovery { problem: Some(_), .. } => "leave out",
        Recovery { existing: Some(_), .. } => "it exists; bind its claim",
        _ => "restore",
    };
    let made =
        |backup: &crate::volume::Backup| format!("{}{}", age(backup.created), if backup.torn { ", TORN" } else { "" });
    let backup = item.backup.as_ref();
    [
        item.label.clone(),
        or_dash(backup.map(|it| &it.id)),
        or_dash(backup.map(made)),
        or_dash(item.to.as_ref()),
        action.into(),
    ]
}
