//! Lists and figures of all pools. One that does not answer in time leaves a mark, and does not hold up the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::Pools;
use crate::pool::{Key, OpenPool, Pool};
use crate::volume::{
    Condition, Error, Listing, Page, PoolName, PoolUsage, Result, Size, Snapshot, Volume, VolumeId, uninterrupted,
};

/// A pool of 10,000 volumes is read in less.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Pools {
    async fn ask_extras<T: Send + 'static>(
        &self,
        work: impl Fn(&OpenPool) -> Result<T> + Clone + Send + 'static,
    ) -> BTreeMap<PoolName, Result<T>> {
        let ask = |pool: &Pool| {
            let (pool, name, work) = (pool.clone(), pool.name().clone(), work.clone());
            let (watchdog, hung) = (pool.read_watchdog.clone(), pool.hung());
            let answer = uninterrupted((), move || watchdog.run(TIMEOUT, move || work(&pool.root()?))?.ok_or(hung)?);
            async { (name, answer.await) }
        };
        join_all(self.extras.iter().map(ask)).await.into_iter().collect()
    }

    /// A controller merges the pages of all nodes, and so takes one that is not full for the last.
    pub(super) async fn list_volumes(&self, page: Page) -> Result<Listing<Volume>> {
        let mut listing = self.list_some_volumes(page.clone()).await?;
        while let Some(rest) = page.rest_after(&listing) {
            let Listing { items, next } = self.list_some_volumes(rest).await?;
            listing.items.extend(items);
            listing.next = next;
        }
        Ok(listing)
    }

    /// The default pool has a pointer for each volume of the others, so it alone decides where a page ends.
    async fn list_some_volumes(&self, page: Page) -> Result<Listing<Volume>> {
        let (own, unlimited) = (page.clone(), Page { limit: None, ..page });
        let mut listing = self.home.read(move |root| root.list_volumes(&own)).await?;
        let last = listing.next.as_deref().and_then(Key::in_id);
        let mut extras = self.ask_extras(move |root| root.volumes_up_to(&unlimited, last.as_ref())).await;
        listing.items.retain_mut(|volume| {
            match volume.description.pool.as_ref().and_then(|name| extras.get_mut(name)) {
                Some(Ok(found)) => return found.remove(&volume.id).map(|real| *volume = real).is_some(),
                Some(Err(error)) => volume.condition = Condition::Abnormal(error.to_string()),
                None => {}
            }
            true
        });
        Ok(listing)
    }

    /// CSI cannot list a snapshot as out of reach, so those of a pool that does not answer are logged and left out.
    pub(super) async fn list_all_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        let list = {
            let page = page.clone();
            move |root: &OpenPool| root.list_snapshots(of.as_ref(), &page)
        };
        let Listing { mut items, next } = self.home.read(list.clone()).await?;
        let mut has_more = next.is_some();
        for (pool, answer) in self.ask_extras(list).await {
            match answer {
                Ok(listing) => {
                    has_more |= listing.next.is_some();
                    items.extend(listing.items);
                }
                Err(Error::NoPool { .. }) => {}
                Err(error) => tracing::warn!(%pool, %error, "left a pool's snapshots out of the list"),
            }
        }
        items.sort_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        // One that is changing pools is in both for a moment.
        items.dedup_by(|one, other| one.id == other.id);
        let mut merged = page.fill(items.into_iter().map(Result::Ok), |snapshot| snapshot.id.to_string())?;
        merged.next = merged.next.or(merged.items.last().filter(|_| has_more).map(|last| last.id.to_string()));
        Ok(merged)
    }

    /// Leaves out those whose disk this node has never had.
    pub(super) async fn usages(&self) -> Result<Vec<PoolUsage>> {
        let (own, extras) = tokio::join!(self.home.read(|root| root.usage()), self.ask_extras(|root| root.usage()));
        let extras = extras.into_iter().filter_map(|(name, usage)| match usage {
            Ok(usage) => Some(usage),
            Err(Error::NoPool { .. }) => None,
            Err(error) => Some(PoolUsage {
                node: self.home.owner().cloned(),
                name: name.to_string(),
                size_bytes: Size(0),
                granted_bytes: Size(0),
                used_bytes: Size(0),
                free_bytes: Size(0),
                grantable_bytes: Some(Size(0)),
                problem: Some(error.to_string()),
            }),
        });
        Ok([own?].into_iter().chain(extras).collect())
    }
}
