//! `stowage volume move`, which takes a local volume to another node or pool.

use clap::Args;

use super::report::{check_complete, label};
use crate::admin::protocol;
use crate::cli::moves::{self, Outcome, plan_table};
use crate::cli::output::printable;
use crate::cli::{Driver, bad_arguments, refuse};
use crate::pool::Key;
use crate::settings::Result;
use crate::volume::{Move, MovedItem, NodeId, Order, Phase, PoolName, VolumeId};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume move data --to worker-2
  stowage volume move shop/data-postgres-0 --to worker-2 --rate 50MB
  stowage volume move data --pool fast
  stowage volume move data --cancel")]
pub struct Command {
    /// Its name, claim or id. Volumes that a workload uses with it go too.
    volume: String,

    /// The node that is to have it [default: its own]
    #[arg(long, value_name = "NODE", required_unless_present_any = ["cancel", "pool"], conflicts_with = "cancel")]
    to: Option<NodeId>,

    /// The pool that is to have it [default: the one with the name of its present pool]
    #[arg(long, value_name = "NAME", conflicts_with = "cancel")]
    pool: Option<PoolName>,

    #[command(flatten)]
    flags: moves::Flags,
}

impl Command {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        driver.controller()?;
        let moves = driver.client.ask(protocol::Moves).await?;
        let running: Vec<_> = moves.items.into_iter().map(|it| it.it).filter(|it| it.phase != Phase::Undone).collect();
        let (id, name) = self.find(driver, &running).await?;
        let its_move = running.into_iter().find(|it| it.volumes().contains(&id));
        if self.flags.cancel {
            let Some(it) = its_move else {
                check_complete(&moves.gaps)?;
                return refuse(format!("volume {name} is not being moved; its move may have ended already"));
            };
            return self.flags.cancel_all(driver, vec![it]).await;
        }
        let Some(to) = self.to.as_ref().map(NodeId::label).or(Key::node_in(id.as_str())) else {
            return bad_arguments(format!(
                "only the local backend has several pools, and this is {}",
                driver.info.backend
            ));
        };
        let from = Key::node_in(id.as_str()).unwrap_or(to.clone());
        let place = self.pool.as_ref().map_or(format!("on node {to}"), |pool| format!("in pool {pool} on node {to}"));
        let is_there = || Outcome::default().report(driver, Some(format!("volume {name} is {place} already")));
        if from == to && self.pool.is_none() && its_move.is_none() && driver.features().is_node_local {
            return is_there();
        }
        let order = Order {
            from,
            volumes: Some(vec![id.clone()]),
            to: Some(to.clone()),
            pool: self.pool.clone(),
            rate: self.flags.rate,
        };
        let plan = match self.flags.dry_run {
            true => driver.client.ask(protocol::PlanMoves(order)).await?,
            false => driver.client.ask(protocol::BeginMoves(order)).await?,
        };
        // Its earlier move has ended meanwhile.
        if plan.moves.is_empty() && plan.obstacles.is_empty() {
            return match Key::node_in(driver.volume(self.volume.trim()).await?.id.as_str()) {
                Some(node) if node == to => is_there(),
                _ => refuse(format!("volume {name} has just changed nodes; run the command again")),
            };
        }
        let shown = (!plan.moves.is_empty()).then(|| plan_table(&plan));
        let is_waited_for = self.flags.waits();
        shown.iter().filter(|_| is_waited_for).for_each(|table| eprintln!("{table}"));
        let outcome = self.flags.run_to_end(driver, plan, &format!("stowage volume move {id} --cancel")).await?;
        outcome.report(driver, shown.filter(|_| !is_waited_for))
    }

    /// A volume that is being moved is found even while it shows on both nodes, or while one of them is down.
    async fn find(&self, driver: &Driver, running: &[Move]) -> Result<(VolumeId, String)> {
        let named = self.volume.trim();
        let goes_by =
            |it: &&MovedItem| [Some(&it.id), Some(&it.name), it.claim.as_ref()].contains(&Some(&named.into()));
        let items = running.iter().flat_map(|it| &it.items).filter(|it| !it.is_snapshot);
        match items.filter(goes_by).collect::<Vec<_>>()[..] {
            [item] => Ok((item.id.parse()?, printable(&item.label()))),
            _ => driver.volume(named).await.map(|volume| (volume.id.clone(), label(&volume))),
        }
    }
}
