//! What the pool's filesystem can do, found out by trying.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::OnceLock;

use super::{OpenPool, Pool};
use crate::host::tree::{self, Method};
use crate::host::{self, Context, files, space};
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

/// Few network filesystems have `O_TMPFILE`. There the file has a name for a moment.
pub fn nameless_file(folder: &File) -> host::Result<File> {
    let (folder, mut options) = (files::path_through(folder), File::options());
    options.read(true).write(true).mode(0o600);
    let made = match options.clone().custom_flags(libc::O_TMPFILE).open(&folder) {
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            let path = folder.join(format!(".doctor-{}", host::random_name()?));
            options.create_new(true).open(&path).and_then(|file| fs::remove_file(&path).map(|()| file))
        }
        other => other,
    };
    made.doing(|| "make a file in the pool".into())
}
