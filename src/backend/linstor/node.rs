//! LINSTOR's volumes as the node sees them. A volume that is attached mounts and unmounts without the controller.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;

use super::error::{Error as LinstorError, Result as Answer};
use super::{Address, Api, Labelling, context, device};
use crate::backend::Context;
use crate::backend::attached::{self, AttachedDisk};
use crate::host::filesystem::FormatOptions;
use crate::host::mount::{Location, Mount, MountFlags, MountTable};
use crate::host::{self, Namespace, device_mapper, loop_device};
use crate::volume::{
    Access, AccessMode, Capability, Condition, NodeBackend, NodeContext, NodeId, OpenVolume, Parameters, Result,
    Topology, VolumeId,
};

/// How long a node waits for LINSTOR where it can do without.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How long a mount waits for a backup on another node to let go of the device.
const GIVING_WAY: Duration = Duration::from_secs(10);

pub struct Satellite {
    api: Arc<Api>,
    node: NodeId,
    labelling: Labelling,
    namespace: Namespace,
    /// A folder that outlasts the process. Files found in an unmounted target are moved here.
    lasting_folder: PathBuf,
    backs_up: bool,
    runtime: Handle,
    /// The device of each volume that is known to be mounted here. Neither sysfs nor the mount table names a
    /// device's resource.
    devices: Mutex<BTreeMap<VolumeId, String>>,
}

impl Satellite {
    pub fn new(api: Arc<Api>, node: NodeId, labelling: Labelling, context: &Context) -> Self {
        let (namespace, lasting_folder) = (context.namespace.clone(), context.lasting_folder.clone());
        let (backs_up, runtime) = (context.restorer.is_some(), Handle::current());
        Self { api, node, labelling, namespace, lasting_folder, backs_up, runtime, devices: Mutex::default() }
    }

    fn devices(&self) -> MutexGuard<'_, BTreeMap<VolumeId, String>> {
        self.devices.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask<T>(&self, question: impl Future<Output = Answer<T>>) -> Answer<T> {
        let outage = |_| LinstorError::NoAnswer(format!("none within {} s", TIMEOUT.as_secs()));
        self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, question).await }).map_err(outage)?
    }

    /// `None` if LINSTOR has given this node no device for the volume.
    fn reported_path(&self, address: &Address) -> Answer<Option<String>> {
        self.ask(self.api.device_path(address, self.node.as_str()))
    }

    /// An attachment can outlive its definition, and another volume may then get its device number. So the attachment's
    /// path is used only while LINSTOR does not answer, and only if the device proves to be the volume's.
    fn find_device(&self, id: &VolumeId, node_context: &NodeContext) -> Result<String> {
        let address = Address::of(id)?;
        let missing = |problem| LinstorError::NoDevice { id: id.clone(), node: self.node.to_string(), problem };
        let remembered = context::get(&node_context.publish_context, context::DEVICE_PATH);
        let (path, outage) = match (self.reported_path(&address), remembered) {
            (Ok(Some(path)), _) => (path, None),
            (Ok(None), _) => {
                self.runtime.block_on(self.api.volume(&address))?;
                return Err(missing("LINSTOR shows none".into()).into());
            }
            (Err(error), Some(path)) => (path.to_owned(), Some(error)),
            (Err(error), None) => return self.mounted_device(id)?.ok_or_else(|| error.into()),
        };
        host::wait_until(device::ARRIVAL, || Ok(device::name_at(&path).is_some()))?;
        let name = device::name_at(&path).ok_or_else(|| missing(format!("{path:?} is not a block device")))?;
        match outage {
            Some(cause) if !device::is_known_to_be(&address, &name, &path) => {
                Err(LinstorError::UnprovenDevice { id: id.clone(), path, cause: cause.into() }.into())
            }
            _ => Ok(name),
        }
    }

    /// A device keeps its number while it is mounted.
    fn mounted_device(&self, id: &VolumeId) -> Result<Option<String>> {
        let Some(disk) = self.devices().get(id).cloned() else { return Ok(None) };
        Ok(self.is_mounted(&disk)?.then_some(disk))
    }

    fn is_mounted(&self, disk: &str) -> Result<bool> {
        let shows_it = |mount: &Mount| disk_under(mount).as_deref() == Some(disk);
        Ok(self.namespace.mounts_covering(shows_it)?.iter().any(shows_it))
    }

    fn device_of(&self, id: &VolumeId) -> Option<String> {
        let known = self.devices().get(id).cloned();
        known.or_else(|| device::name_at(&self.reported_path(&Address::of(id).ok()?).ok()??))
    }

    fn mount_options(&self, id: &VolumeId, node_context: &NodeContext) -> Result<String> {
        if let Some(options) = context::mount_options(&node_context.volume_context) {
            return Ok(options.to_owned());
        }
        let definition = self.ask(self.api.definition(&Address::of(id)?.resource))?;
        Ok(definition.as_ref().and_then(context::legacy_mount_options).unwrap_or_default())
    }
}

