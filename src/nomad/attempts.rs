//! A file for each create whose answer Nomad has not had. It tells a retry from a second use of the name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::{self, files};
use crate::volume::{ControllerBackend, NodeLabel, PartialList, Result, VolumeId, VolumeSpec, digest};

/// How long a record lasts after the last try. A later request may well be someone else's.
const LIFETIME: Duration = Duration::from_secs(60 * 60);

/// The backend's volumes, as far as they can be listed.
#[derive(Serialize, Deserialize)]
pub struct Existing {
    pub ids: BTreeSet<VolumeId>,
    /// The nodes that gave a list. `None` where one list has all volumes.
    pub nodes: Option<BTreeSet<NodeLabel>>,
}

impl Existing {
    pub async fn list(backend: &dyn ControllerBackend) -> Result<Self> {
        let PartialList { items, nodes, .. } = backend.survey_volumes().await?;
        let mut all = Self { ids: BTreeSet::new(), nodes };
        all.ids =
            items.into_iter().map(|volume| volume.id).filter(|id| all.covers(backend.node_of(id.as_str()))).collect();
        Ok(all)
    }

    /// Whether `ids` has all the volumes of this node.
    pub fn covers(&self, owner: Option<NodeLabel>) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| owner.is_some_and(|owner| nodes.contains(&owner)))
    }

    /// Drops the volumes that are gone, and adds those of the nodes that answer for the first time.
    fn updated(mut self, present: Self, node_of: impl Fn(&str) -> Option<NodeLabel>) -> Self {
        self.ids.retain(|id| present.ids.contains(id) || !present.covers(node_of(id.as_str())));
        let unseen: Vec<_> = present.ids.into_iter().filter(|id| !self.covers(node_of(id.as_str()))).collect();
        self.ids.extend(unseen);
        self.nodes = self.nodes.zip(present.nodes).map(|(before, now)| &before | &now);
        self
    }
}

pub struct Attempt {
    file: PathBuf,
    request: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    request: String,
    earlier: Existing,
}

impl Attempt {
    pub fn new(folder: &Path, spec: &VolumeSpec) -> Result<Self> {
        Ok(Self { file: folder.join(digest(spec.name.as_str())), request: digest(&serde_json::to_string(spec)?) })
    }

    /// Returns the volumes that no try of this request can have made.
    pub fn begin(&self, backend: &dyn ControllerBackend, present: Existing) -> Result<Existing> {
        let folder = self.file.with_file_name("");
        let _ = files::remove_older_than(&folder, LIFETIME);
        let last = files::read(&self.file)?.and_then(|json| serde_json::from_slice::<Record>(&json).ok());
        let earlier = match last.filter(|last| last.request == self.request) {
            Some(last) => last.earlier.updated(present, |id| backend.node_of(id)),
            None => present,
        };
        let record = Record { request: self.request.clone(), earlier };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Key;

    fn id(digit: char, node: &str) -> VolumeId {
        format!("vol-{}@{node}", digit.to_string().repeat(32)).parse().unwrap()
    }

    fn listed<const N: usize>(nodes: &[&str], ids: [VolumeId; N]) -> Existing {
        Existing { ids: ids.into(), nodes: nodes.iter().map(|node| NodeLabel::parse(node)).collect() }
    }

    #[test]
    fn a_volume_is_earlier_if_its_node_had_it_in_its_first_list_and_in_each_since() {
        let first = listed(&["a", "b"], [id('1', "a"), id('2', "b")]);
        let with_b_down = listed(&["a", "c"], [id('3', "a"), id('4', "c")]);
        let last = listed(&["a", "b", "c"], [id('1', "a"), id('2', "b"), id('3', "a"), id('4', "c"), id('5', "c")]);

        let earlier = first.updated(with_b_down, Key::node_in).updated(last, Key::node_in);
        assert_eq!(earlier.ids, [id('2', "b"), id('4', "c")].into());
    }
}
