//! LINSTOR's remotes, and the backups in those that are S3 buckets.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::ids::{Remote, RemoteKind, SnapshotAddress};
use super::model::Backup;
use super::snapshot_options::Shipping;
use super::{Api, Error, Tolerate, code};
use crate::volume::Result;

pub const REMOTES: &str = "remotes";

impl Api {
    pub(super) async fn remotes(&self) -> Result<Vec<Remote>> {
        #[derive(Deserialize)]
        struct Named {
            remote_name: String,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Lists {
            s3_remotes: Vec<Named>,
            linstor_remotes: Vec<Named>,
        }
        let Lists { s3_remotes, linstor_remotes } = self.get(&[REMOTES], &[]).await?;
        let of = |kind, all: Vec<Named>| all.into_iter().map(move |one| Remote { kind, name: one.remote_name });
        Ok(of(RemoteKind::S3, s3_remotes).chain(of(RemoteKind::Linstor, linstor_remotes)).collect())
    }

    /// A remote that exists keeps its settings, as it does upstream.
    pub(super) async fn ensure_remote(&self, shipping: &Shipping) -> Result<()> {
        if self.remotes().await?.iter().any(|known| known.is_called(&shipping.remote.name)) {
            return Ok(());
        }
        let kind = if shipping.remote.kind == RemoteKind::S3 { "s3" } else { "linstor" };
        let outcome = self.post(&[REMOTES, kind], shipping.new_remote()?).await;
        Ok(outcome.or_if(|error| error.has_code(code::REMOTE_EXISTS))?)
    }

    /// LINSTOR takes the resource's name as a prefix, so the answer is filtered again.
    pub(super) async fn backups(
        &self,
        remote: &Remote,
        resource: Option<&str>,
        snapshot: Option<&str>,
    ) -> Result<Vec<Backup>> {
        #[derive(Deserialize)]
        struct List {
            #[serde(default)]
            linstor: BTreeMap<String, Backup>,
        }
        let filters = [("rsc_name", resource), ("snap_name", snapshot)];
        let query: Vec<_> = filters.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let list: List = self.get(&[REMOTES, &remote.name, "backups"], &query).await?;
        let is = |wanted: Option<&str>, name: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
        let is_meant = |one: &Backup| is(resource, &one.origin_rsc) && is(snapshot, &one.origin_snap);
        Ok(list.linstor.into_values().filter(is_meant).collect())
    }

    /// The whole backup that a snapshot id stands for. All buckets are searched for an id that names none of this
    /// cluster's remotes, since it may come from an old release or from another cluster.
    pub(super) async fn find_backup(&self, address: &SnapshotAddress) -> Result<Option<(Remote, Backup)>> {
        self.search_buckets(&self.buckets_for(address).await?, address, |backup| backup.restorable).await
    }

    /// Whole or not. A backup of the same name in another bucket than the id's is someone else's copy.
    pub(super) async fn find_backup_to_delete(&self, address: &SnapshotAddress) -> Result<Option<(Remote, Backup)>> {
        let buckets = self.buckets_for(address).await?;
        if let Some(Remote { kind: RemoteKind::S3, name }) = &address.remote
            && !buckets.iter().any(|known| known.is_called(name))
        {
            let fix = "make it again with `linstor remote create s3`, or set the deletion policy Retain";
            return Err(
                Error::LeftAlone(format!("LINSTOR has no remote {name} to delete the backup from; {fix}")).into()
            );
        }
        let found = self.search_buckets(&buckets, address, |_| true).await?;
        if let Some((remote, backup)) = found.as_ref().filter(|_| address.source.is_none() && buckets.len() > 1) {
            let id = format!("S3://{}/{}/{}", remote.name, backup.origin_rsc, address.name);
            let fix = format!("if it is {id}, delete it by that id, or else set the deletion policy Retain");
            return Err(Error::LeftAlone(format!("the id {} names no bucket; {fix}", address.name)).into());
        }
        Ok(found)
    }

    /// Empty for an id that cannot mean a backup.
    async fn buckets_for(&self, address: &SnapshotAddress) -> Result<Vec<Remote>> {
        let mut remotes = if address.may_be_in_s3() { self.remotes().await? } else { Vec::new() };
        remotes.retain(|remote| remote.kind == RemoteKind::S3);
        Ok(remotes)
    }

    async fn search_buckets(
        &self,
        buckets: &[Remote],
        address: &SnapshotAddress,
        counts: fn(&Backup) -> bool,
    ) -> Result<Option<(Remote, Backup)>> {
        let named = address.remote.as_ref().filter(|it| buckets.iter().any(|one| one.is_called(&it.name)));
        let (resource, name) = (address.source.as_ref().map(|source| &*source.resource), &address.name);
        for remote in named.map_or(buckets, std::slice::from_ref) {
            let mut found = self.backups(remote, resource, Some(name)).await?;
            found.retain(counts);
            if found.iter().any(|backup| backup.origin_rsc != found[0].origin_rsc) {
                let id = format!("S3://{}/<volume>/{name}", remote.name);
                return Err(Error::LeftAlone(format!("several volumes have a backup {name}; name it as {id}")).into());
            }
            if let Some(backup) = found.pop() {
                return Ok(Some((remote.clone(), backup)));
            }
        }
        Ok(None)
    }

    /// Refuses while a newer backup builds on this one. The orchestrator's retries then take a chain from its end.
    pub(super) async fn delete_backup(&self, remote: &Remote, backup: &Backup) -> Result<()> {
        let chain = self.backups(remote, Some(&backup.origin_rsc), None).await?;
        if let Some(newer) = chain.iter().find(|other| other.base() == Some(&backup.id)) {
            let (own, newer) = (&backup.origin_snap, &newer.origin_snap);
            return Err(Error::LeftAlone(format!("the backup of {newer} builds on {own}; delete {newer} first")).into());
        }
        Ok(self.delete(&[REMOTES, &remote.name, "backups"], &[("id", &backup.id)]).await?)
    }
}