/// The disk under a mount, unless the mount shows only one folder of it.
fn disk_under(mount: &Mount) -> Option<String> {
    mount.base_device().filter(|_| attached::is_whole(mount))
}

impl NodeBackend for Satellite {
    fn topology(&self) -> Result<Option<Topology>> {
        let node = self.runtime.block_on(self.api.node(self.node.as_str()))?;
        Ok(Some(self.labelling.with_pools(&node, &self.runtime.block_on(self.api.storage_pools())?)))
    }

    /// A copy has its source's filesystem, whatever its own class says.
    fn complete(&self, id: &VolumeId, capability: &Capability, node_context: &NodeContext) -> Result<Capability> {
        let Access::Mount { filesystem, flags } = &capability.access else { return Ok(capability.clone()) };
        if context::get(&node_context.volume_context, context::POST_MOUNT_XFS).is_some() {
            tracing::warn!(volume = %id, "stowage does not run postMountXfsOpts; run xfs_io from the workload");
        }
        let formatted =
            context::get(&node_context.publish_context, context::FILESYSTEM).and_then(|name| name.parse().ok());
        let flags = MountFlags::parse(&[self.mount_options(id, node_context)?])?.followed_by(flags);
        Ok(Capability { access: Access::Mount { filesystem: formatted.or(*filesystem), flags }, mode: capability.mode })
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, node_context: &NodeContext) -> Result<OpenVolume> {
        let owner = Parameters::from(node_context.volume_context.clone()).take_owner()?;
        let name = self.find_device(id, node_context)?;
        let only_reads = capability.is_some_and(|capability| capability.mode == AccessMode::ClusterReaders);
        let open = || if only_reads { device::open_as_reader(id, &name) } else { device::open_as_primary(id, &name) };
        let mut raw = open();
        if raw.is_err() && self.backs_up && capability.is_some() {
            host::wait_until(GIVING_WAY, || {
                raw = open();
                Ok(raw.is_ok())
            })?;
        }
        let raw = raw?;
        self.devices().insert(id.clone(), name);
        let mut disk = AttachedDisk::new(raw, id, owner, FormatOptions::default())?;
        disk.map(self.backs_up && capability.is_some(), &self.namespace)?;
        Ok(OpenVolume::Disk(Box::new(disk)))
    }

    /// A node that was cut off may have a mount of a device that LINSTOR has forgotten, and must get rid of it.
    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        let Ok(address) = Address::of(id) else { return false };
        let Some(disk) = disk_under(mount) else {
            // Upstream serves ReadWriteMany volumes over NFS.
            return mount.filesystem.starts_with("nfs") && mount.source.ends_with(&*address.resource);
        };
        let is_own = match self.device_of(id) {
            Some(own) => own == disk,
            None => !self.devices().values().any(|known| *known == disk),
        };
        if is_own {
            self.devices().insert(id.clone(), disk);
        }
        is_own
    }

    fn mounts_of<'a>(&self, id: &VolumeId, table: &'a MountTable) -> Vec<&'a Mount> {
        let Some(own) = self.device_of(id) else { return Vec::new() };
        table.iter().filter(|mount| disk_under(mount).as_ref() == Some(&own)).collect()
    }

    fn release(&self, id: &VolumeId) -> Result<()> {
        let Some(disk) = self.device_of(id) else { return Ok(()) };
        loop_device::release_unused_views(&disk, &self.namespace)?;
        device_mapper::over(&disk).map_or(Ok(()), |mapping| attached::release_mapping(&mapping, &self.namespace))?;
        if !self.is_mounted(&disk)? {
            device_mapper::wait_until_unmapped(&disk)?;
            self.devices().remove(id);
        }
        Ok(())
    }

    /// The controller reports the state of the replicas. On a node, their loss shows in the mount.
    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        Address::of(id).map(|_| Condition::Healthy)
    }

    fn rescue_path(&self, id: &VolumeId, _: &Location) -> Result<PathBuf> {
        attached::rescue_path(&self.lasting_folder, &Address::of(id)?.resource)
    }
}
