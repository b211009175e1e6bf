//! A node's pools as its node service sees them.

use std::path::{Path, PathBuf};

use super::Pools;
use crate::host::mount::{Location, Mount};
use crate::volume::{
    AccessMode, Capability, Condition, NodeBackend, NodeContext, OpenVolume, Result, Size, Topology, VolumeId,
};

impl NodeBackend for Pools {
    fn topology(&self) -> Result<Option<Topology>> {
        Ok(self.home.owner().map(Topology::of_node))
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, context: &NodeContext) -> Result<OpenVolume> {
        self.holder_of(id.as_str()).open(id, capability, context)
    }

    fn announce_mount(&self, id: &VolumeId, point: &Path, mode: AccessMode, for_writer: bool) -> Result<()> {
        self.holder_of(id.as_str()).announce_mount(id, point, mode, for_writer)
    }

    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        self.home.is_mount_of(id, mount)
    }

    /// A pool that no longer answers must still have its devices freed, and only a pointer would say which that is.
    fn release(&self, id: &VolumeId) -> Result<()> {
        match self.has_extras() && self.home.open_folder().is_err() {
            true => self.all().try_for_each(|pool| pool.release(id)),
            false => self.holder_of(id.as_str()).release(id),
        }
    }

    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        self.holder_of(id.as_str()).condition(id)
    }

    fn unenforced_size(&self, id: &VolumeId) -> Option<Size> {
        self.holder_of(id.as_str()).unenforced_size(id)
    }

    fn is_responsive(&self, id: &VolumeId) -> bool {
        self.holder_of(id.as_str()).open_folder().is_ok()
    }

    fn rescue_path(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf> {
        self.extras.iter().try_for_each(|pool| pool.check_is_apart_from(stray))?;
        self.home.rescue_path(id, stray)
    }

    fn with_namespace_folder(&self, id: &VolumeId, work: &mut dyn FnMut(&Path) -> Result<()>) -> Result<()> {
        self.holder_of(id.as_str()).with_namespace_folder(id, work)
    }
}
