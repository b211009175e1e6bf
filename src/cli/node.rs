//! `stowage node`: the nodes that keep a pool.

use clap::{Args, Subcommand};
use serde_json::json;

use super::evacuate::Evacuate;
use super::output::{Confirmation, or_dash, table};
use super::recover::Recover;
use super::{Driver, Options};
use crate::admin::protocol;
use crate::settings::Result;
use crate::volume::{Absence, NodeId, NodeInfo, NodeLabel};

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    options: Options,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show which nodes answer, and which are forgotten.
    #[command(after_help = "Example:\n  stowage node list")]
    List,
    /// Move all local volumes and snapshots off a node, and give it no new ones.
    Evacuate(Evacuate),
    /// Restore the volumes of a node that is gone, or of a whole cluster, from their backups, and give them to their claims.
    Recover(Recover),
    /// Free the shared volumes that a stopped node had mounted, so that their workloads can run elsewhere.
    #[command(after_help = "Example:\n  stowage node release worker-3")]
    Release {
        /// The node's id.
        node: NodeId,

        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Declare a node gone for good: its local volumes count as deleted, and its shared ones as unmounted.
    #[command(after_help = "Examples:\n  stowage node forget worker-3\n  stowage node forget worker-3 --undo\n  \
                      stowage node forget worker-3 --lost-pool")]
    Forget {
        /// The node's id.
        node: NodeId,

        /// Take it back, before a node with this id joins again.
        #[arg(long)]
        undo: bool,

        /// Keep the node, and give up only the pool that it has lost, with the volumes and snapshots in it.
        #[arg(long, conflicts_with = "undo")]
        lost_pool: bool,

        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub async fn run(Command { options, action }: Command) -> Result<()> {
    let driver = Driver::connect(&options).await?;
    let client = &driver.client;
    match action {
        Action::Evacuate(evacuate) => evacuate.run(&driver).await,
        Action::Recover(recover) => recover.run(&driver).await,
        Action::List => {
            let nodes = client.ask(protocol::Nodes).await?;
            let rows = [HEADER.map(String::from)].into_iter().chain(nodes.iter().map(row));
            options.output.print(&json!({ "items": nodes }), |_| table(rows))
        }
        Action::Release { node, confirmation } => {
            confirmation.ask(&format!(
                "Free the volumes of node {node}? Other nodes may then write or delete them, so make sure that it is off."
            ))?;
            let volumes = client.ask(protocol::Release { node: node.clone(), absence: Absence::Off }).await?;
            options.output.print(&json!({ "node": node, "released": volumes }), |_| match volumes.as_slice() {
                [] => format!("no volume is held by a node named {node}"),
                _ => volumes.iter().map(|id| format!("released volume {id}")).collect::<Vec<_>>().join("\n"),
            })
        }
        Action::Forget { node, lost_pool: true, confirmation, .. } => {
            confirmation
                .ask(&format!("Give up the pool that node {node} has lost? What it held counts as deleted."))?;
            let keepers = client.ask(protocol::ForgetLostPool { node: node.clone() }).await?;
            let outcome = json!({ "node": node, "forgotten": false, "recorded_on": keepers });
            options.output.print(&outcome, |_| format!("node {node} goes on with its new pool"))
        }
        Action::Forget { node, undo, confirmation, .. } => {
            if !undo {
                let effect = match driver.features() {
                    it if it.is_node_local || it.attaches => {
                        "Deleting its volumes will then succeed without reaching its disk."
                    }
                    _ => "Other nodes may then delete or write what it has mounted, so make sure that it is off.",
                };
                confirmation.ask(&format!("Declare node {node} gone for good? {effect}"))?;
            }
            let keepers = client.ask(protocol::Forget { node: node.clone(), undo }).await?;
            let outcome = json!({ "node": node, "forgotten": !undo, "recorded_on": keepers });
            let (not, reached) =
                (if undo { "not " } else { "" }, keepers.iter().map(NodeLabel::as_str).collect::<Vec<_>>());
            options.output.print(&outcome, |_| format!("node {node} is {not}forgotten on {}", reached.join(", ")))
        }
    }
}

pub const HEADER: [&str; 3] = ["NODE", "STATE", "PROBLEM"];

pub fn row(node: &NodeInfo) -> [String; 3] {
    let state = match (node.answers, node.forgotten) {
        (true, false) if node.problem.is_some() => "up, without its pool",
        (true, false) if node.evacuating => "up, takes no volumes",
        (true, false) => "up",
        (false, false) => "down",
        (false, true) => "forgotten",
        (true, true) => "forgotten, but up",
    };
    [or_dash(node.name.as_ref()), state.into(), or_dash(node.problem.as_ref())]
}
