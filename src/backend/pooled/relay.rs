//! Chooses the node for an export or an import, and has it run there.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc};

use super::contents::check_name_is_free;
use crate::peers::{Cluster, Member, Survey};
use crate::pool::{EntryKind, Key, MoveError};
use crate::volume::{ContentSource, Error, Name, NodeLabel, Result, TransferError};

pub struct Relay {
    cluster: Arc<Cluster>,
    /// Held from an import's last check of its name until its volume exists.
    finishing: Mutex<()>,
}

/// A node that knows how to run a transfer for another process.
pub struct Runner {
    node: NodeLabel,
    link: Arc<crate::peers::Link>,
}

impl Relay {
    pub(super) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, finishing: Mutex::default() }
    }

    /// `None` if the export is for `here`, this process's own node, to run.
    pub async fn exporter(&self, source: &ContentSource, here: Option<&NodeLabel>) -> Result<Option<Runner>> {
        let found = Key::from_id(EntryKind::of(source), source.id()).filter(|_| self.cluster.keeps_catalogs);
        let Some((key, Some(owner))) = found else { return self.importer(None, here).await };
        let mut survey = self.cluster.survey(&key).await;
        // A snapshot keeps its id when it moves.
        let holder = survey.successor(&owner).unwrap_or(&owner).clone();
        if Some(&holder) == here {
            return Ok(None);
        }
        survey = self.cluster.insist_on(&holder, &key, survey).await?;
        runner(&survey, holder)
    }

    /// `None` if the import is for `here` to run. A process with no node of its own takes the one with the most room.
    pub async fn importer(&self, wanted: Option<&NodeLabel>, here: Option<&NodeLabel>) -> Result<Option<Runner>> {
        if here.is_some() && wanted.is_none_or(|node| Some(node) == here) {
            return Ok(None);
        }
        let mut survey = match wanted {
            Some(node) => self.cluster.survey_with(node, &Key::of_marker()).await?,
            None => self.cluster.survey_pools().await,
        };
        let room = |node: &&NodeLabel| (survey.takes_copies(node), survey.standing(node).ok().map(|it| it.room));
        let Some(node) = wanted.or_else(|| survey.present.keys().max_by_key(room)).cloned() else {
            return Err(survey.any_failure().unwrap_or(Error::NoPeers));
        };
        if survey.forgotten.contains(&node) {
            return Err(Error::Forgotten(node));
        }
        if survey.standing(&node).is_ok_and(|it| it.is_evacuating) {
            return Err(MoveError::Evacuating(node).into());
        }
        runner(&survey, node)
    }

    pub async fn export<T: DeserializeOwned>(
        &self,
        Runner { node, link }: Runner,
        request: &impl Serialize,
        out: mpsc::Sender<Vec<u8>>,
    ) -> Result<T> {
        let report = link.relay(Some(&node), serde_json::to_vec(request)?, stream::empty(), Some(out)).await?;
        Ok(serde_json::from_str(report.get())?)
    }

    /// The node may know no peers, so the name is checked here: first, and again before the node is told that the
    /// archive has ended, without which it makes no volume.
    pub async fn import<T: DeserializeOwned>(
        &self,
        Runner { node, link }: Runner,
        name: &Name,
        request: &impl Serialize,
        data: impl Stream<Item = Vec<u8>>,
    ) -> Result<T> {
        let is_local = self.cluster.keeps_catalogs;
        let check = async || if is_local { check_name_is_free(&self.cluster, name).await } else { Ok(()) };
        check().await?;
        let mut guard = None;
        let last_check = stream::once(async {
            guard = Some(self.finishing.lock().await);
            check().await.map(|()| Vec::new())
        });
        let report =
            link.relay(Some(&node), serde_json::to_vec(request)?, data.map(Ok).chain(last_check), None).await?;
        drop(guard);
        if is_local {
            // The other nodes must know the name as taken, should that one go down.
            self.cluster.sync_catalogs().await;
        }
        Ok(serde_json::from_str(report.get())?)
    }
}

fn runner(survey: &Survey, node: NodeLabel) -> Result<Option<Runner>> {
    match survey.present.get(&node).map(|present| (&present.member, &present.status.standing)) {
        Some((Member::Peer(link), Some(_))) => Ok(Some(Runner { node, link: link.clone() })),
        Some((Member::Peer(_), None)) => Err(TransferError::CannotRelay(node).into()),
        Some((Member::Own(_), _)) => Ok(None),
        None => Err(Error::NotAPeer(node)),
    }
}
