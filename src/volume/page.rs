//! Listing in pages.

use std::num::NonZeroUsize;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Page {
    /// The `next` of the page before.
    pub token: Option<String>,
    pub limit: Option<NonZeroUsize>,
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Listing<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { items: Vec::new(), next: None }
    }
}

impl Page {
    /// What would fill this page, if `listing` has left it short and more follows.
    pub fn rest_after<T>(&self, listing: &Listing<T>) -> Option<Self> {
        let limit = NonZeroUsize::new(self.limit?.get().saturating_sub(listing.items.len()))?;
        Some(Self { token: Some(listing.next.clone()?), limit: Some(limit) })
    }

    /// Takes one page from items that are in the order of their tokens and start after this page's token. A token
    /// marks a place in that order, so no item is repeated or skipped when others come and go between pages.
    pub fn fill<T, E>(
        &self,
        sorted: impl Iterator<Item = Result<T, E>>,
        token_of: impl Fn(&T) -> String,
    ) -> Result<Listing<T>, E> {
        let limit = self.limit.map_or(usize::MAX, NonZeroUsize::get);
        let mut items = sorted.take(limit.saturating_add(1)).collect::<Result<Vec<_>, _>>()?;
        let more = items.len() > limit;
        items.truncate(limit);
        let next = items.last().filter(|_| more).map(token_of);
        Ok(Listing { items, next })
    }
}
