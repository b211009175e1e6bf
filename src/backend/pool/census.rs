//! What the pool holds, as far as that is cheap to find out: no directory volume is read.

use std::time::SystemTime;

use super::entry::Entry;
use super::record::Kind;
use super::{Pool, Shelf};
use crate::host::space::Space;
use crate::volume::{Result, Size};

pub struct Census {
    /// The sound ones.
    pub volumes: Vec<Tally>,
    pub damaged: u64,
    pub taken: SystemTime,
}

/// Kept small, since there is one in memory for each volume.
pub struct Tally {
    pub id: Box<str>,
    pub name: Box<str>,
    pub claim: Option<Box<str>>,
    pub size: Size,
    /// `None` for a directory.
    pub used: Option<Size>,
}

/// These block, and take no lock.
impl Pool {
    pub fn space(&self) -> Result<Space> {
        self.root().and_then(|_open| Ok(Space::at(self.path())?))
    }

    pub fn census(&self) -> Result<Census> {
        let (root, taken) = (self.root()?, SystemTime::now());
        let keys = root.keys(Shelf::Volumes)?;
        let mut census = Census { volumes: Vec::with_capacity(keys.len()), damaged: 0, taken };
        for key in keys {
            match root.read(&key).and_then(|found| found.map(tally).transpose()) {
                Ok(found) => census.volumes.extend(found),
                // It was deleted between two looks.
                Err(_) if matches!(root.read(&key), Ok(None)) => {}
                Err(_) => census.damaged += 1,
            }
        }
        // Had the filesystem gone meanwhile, the rest of the volumes would have seemed deleted or damaged.
        self.open_folder().map(|_| census)
    }
}

fn tally(entry: Entry) -> Result<Tally> {
    entry.check_content()?;
    let used = (entry.record.kind == Kind::Image).then(|| entry.used()).transpose()?;
    let Entry { id, record, .. } = entry;
    let (name, claim) = (record.name.as_str().into(), record.claim.as_deref().map(Into::into));
    Ok(Tally { id: id.as_str().into(), name, claim, size: record.size, used })
}
