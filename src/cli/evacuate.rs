//! `stowage node evacuate`, which takes all local volumes off a node.

use clap::Args;

use super::Driver;
use super::moves::{self, Outcome, plan_table};
use super::output::{Confirmation, printable};
use crate::admin::protocol;
use crate::settings::Result;
use crate::volume::{NodeId, Order, Phase};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage node evacuate worker-3
  stowage node evacuate worker-3 --yes --rate 50MB
  stowage node evacuate worker-3 --cancel")]
pub struct Evacuate {
    /// The node's id. It takes no new volumes until this is cancelled.
    node: NodeId,

    /// Put everything on this node [default: spread it over the nodes that have room]
    #[arg(long, value_name = "NODE", conflicts_with = "cancel")]
    to: Option<NodeId>,

    #[command(flatten)]
    flags: moves::Flags,

    #[command(flatten)]
    confirmation: Confirmation,
}

impl Evacuate {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let Self { flags, confirmation, .. } = self;
        let (node, to) = (self.node.label(), self.to.as_ref().map(NodeId::label));
        if flags.cancel {
            driver.client.ask(protocol::ReopenNode(node.clone())).await?;
            eprintln!("node {node} is open to new volumes");
            let moves = driver.client.ask(protocol::Moves).await?.items.into_iter().map(|status| status.it);
            return flags
                .cancel_all(driver, moves.filter(|it| it.from == node && it.phase != Phase::Undone).collect())
                .await;
        }
        let order = Order { from: node.clone(), volumes: None, to, pool: None, rate: flags.rate };
        let plan = driver.client.ask(protocol::PlanMoves(order.clone())).await?;
        let shown = if plan.moves.is_empty() { format!("nothing moves from node {node}") } else { plan_table(&plan) };
        if flags.dry_run {
            if !plan.obstacles.is_empty() {
                eprintln!("{shown}");
            }
            return flags.run_to_end(driver, plan, "").await?.report(driver, Some(shown));
        }
        eprintln!("{shown}");
        plan.obstacles.iter().for_each(|obstacle| eprintln!("left behind: {}", printable(obstacle)));
        confirmation.ask(&format!("Evacuate node {node}? It takes no new volumes afterwards."))?;

        let (how_to_cancel, mut moved) = (format!("stowage node evacuate {node} --cancel"), Vec::new());
        // The node is called empty only after a plan has found nothing on it.
        let outcome = loop {
            let plan = driver.client.ask(protocol::BeginMoves(order.clone())).await?;
            let mut outcome = flags.run_to_end(driver, plan, &how_to_cancel).await?;
            let is_last = outcome.moved.is_empty() || !outcome.undone.is_empty();
            moved.append(&mut outcome.moved);
            if is_last {
                break Outcome { moved, ..outcome };
            }
        };
        let state = if outcome.pending.is_empty() { "is empty" } else { "is being evacuated" };
        outcome.report(driver, Some(format!("node {node} {state}, and takes no new volumes")))
    }
}
