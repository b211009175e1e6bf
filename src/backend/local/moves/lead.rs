//! Finds the moves that need a controller, and clears up after those that have ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::Mover;
use super::drive::{Drive, Shared};
use crate::peers::Survey;
use crate::peers::protocol::{DropIncoming, GiveUpLead, Incoming, TakeLead};
use crate::pool::Key;
use crate::pool::catalog::PoolRef;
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
            // If this process is a node, the others look too.
            let watchers = if self.cluster.is_node() { survey.present.len().max(1) } else { 1 };
            let pause = if busy.is_empty() { WHILE_IDLE } else { WHILE_MOVING }
                .mul_f64(watchers as f64 * (0.5 + fastrand::f64()));
            let own_pool = async {
                sleep(WHILE_MOVING).await;
                while !self.cluster.has_own_moves().await {
                    sleep(WHILE_MOVING).await;
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                () = self.has_news.notified() => {}
                () = own_pool, if self.cluster.is_node() => {}
            }
        }
    }

    /// Drives the moves that leave `node`, until there are none or another controller has the lead.
    async fn lead(self, node: NodeLabel) {
        let (shared, mut tasks) = (Arc::new(Shared::new()), JoinSet::new());
        let mut driven = BTreeMap::<MoveId, (AbortHandle, Move)>::new();
        loop {
            sleep(if driven.is_empty() { Duration::ZERO } else { RENEWAL }).await;
            while tasks.try_join_next().is_some() {}
            driven.retain(|_, (task, _)| !task.is_finished());
            let renewal = TakeLead { controller: self.name.clone(), remarks: shared.remarks.lock().clone() };
            let mut moves = match self.cluster.ask(&node, renewal).await {
                Ok(Some(moves)) => moves,
                Ok(None) => {
                    tasks.shutdown().await;
                    return self.stand_down(driven.into_values().map(|(_, it)| it).collect()).await;
                }
                // A move that has been handed over goes on without this node.
                Err(_) if !driven.is_empty() && !self.is_forgotten(&node).await => continue,
                Err(error) => return tracing::warn!(%node, %error, "cannot go on with its moves"),
            };
            moves.retain(|it| it.phase != Phase::Undone && is_only_about(it, &node));
            if !moves.iter().all(|it| self.can_drive(it)) {
                return drop(self.cluster.ask(&node, GiveUpLead(self.name.clone())).await);
            }
            moves.sort_by_key(|it| it.since);
            for it in moves {
                // One that waits for its turn would not notice that it has been cancelled.
                let is_undoing = it.phase == Phase::Undoing;
                if driven.get(&it.id).is_none_or(|(_, earlier)| is_undoing && earlier.phase != Phase::Undoing) {
                    let drive = Drive::new(self.clone(), shared.clone(), it.clone());
                    driven
                        .insert(it.id.clone(), (tasks.spawn(drive.run()), it))
                        .inspect(|(earlier, _)| earlier.abort());
                }
            }
            if driven.is_empty() {
                return drop(self.cluster.ask(&node, GiveUpLead(self.name.clone())).await);
            }
        }
    }

    /// A controller that stalled may have stopped a workload after its successor had ended the move.
    async fn stand_down(&self, moves: Vec<Move>) {
        for it in moves {
            let current = self.advance(&it, it.phase, None).await;
            if current.is_ok_and(|current| current.is_none_or(|current| current.phase.is_undone()))
                && let Err(error) = self.resume(&it).await
            {
                tracing::warn!(id = %it.id, %error, "cannot make sure that the workloads of a move run again");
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
            match survey.present.get(&it.from) {
                // Asked after the draft was seen, so a move that is not there has ended.
                Some(source) if source.pool.to_string() == it.from_pool => {
                    if self.advance(&it, it.phase, None).await?.is_some_and(|it| it.phase != Phase::Undone) {
                        continue;
                    }
                }
                None if survey.has_unnamed() || survey.absent().any(|node| *node == it.from) => continue,
                // The catalogs remember a node that has left with data, so this one was empty.
                None if !survey.forgotten.contains(&it.from) && it.phase != Phase::HandedOver => {}
                _ if !self.can_drive(&it) => continue,
                _ => self.salvage(&it).await?,
            }
            self.cluster.ask(node, DropIncoming { it, is_over: true }).await?;
        }
        Ok(())
    }

    /// The source's pool is gone for good, so a verified draft is the only copy, unless its move was undone unseen and
    /// a later one took the data elsewhere.
    async fn salvage(&self, it: &Move) -> Result<()> {
        let mut is_only_copy = it.phase.is_sealed();
        for key in it.items.iter().filter_map(|item| Key::in_id(&item.id)).filter(|_| it.phase == Phase::Sealed) {
            let survey = self.cluster.survey(&key).await;
            let is_another = |pool: &PoolRef| pool.node != it.from && pool.node != it.to && !survey.is_given_up(pool);
            is_only_copy &= !survey.catalogs().any(|catalog| catalog.has_it && is_another(&catalog.pool));
        }
        if !is_only_copy {
            return self.resume(it).await;
        }
        self.take_over(it).await?;
        self.cluster.sync_catalogs().await;
        Ok(())
    }
}

/// A node that has been broken into must not have another's workloads stopped or rebound.
fn is_only_about(it: &Move, node: &NodeLabel) -> bool {
    it.from == *node && it.items.iter().all(|item| Key::node_in(&item.id).as_ref() == Some(node))
}
