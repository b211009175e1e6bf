//! Looks for the data behind each thing that the orchestrator refers to. Only a lookup by id proves that it is gone.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use super::attention::INCOMPLETE;
use crate::admin::{Admin, References, VolumeInfo};
use crate::doctor::{Check, Finding, shell_word};
use crate::volume::{Error, ErrorKind, NodeInfo, Reference, Referent, Result};

const MISSING: Check = Check("volume.missing");
const UNREACHABLE: Check = Check("volume.unreachable");
const LOST_SNAPSHOT: Check = Check("snapshot.lost");

const READ_AT_ONCE: usize = 8;

impl Admin {
    /// Adds to `volumes` those that exist and are in no list, such as folders that stowage did not make.
    pub(super) async fn audit_volumes(
        &self,
        references: &References,
        volumes: &mut Vec<VolumeInfo>,
        moving: &BTreeSet<String>,
        nodes: &[NodeInfo],
    ) -> Vec<Finding> {
        let mut listed: BTreeSet<_> = volumes.iter().map(|volume| Reference::key(volume.id.as_str())).collect();
        let is_unlisted = |it: &&Reference| !listed.contains(&Reference::key(&it.id)) && !moving.contains(&it.id);
        let unlisted: Vec<_> = references.all().filter(is_unlisted).cloned().collect();
        let lookups = stream::iter(unlisted).map(|it| async move {
            let lookup = async { self.backend.controller()?.get(it.id.parse()?).await };
            (self.unless_silent(&it.id, nodes, lookup).await, it)
        });
        let mut findings = Vec::new();
        for (outcome, it) in lookups.buffered(READ_AT_ONCE).collect::<Vec<_>>().await {
            match outcome {
                Ok(volume) => volumes.extend(listed.insert(Reference::key(volume.id.as_str())).then(|| volume.into())),
                Err(error) => findings.push(self.explain_volume(&it, &error).about(&it.id)),
            }
        }
        findings
    }

    fn explain_volume(&self, Reference { known_as, holder, removal, .. }: &Reference, error: &Error) -> Finding {
        let way_back = match (known_as.as_ref().filter(|_| self.backups.repository.is_some()), error) {
            (None, _) => String::new(),
            (Some(_), Error::WentWithNode(node)) => {
                format!("restore its backup with `stowage node recover {}`, or ", shell_word(node.as_str()))
            }
            (Some(name), _) => format!("see `stowage backup list {}` for a backup to restore, or ", shell_word(name)),
        };
        if is_gone(error) {
            let problem = format!("{holder} has no data: {}", cause(error));
            let finding = MISSING.failure(problem, format!("{way_back}give it up with `{removal}`"));
            return if known_as.is_some() { finding } else { finding.into_warning() };
        }
        UNREACHABLE.failed_with(format!("{holder} cannot be reached: {error}"), "put that right")
    }

    pub(super) async fn audit_snapshots(&self, nodes: &[NodeInfo]) -> Result<Vec<Finding>> {
        let (controller, references) = (self.backend.controller()?, self.references(Referent::Snapshots).await?);
        let mut unlisted: Vec<_> = references.all().cloned().collect();
        if !unlisted.is_empty() && self.backend.features.copies {
            let listed = controller.survey_snapshots().await?.items;
            let listed: BTreeSet<_> = listed.iter().map(|it| Reference::key(it.id.as_str())).collect();
            unlisted.retain(|it| !listed.contains(&Reference::key(&it.id)));
        }
        let lookups = stream::iter(unlisted).map(|Reference { id, holder, removal, .. }| async move {
            let lookup = async { controller.get_snapshot(id.parse()?).await };
            let finding = match self.unless_silent(&id, nodes, lookup).await.err()? {
                error if is_gone(&error) => LOST_SNAPSHOT.failure(
                    format!("{holder} has no data: {}", cause(&error)),
                    format!("take a new one, and run `{removal}`"),
                ),
                error => INCOMPLETE.cannot_tell(format!("{holder}: {error}")),
            };
            Some(finding.about(id))
        });
        Ok(lookups.buffered(READ_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect())
    }

    /// A node that has just been silent is not waited for again, once for each of its volumes.
    async fn unless_silent<T>(
        &self,
        id: &str,
        nodes: &[NodeInfo],
        lookup: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let node = self.backend.controller()?.node_of(id);
        match (nodes.iter().find(|it| it.name == node && !it.answers), node) {
            (Some(NodeInfo { forgotten: true, .. }), Some(node)) => match lookup.await {
                Err(error) if error.kind() == ErrorKind::Unreachable => Err(Error::WentWithNode(node)),
                outcome => outcome,
            },
            (Some(_), Some(node)) => {
                let verb = if self.backups.repository.is_some() { "recover" } else { "forget" };
                let command = format!("stowage node {verb} {}", shell_word(node.as_str()));
                let problem = format!("node {node} is down; start it, or if it is gone for good, run `{command}`");
                Err(Error::Backend { kind: ErrorKind::Unreachable, cause: problem.into() })
            }
            _ => lookup.await,
        }
    }
}

/// Nothing has an id that is malformed.
fn is_gone(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid)
}

/// Without the advice, which is for someone who has mistyped an id.
fn cause(error: &Error) -> String {
    let text = error.to_string();
    text.split_once("; ").map_or(&*text, |(cause, _)| cause).into()
}
