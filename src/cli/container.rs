//! What `stowage serve` makes of the container that it runs in.

use std::path::Path;

use super::Result;
use super::settings::Serve;
pub use crate::host::container::Container;

impl Container {
    pub fn detect(settings: &Serve) -> Option<Self> {
        Self::around(settings.kubernetes.kubernetes)
    }

    /// Refuses a pool that would be lost with the container. A pool that cannot be looked at is left for its first
    /// use to report, since the driver must still be able to unmount.
    pub fn check_pool_lasts(&self, pool: &Path) -> Result<()> {
        let Ok(Some(place)) = self.fleeting_place(pool) else { return Ok(()) };
        let (path, fix) = (pool.display(), self.how_to_keep(pool));
        Err(format!("the pool {path} lies {place}, so its volumes would be lost; {fix}").into())
    }
}
