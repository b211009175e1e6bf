//! Brings the catalogs up to date with the pools that answer.
//!
//! Creates and deletes keep them current. This adds what those cannot: volumes from before there were catalogs,
//! imports, and all that a node missed while it was away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::protocol::{self, DropCatalog, Forget, ReplacePools, SetCatalog};
use super::survey::Present;
use super::{Cluster, Survey};
use crate::pool::catalog::{Catalog, Holdings, Summary, fingerprint};
use crate::volume::{NodeLabel, Result};

/// The mean time between two rounds in the whole cluster.
const INTERVAL: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(1);

impl Cluster {
    /// Goes on for as long as the runtime does.
    pub fn sync_catalogs_in_background(self: Arc<Self>) {
        tokio::spawn(async move {
            let mut retry = FIRST_RETRY;
            loop {
                let survey = self.sync_catalogs().await;
                // If this process is a node, every other node runs rounds too.
                let syncers = if self.own.is_some() { survey.present.len().max(1) } else { 1 };
                let pause = INTERVAL.mul_f64(syncers as f64 * (0.5 + fastrand::f64()));
                let is_whole = survey.absent_count() == 0;
                tokio::time::sleep(if is_whole { pause } else { retry.min(pause) }).await;
                retry = if is_whole { FIRST_RETRY } else { retry.min(pause) * 2 };
            }
        });
    }

    /// What fails is left for the next round.
    pub async fn sync_catalogs(&self) -> Survey {
        let survey = self.survey_pools().await;
        self.sync(&survey).await;
        survey
    }

    /// Makes sure that the nodes know each other before one of them gets a volume.
    pub async fn sync_if_unacquainted(&self, survey: &Survey) {
        let knows = |keeper: &Present, other: &Present| summary(keeper, other).is_some_and(|it| it.is_complete);
        if !keepers(survey).all(|(_, keeper)| keepers(survey).all(|(_, other)| knows(keeper, other))) {
            self.sync(survey).await;
        }
    }

    async fn sync(&self, survey: &Survey) {
        let _guard = self.syncing.lock().await;
        // The second pass takes back what was deleted while the first was under way.
        if self.copy_entries(survey, true).await {
            self.copy_entries(survey, false).await;
        }
        let sending: Vec<_> = keepers(survey).map(|(_, keeper)| report(keeper, tidy(survey, keeper))).collect();
        join_all(sending).await;
    }

    /// Whether any catalog differed from its pool.
    async fn copy_entries(&self, survey: &Survey, with_addresses: bool) -> bool {
        let fetching: Vec<_> = keepers(survey).map(|(_, keeper)| fetch(keeper)).collect();
        let with_fingerprint =
            |holdings: Holdings| (holdings.pool.node.clone(), (fingerprint(&holdings.entries), holdings));
        let all: BTreeMap<_, _> = join_all(fetching).await.into_iter().flatten().map(with_fingerprint).collect();
        if with_addresses {
            self.settle_namesakes(all.values().map(|(_, holdings)| holdings)).await;
        }
        let mut sending = Vec::new();
        for (node, keeper) in keepers(survey) {
            let Some((_, kept)) = all.get(node) else { continue };
            let is_current = |owner: &Present, print: &String| {
                let address = self.address_of(&owner.pool.node).filter(|_| with_addresses);
                // A catalog that was completed after the survey already has the current address.
                let has_moved = |it: &Summary| it.is_complete && address.is_some() && it.address != address;
                kept.catalogs.iter().any(|(pool, kept)| *pool == owner.pool && kept == print)
                    && !summary(keeper, owner).is_some_and(has_moved)
            };
            let owners = keepers(survey).filter_map(|(name, owner)| Some((owner, all.get(name)?)));
            let stale: Vec<_> = owners.filter(|(owner, (print, _))| !is_current(owner, print)).collect();
            if !stale.is_empty() {
                let copies: Vec<_> = stale.into_iter().map(|(_, (_, holdings))| self.copy_of(holdings)).collect();
                sending.push(report(keeper, async move {
                    for copy in copies {
                        keeper.member.ask_patiently(node, copy).await?;
                    }
                    Ok(())
                }));
            }
        }
        !join_all(sending).await.is_empty()
    }

    fn copy_of(&self, Holdings { pool, entries, unfinished, .. }: &Holdings) -> SetCatalog {
        let (address, unfinished) = (self.address_of(&pool.node), Some(unfinished.clone()));
        SetCatalog(Catalog { pool: pool.clone(), address, entries: entries.clone(), unfinished })
    }
}

/// The nodes that are present and keep catalogs.
fn keepers(survey: &Survey) -> impl Iterator<Item = (&NodeLabel, &Present)> {
    survey.present.iter().filter(|(_, present)| present.overview().is_some())
}

fn summary<'a>(keeper: &'a Present, of: &Present) -> Option<&'a Summary> {
    keeper.overview()?.catalogs.iter().find(|catalog| catalog.pool == of.pool)
}

/// Sends one node the rulings that it missed, and clears its obsolete catalogs.
async fn tidy(survey: &Survey, keeper: &Present) -> Result<()> {
    let (Some(overview), member, own) = (keeper.overview(), &keeper.member, &keeper.pool.node) else { return Ok(()) };
    for (node, latest) in survey.rulings() {
        if overview.rulings.get(&node) != Some(&latest) {
            member.ask_patiently(own, Forget { node, undo: !latest.is_forgotten, number: Some(latest.number) }).await?;
        }
    }
    // A node that knows no peers, as on Kubernetes, cannot tell who has left.
    let has_peers = keepers(survey).count() > 1;
    // The replaced pools are named, so that one fresh start does not excuse a later loss too.
    if overview.history.replaces_any && has_peers && survey.absent_count() == 0 {
        member.ask_patiently(own, ReplacePools(survey.other_pools_of(&keeper.pool))).await?;
    }
    let knows_all = has_peers && !survey.has_unnamed() && survey.discovery_failures.is_empty();
    for Summary { pool, holds_data, is_complete, .. } in &overview.catalogs {
        let (pool, is_given_up) = (pool.clone(), survey.is_given_up(pool));
        match survey.present.get(&pool.node) {
            Some(owner) if owner.pool == pool => {}
            Some(_) => member.ask_patiently(own, DropCatalog { pool, only_if_empty: !is_given_up }).await?,
            // Its address stays on record for as long as it may be listed.
            None if is_given_up && *holds_data => {
                let empty = Catalog { pool, address: None, entries: [].into(), unfinished: None };
                member.ask_patiently(own, SetCatalog(empty)).await?;
            }
            None if knows_all && !survey.knows(&pool.node) && (*is_complete || is_given_up) => {
                member.ask_patiently(own, DropCatalog { pool, only_if_empty: true }).await?;
            }
            None => {}
        }
    }
    Ok(())
}

async fn fetch(keeper: &Present) -> Option<Holdings> {
    let holdings = keeper.member.ask_patiently(&keeper.pool.node, protocol::Holdings).await.ok()?;
    (holdings.pool == keeper.pool).then_some(holdings)
}

async fn report(keeper: &Present, update: impl Future<Output = Result<()>>) {
    if let Err(error) = update.await {
        tracing::warn!(node = %keeper.pool.node, %error, "cannot bring a node's catalogs up to date");
    }
}
