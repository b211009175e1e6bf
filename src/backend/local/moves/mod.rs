//! Moves volumes between the nodes' pools. The pools keep all the state, so any controller can go on with a move.

mod drive;
mod lead;
mod plan;

use std::collections::BTreeSet;
use std::iter;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::Notify;

use crate::peers::protocol::{AdvanceMove, BeginMove, DropIncoming, Outgoing, SetEvacuating};
use crate::peers::{Cluster, Survey};
use crate::pool::{Key, MoveError};
use crate::volume::{
    Error, ErrorKind, Move, MoveStatus, Moves, NodeLabel, Orchestrator, Order, PartialList, Phase, Plan, Result,
};

const CANCELLED: &str = "it was cancelled";

#[derive(Clone)]
pub struct Mover {
    cluster: Arc<Cluster>,
    orchestrator: Option<Arc<dyn Orchestrator>>,
    /// Tells this process from any other controller.
    name: String,
    has_news: Arc<Notify>,
}

impl Mover {
    /// It also finishes the moves that other controllers have left, for as long as the runtime lasts.
    pub fn start(cluster: Arc<Cluster>, orchestrator: Option<Arc<dyn Orchestrator>>) -> Self {
        let mover = Self { cluster, orchestrator, name: format!("{:x}", fastrand::u64(..)), has_news: Arc::default() };
        tokio::spawn(mover.clone().watch());
        mover
    }

    async fn begin_now(self, order: Order) -> Result<Plan> {
        let mut plan = self.make_plan(&order).await?;
        if order.volumes.is_none() {
            self.cluster.ask(&order.from, SetEvacuating(true)).await?;
            // A volume may have been made meanwhile.
            plan = self.make_plan(&order).await?;
        }
        for it in &plan.moves {
            self.cluster.ask(&it.from, BeginMove(it.clone())).await?;
            self.has_news.notify_one();
        }
        Ok(plan)
    }

    /// Returns the move as it then is, or `None` if it is over.
    async fn advance(&self, it: &Move, to: Phase, reason: Option<String>) -> Result<Option<Move>> {
        self.cluster.ask(&it.from, AdvanceMove { id: it.id.clone(), from: it.phase, to, reason }).await
    }

    /// For a node that a person has named.
    async fn survey_with(&self, node: &NodeLabel) -> Result<Survey> {
        match self.cluster.survey_with(node, &Key::of_marker()).await {
            Err(Error::NotAPeer(_)) => Err(MoveError::NoSuchNode(node.clone()).into()),
            outcome => outcome,
        }
    }

    /// On success the target never puts them in place.
    async fn drop_drafts(&self, it: &Move) -> Result<()> {
        self.cluster.ask(&it.to, DropIncoming { it: it.clone(), is_over: false }).await
    }

    /// A move that an orchestrator has to follow is left to a controller that has one.
    fn can_drive(&self, it: &Move) -> bool {
        self.orchestrator.is_some() || !it.is_orchestrated
    }

    async fn is_forgotten(&self, node: &NodeLabel) -> bool {
        self.cluster.forgotten().await.contains(node)
    }
}

#[async_trait]
impl Moves for Mover {
    async fn plan(&self, order: &Order) -> Result<Plan> {
        self.make_plan(order).await
    }

    async fn begin(&self, order: &Order) -> Result<Plan> {
        tokio::spawn(self.clone().begin_now(order.clone())).await?
    }

    async fn list(&self) -> PartialList<MoveStatus> {
        let mut survey = self.cluster.survey_pools().await;
        let nodes: Vec<_> = survey.present.keys().filter(|node| survey.standing(node).is_ok()).cloned().collect();
        let answers = join_all(nodes.iter().map(|node| self.cluster.ask(node, Outgoing))).await;
        let (mut items, mut gaps) = (Vec::new(), iter::from_fn(|| survey.any_failure()).collect::<Vec<_>>());
        let mut heard = BTreeSet::new();
        for (node, answer) in nodes.into_iter().zip(answers) {
            match answer {
                Ok(moves) => {
                    items.extend(moves);
                    heard.insert(node);
                }
                Err(error) => gaps.push(error),
            }
        }
        PartialList { items, gaps, nodes: Some(heard) }
    }

    async fn cancel(&self, mut it: Move) -> Result<()> {
        while !it.phase.is_undone() {
            if it.phase == Phase::HandedOver {
                self.drop_drafts(&it).await?;
            }
            let too_late = || MoveError::TooLate(it.to.clone());
            it = self.advance(&it, Phase::Undoing, Some(CANCELLED.into())).await?.ok_or_else(too_late)?;
        }
        self.has_news.notify_one();
        Ok(())
    }

    async fn reopen(&self, node: NodeLabel) -> Result<()> {
        match self.survey_with(&node).await?.standing(&node) {
            Err(error) if error.kind() == ErrorKind::Blocked => Ok(()),
            _ => self.cluster.ask(&node, SetEvacuating(false)).await,
        }
    }
}
