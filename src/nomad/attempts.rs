//! A file for each create that Nomad has had no answer to, which tells its repetition from a second use of the name.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::{self, files};
use crate::volume::{Result, VolumeId, VolumeSpec, digest};

/// Since the last try. A later one may well be someone else's.
const LIFETIME: Duration = Duration::from_secs(60 * 60);

pub struct Attempt {
    file: PathBuf,
    request: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    request: String,
    earlier: BTreeSet<VolumeId>,
}

impl Attempt {
    pub fn new(folder: &Path, spec: &VolumeSpec) -> Result<Self> {
        Ok(Self { file: folder.join(digest(spec.name.as_str())), request: digest(&serde_json::to_string(spec)?) })
    }

    /// Returns those of the `present` volumes that no try of this request can have made. A list that is not complete
    /// is not kept, since the volumes that it lacks would later pass for this request's.
    pub fn begin(&self, mut present: BTreeSet<VolumeId>, is_complete: bool) -> Result<BTreeSet<VolumeId>> {
        let folder = self.file.with_file_name("");
        remove_expired(&folder);
        let last = files::read(&self.file)?.and_then(|json| serde_json::from_slice::<Record>(&json).ok());
        match last.filter(|last| last.request == self.request) {
            Some(last) => present.retain(|id| last.earlier.contains(id)),
            None if is_complete => {}
            None => return Ok(self.end().map(|()| present)?),
        }
        let record = Record { request: self.request.clone(), earlier: present };
        files::make_private_folder(&folder)?;
        files::replace(&self.file, &serde_json::to_vec(&record)?)?;
        Ok(record.earlier)
    }

    pub fn end(&self) -> host::Result<()> {
        if files::exists(&self.file)? {
            files::remove(&self.file)?;
            files::sync_parent(&self.file)?;
        }
        Ok(())
    }
}

fn remove_expired(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > LIFETIME) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
