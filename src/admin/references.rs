//! Gives volumes and snapshots the names that they have in the orchestrator now. Their records may be out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Admin, SnapshotInfo, VolumeInfo};
use crate::volume::{Error, ErrorKind, Reference, Referent, Result};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct References {
    are_to_snapshots: bool,
    by_key: BTreeMap<String, Vec<Reference>>,
}

impl References {
    pub fn new(to: Referent, all: Vec<Reference>) -> Self {
        let mut it = Self { are_to_snapshots: matches!(to, Referent::Snapshots), ..Self::default() };
        for reference in all {
            it.by_key.entry(it.key(&reference.id)).or_default().push(reference);
        }
        it
    }

    pub fn all(&self) -> impl Iterator<Item = &Reference> {
        self.by_key.values().flatten()
    }

    pub fn to(&self, id: &str) -> &[Reference] {
        self.by_key.get(&self.key(id)).map_or(&[], Vec::as_slice)
    }

    /// One snapshot has many ids: with each node that it has lain on, and on LINSTOR with or without its place.
    fn key(&self, id: &str) -> String {
        let name = id.rsplit('/').next().and_then(|last| last.split('@').next());
        Reference::key(name.filter(|_| self.are_to_snapshots).unwrap_or(id))
    }

    /// The id that `typed` stands for, if it stands for only one.
    pub(super) fn id_of(&self, typed: &str) -> Option<&str> {
        let mut meant = self.by_key.values().filter_map(|all| all.iter().find(|it| it.goes_by(typed)));
        meant.next().filter(|_| meant.next().is_none()).map(|it| it.id.as_str())
    }

    pub(super) fn name_volumes(&self, volumes: &mut [VolumeInfo]) {
        let taken: BTreeSet<_> = self.all().filter_map(|it| it.known_as.as_ref()).collect();
        for volume in volumes {
            let claims = self.to(volume.id.as_str()).iter().filter_map(|it| it.known_as.as_ref());
            match claims.min_by_key(|claim| Some(*claim) != volume.claim.as_ref()) {
                Some(claim) => volume.claim = Some(claim.clone()),
                None => volume.displaced = volume.claim.as_ref().is_some_and(|claim| taken.contains(claim)),
            }
        }
    }

    pub(super) fn name_snapshot(&self, snapshot: SnapshotInfo) -> SnapshotInfo {
        SnapshotInfo { known_as: self.to(snapshot.id.as_str()).iter().find_map(|it| it.known_as.clone()), ..snapshot }
    }
}

impl Admin {
    /// Empty where there is no orchestrator.
    pub(super) async fn references(&self, to: Referent) -> Result<References> {
        let Some(orchestrator) = &self.orchestrator else { return Ok(References::default()) };
        Ok(References::new(to, in_time(orchestrator.references(to)).await?))
    }

    /// Ids and the names on record must work while the orchestrator is down, since that is when data is rescued.
    pub(super) async fn references_in_sight(&self, to: Referent) -> References {
        let outcome = self.references(to).await;
        outcome.inspect_err(|error| tracing::debug!(%error, "going by the names on record")).unwrap_or_default()
    }
}

pub(super) async fn in_time<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, question).await.unwrap_or_else(|_| {
        let problem = format!("the orchestrator gave no answer within {} s; check its servers", TIMEOUT.as_secs());
        Err(Error::Backend { kind: ErrorKind::Unreachable, cause: problem.into() })
    })
}
