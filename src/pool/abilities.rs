//! What the pool's filesystem can do, found out by trying.

use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use super::{OpenPool, Pool};
use crate::host::files::nameless_file;
use crate::host::tree::{self, Method};
use crate::host::{Context, space};
use crate::volume::Result;

#[derive(Default)]
pub struct Abilities {
    reflinks: OnceLock<bool>,
    fallocate: OnceLock<bool>,
}

/// A try that fails, as on a full pool, is repeated the next time.
fn remember(known: &OnceLock<bool>, attempt: impl FnOnce() -> Result<bool>) -> Option<bool> {
    known.get().copied().or_else(|| attempt().ok().map(|found| *known.get_or_init(|| found)))
}

impl OpenPool<'_> {
    pub fn has_reflinks(&self) -> bool {
        remember(&self.pool.abilities.reflinks, || Ok(self.pool.try_copy()? == Method::Reflink)).unwrap_or(false)
    }

    pub fn can_reserve(&self) -> bool {
        let attempt =
            || Ok(space::allocate(&nameless_file(&self.folder)?, 0..4096).doing(|| "reserve a block".into())?);
        remember(&self.pool.abilities.fallocate, attempt).unwrap_or(true)
    }
}

impl Pool {
    /// Writes a file and copies it, and says how that was done. Neither file outlasts the call.
    pub fn try_copy(&self) -> Result<Method> {
        let pool = self.as_it_is()?.folder;
        let (source, copy) = (nameless_file(&pool)?, nameless_file(&pool)?);
        source.write_all_at(&[1; 4096], 0).doing(|| "write to a file in the pool".into())?;
        Ok(tree::copy_file(&source, &copy)?)
    }
}
