//! Keeps a repository's snapshots, indexes and folder listings on the node, so that a backup need not fetch them anew.
//!
//! They are kept as they are stored, encrypted and under their digests. So nothing in the cache can be wrong unnoticed,
//! and no failure of it is an error.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustic_core::Id;

use super::storage::id_of;
use crate::host::{self, files};
use crate::volume::Mutex;

const KEPT_UNUSED: Duration = Duration::from_secs(3 * 24 * 3600);

pub struct Cache {
    folder: File,
    /// The files that this process has written, or has found to be sound.
    sound: Mutex<BTreeSet<Id>>,
}

impl Cache {
    pub fn new(folder: File) -> Self {
        let _ = files::remove_older_than(&files::path_through(&folder), KEPT_UNUSED);
        Self { folder, sound: Mutex::default() }
    }

    fn path(&self, id: &Id) -> PathBuf {
        files::path_through(&self.folder).join(id.to_hex().as_str())
    }

    /// With `only_fresh`, it gives only what this process has fetched.
    pub fn get(&self, id: &Id, range: Option<Range<u32>>, only_fresh: bool) -> Option<Bytes> {
        let (file, is_sound) = (File::open(self.path(id)).ok()?, self.sound.lock().contains(id));
        if let Some(range) = range.clone().filter(|_| is_sound) {
            let mut part = vec![0; range.len()];
            return file.read_exact_at(&mut part, range.start.into()).ok().map(|()| part.into());
        }
        let content =
            fs::read(self.path(id)).ok().filter(|content| (is_sound || !only_fresh) && id_of(content) == *id)?;
        let _ = file.set_modified(SystemTime::now());
        self.sound.lock().insert(*id);
        match range {
            Some(range) => content.get(range.start as usize..range.end as usize).map(Bytes::copy_from_slice),
            None => Some(content.into()),
        }
    }

    pub fn put(&self, id: &Id, content: &[u8]) {
        let Ok(draft) = host::random_name().map(|name| self.path(id).with_extension(name)) else { return };
        match fs::write(&draft, content).and_then(|()| fs::rename(&draft, self.path(id))) {
            Ok(()) => drop(self.sound.lock().insert(*id)),
            Err(_) => drop(fs::remove_file(draft)),
        }
    }
}
