//! Finds the moves that need a controller, and clears up after those that have ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::Mover;
use super::drive::{Drive, Shared};
use crate::peers::Survey;
use crate::peers::protocol::{DropIncoming, GiveUpLead, Incoming, TakeLead};
use crate::pool::Key;
use crate::volume::{Move, MoveId, NodeLabel, Phase, Result};

const WHILE_IDLE: Duration = Duration::from_secs(15);
const WHILE_MOVING: Duration = Duration::from_secs(2);
const RENEWAL: Duration = Duration::from_millis(500);

impl Mover {
    pub(super) async fn watch(self) {
        let (mut tasks, mut leads) = (JoinSet::new(), BTreeMap::<NodeLabel, AbortHandle>::new());
        loop {
            let survey = self.cluster.survey_pools().await;
            while tasks.try_join_next().is_some() {}
            leads.retain(|_, lead| !lead.is_finished());
            let has_moves = |node: &&NodeLabel| survey.standing(node).is_ok_and(|it| it.has_moves);
            let busy: Vec<_> = survey.present.keys().filter(has_moves).collect();
            for &node in &busy {
                leads.entry(node.clone()).or_insert_with(|| tasks.spawn(self.clone().lead(node.clone())));
            }
            for &node in &busy {
                if let Err(error) = self.clear_up(node, &survey).await {
                    tracing::warn!(%node, %error, "cannot yet clear up after a move");
                }
            }
            // A node that is down may come back with a move half done.
            let is_idle = busy.is_empty() && survey.absent_count() == 0;
            let _ = timeout(if is_idle { WHILE_IDLE } else { WHILE_MOVING }, self.has_news.notified()).await;
        }
    }

    /// Drives the moves that leave `node`, until there are none or another controller has the lead.
    async fn lead(self, node: NodeLabel) {
        let (shared, mut tasks) = (Arc::new(Shared::default()), JoinSet::new());
        let mut driven = BTreeMap::<MoveId, (AbortHandle, bool)>::new();
        loop {
            sleep(if driven.is_empty() { Duration::ZERO } else { RENEWAL }).await;
            while tasks.try_join_next().is_some() {}
            driven.retain(|_, (task, _)| !task.is_finished());
            let renewal = TakeLead { controller: self.name.clone(), remarks: shared.remarks.lock().clone() };
            let mut moves = match self.cluster.ask(&node, renewal).await {
                Ok(Some(moves)) => moves,
                Ok(None) => return,
                // A move that has been handed over goes on without this node.
                Err(_) if !driven.is_empty() && !self.is_forgotten(&node).await => continue,
                Err(error) => return tracing::warn!(%node, %error, "cannot go on with its moves"),
            };
            moves.retain(|it| it.phase != Phase::Undone && is_only_about(it, &node));
            moves.sort_by_key(|it| it.since);
            for it in moves {
                // One that waits for its turn would not notice that it has been cancelled.
                let is_undoing = it.phase == Phase::Undoing;
                if driven.get(&it.id).is_none_or(|(_, was_undoing)| *was_undoing != is_undoing) {
                    let (id, drive) = (it.id.clone(), Drive { mover: self.clone(), shared: shared.clone(), it });
                    driven.insert(id, (tasks.spawn(drive.run()), is_undoing)).inspect(|(earlier, _)| earlier.abort());
                }
            }
            if driven.is_empty() {
                return drop(self.cluster.ask(&node, GiveUpLead(self.name.clone())).await);
            }
        }
    }

    /// Deals with what is on its way to `node` and that no other node will ever finish.
    async fn clear_up(&self, node: &NodeLabel, survey: &Survey) -> Result<()> {
        for it in self
            .cluster
            .ask(node, Incoming)
            .await?
            .into_iter()
            .filter(|it| it.to == *node && is_only_about(it, &it.from))
        {
            if survey.present.contains_key(&it.from) {
                // Asked after the draft was seen, so a move that is not there has ended.
                if self.advance(&it, it.phase, None).await?.is_some_and(|it| it.phase != Phase::Undone) {
                    continue;
                }
            } else if survey.forgotten.contains(&it.from) {
                self.salvage(&it).await?;
            } else {
                continue;
            }
            self.cluster.ask(node, DropIncoming { id: it.id, is_over: true }).await?;
        }
        Ok(())
    }

    /// The source is gone for good, so a verified draft is the only copy that there is.
    async fn salvage(&self, it: &Move) -> Result<()> {
        if it.phase.is_sealed() { self.take_over(it).await.map(drop) } else { self.resume(it).await }
    }
}

/// A node that has been broken into must not have another's workloads stopped or rebound.
fn is_only_about(it: &Move, node: &NodeLabel) -> bool {
    it.from == *node && it.items.iter().all(|item| Key::node_in(&item.id).as_ref() == Some(node))
}
