//! Brings the catalogs up to date with the pools that answer.
//!
//! Creates and deletes keep them current. This adds what those cannot: volumes from before there were catalogs,
//! imports, and all that a node missed while it was away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::survey::Present;
use super::{Cluster, Request, Survey};
use crate::backend::pool::catalog::{Catalog, Holdings, Summary, fingerprint};
use crate::volume::NodeLabel;

/// Between two rounds in the whole cluster.
const INTERVAL: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(1);

impl Cluster {
    /// Goes on for as long as the runtime does.
    pub fn sync_catalogs_in_background(self: Arc<Self>) {
        tokio::spawn(async move {
            let mut retry = FIRST_RETRY;
            loop {
                let survey = self.sync_catalogs().await;
                // Where this process is a node, all the others take their turns too.
                let takers = if self.has_pool() { survey.present.len().max(1) } else { 1 };
                let pause = INTERVAL.mul_f64(takers as f64 * (0.5 + fastrand::f64()));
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
        let _turn = self.syncing.lock().await;
        // The second pass takes back what was deleted while the first was under way.
        if self.copy_entries(survey, true).await {
            self.copy_entries(survey, false).await;
        }
        let sending: Vec<_> = keepers(survey).map(|(_, keeper)| send(keeper, tidying(survey, keeper))).collect();
        join_all(sending).await;
    }

    /// Whether any catalog differed from its pool.
    async fn copy_entries(&self, survey: &Survey, with_addresses: bool) -> bool {
        let fetching: Vec<_> = keepers(survey).map(|(_, keeper)| fetch(keeper)).collect();
        let with_print = |holdings: Holdings| (holdings.pool.node.clone(), (fingerprint(&holdings.entries), holdings));
        let all: BTreeMap<_, _> = join_all(fetching).await.into_iter().flatten().map(with_print).collect();
        let mut sending = Vec::new();
        for (node, keeper) in keepers(survey) {
            let Some((_, kept)) = all.get(node) else { continue };
            let is_current = |owner: &Present, print: &String| {
                let address = self.address_of(&owner.pool.node).filter(|_| with_addresses);
                // A catalog that was completed after the survey got its address then.
                let has_moved = |it: &Summary| it.is_complete && address.is_some() && it.address != address;
                kept.catalogs.iter().any(|(pool, kept)| *pool == owner.pool && kept == print)
                    && !summary(keeper, owner).is_some_and(has_moved)
            };
            let owners = keepers(survey).filter_map(|(name, owner)| Some((owner, all.get(name)?)));
            let stale: Vec<_> = owners.filter(|(owner, (print, _))| !is_current(owner, print)).collect();
            if !stale.is_empty() {
                sending
                    .push(send(keeper, stale.into_iter().map(|(_, (_, holdings))| self.copy_of(holdings)).collect()));
            }
        }
        !join_all(sending).await.is_empty()
    }

    fn copy_of(&self, Holdings { pool, entries, unfinished, .. }: &Holdings) -> Request {
        let (address, unfinished) = (self.address_of(&pool.node), Some(unfinished.clone()));
        Request::SetCatalog(Catalog { pool: pool.clone(), address, entries: entries.clone(), unfinished })
    }
}

/// The nodes that are present and keep catalogs.
fn keepers(survey: &Survey) -> impl Iterator<Item = (&NodeLabel, &Present)> {
    survey.present.iter().filter(|(_, present)| present.overview().is_some())
}

fn summary<'a>(keeper: &'a Present, of: &Present) -> Option<&'a Summary> {
    keeper.overview()?.catalogs.iter().find(|catalog| catalog.pool == of.pool)
}

/// The requests that tell one node of the rulings it missed, and rid it of what no longer counts.
fn tidying(survey: &Survey, keeper: &Present) -> Vec<Request> {
    let Some(overview) = keeper.overview() else { return Vec::new() };
    // A node that knows no peers, as on Kubernetes, cannot tell who has left.
    let has_company = keepers(survey).count() > 1;
    let knows_all = has_company && !survey.has_unnamed() && survey.roster_failures.is_empty();
    let tidy = |Summary { pool, holds_data, is_complete, .. }: &Summary| {
        let (pool, is_given_up) = (pool.clone(), survey.is_given_up(pool));
        match survey.present.get(&pool.node) {
            Some(owner) if owner.pool == pool => None,
            Some(_) => Some(Request::DropCatalog { pool, only_if_empty: !is_given_up }),
            // Its address stays on record for as long as it may be listed.
            None if is_given_up && *holds_data => {
                Some(Request::SetCatalog(Catalog { pool, address: None, entries: [].into(), unfinished: None }))
            }
            None if knows_all && !survey.knows(&pool.node) && (*is_complete || is_given_up) => {
                Some(Request::DropCatalog { pool, only_if_empty: true })
            }
            None => None,
        }
    };
    // Naming the pools that starting afresh gave up keeps it from covering a later loss too.
    let has_heard_all = has_company && survey.absent_count() == 0;
    let replaced = (overview.history.replaces_any && has_heard_all).then(|| survey.other_pools_of(&keeper.pool));
    let missed = survey.rulings().into_iter().filter(|(node, latest)| overview.rulings.get(node) != Some(latest));
    let missed = missed.map(|(node, it)| Request::Forget { node, undo: !it.is_forgotten, number: Some(it.number) });
    missed.chain(replaced.map(Request::ReplacePools)).chain(overview.catalogs.iter().filter_map(tidy)).collect()
}

async fn fetch(keeper: &Present) -> Option<Holdings> {
    let holdings: Holdings = keeper.member.ask_patiently(&keeper.pool.node, &Request::Holdings).await.ok()?;
    (holdings.pool == keeper.pool).then_some(holdings)
}

async fn send(keeper: &Present, requests: Vec<Request>) {
    let node = &keeper.pool.node;
    for request in requests {
        if let Err(error) = keeper.member.ask_patiently::<()>(node, &request).await {
            tracing::warn!(%node, %error, "cannot bring a node's catalogs up to date");
            return;
        }
    }
}
