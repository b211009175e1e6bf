//! The place beside a volume's record where the Nomad namespace that it belongs to is noted.

use std::path::Path;

use super::root::Root;
use super::{Key, Pool, Shelf, reserve};
use crate::host::files;
use crate::volume::{Result, VolumeId};

pub const NAMESPACE_FOLDER: &str = "nomad-namespace";
/// A file in that folder, which says that a second namespace has asked for the volume.
pub const CONTESTED_MARK: &str = "contested";

impl Pool {
    /// Gives `work` the folder of the volume's record, and again with more room if it finds the pool full. `None` if
    /// this pool has no such volume.
    pub async fn in_entry<T: Send + 'static>(
        &self,
        id: &VolumeId,
        work: impl Fn(&Path) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Some(key) = self.key_if_own(id) else { return Ok(None) };
        self.read(move |root| {
            files::revalidate(&root.join(Shelf::Volumes.folder()));
            let entry = root.join(key.path());
            files::exists(&entry)?.then(|| reserve::spend_if_full(&root.folder, || work(&entry))).transpose()
        })
        .await
    }

    fn key_if_own(&self, id: &VolumeId) -> Option<Key> {
        Key::from_id(Shelf::Volumes, id.as_str())
            .filter(|(_, owner)| owner.as_ref() == self.owner())
            .map(|(key, _)| key)
    }
}

impl Root<'_> {
    pub fn is_contested(&self, id: &VolumeId) -> bool {
        self.pool.key_if_own(id).is_some_and(|key| {
            let folder = self.join(key.path()).join(NAMESPACE_FOLDER);
            files::revalidate(&folder);
            folder.join(CONTESTED_MARK).exists()
        })
    }
}
