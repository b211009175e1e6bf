//! LINSTOR's volumes as the node sees them. A volume that is attached mounts and unmounts without the controller.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use tokio::runtime::Handle;

use super::context::Setting;
use super::demotion::Demoter;
use super::error::{Error as LinstorError, Result as LinstorResult};
use super::{Address, Api, LabellingFlags, ask_briefly, context, device};
use crate::backend::Context;
use crate::backend::attached::{self, AttachedDisk};
use crate::host::filesystem::{FormatOptions, FsType, XfsCommand};
use crate::host::mount::{Location, Mount, MountFlags, MountTable};
use crate::host::{self, Namespace, device_mapper, loop_device};
use crate::volume::{
    Access, AccessMode, Capability, Condition, Mutex, NodeBackend, NodeContext, NodeId, OpenVolume, Parameters, Result,
    Topology, VolumeId,
};

/// How long a mount waits for a backup on another node to let go of the device.
const GIVING_WAY: Duration = Duration::from_secs(10);

pub struct Satellite {
    api: Arc<Api>,
    node: NodeId,
    labelling: LabellingFlags,
    namespace: Namespace,
    /// A folder that outlasts the process. Files found in an unmounted target are moved here.
    lasting_folder: PathBuf,
    backs_up: bool,
    runtime: Handle,
    demoter: Arc<Demoter>,
    /// The device of each volume that is known to be mounted here. Neither sysfs nor the mount table names a
    /// device's resource.
    devices: Mutex<BTreeMap<VolumeId, String>>,
}

impl Satellite {
    pub fn new(api: Arc<Api>, node: NodeId, labelling: LabellingFlags, context: &Context) -> host::Result<Self> {
        let (namespace, lasting_folder) = (context.namespace.clone(), context.lasting_folder.clone());
        let (backs_up, runtime) = (context.restorer.is_some(), Handle::current());
        let demoter = Demoter::start(api.clone(), node.clone(), namespace.clone())?;
        Ok(Self {
            api,
            node,
            labelling,
            namespace,
            lasting_folder,
            backs_up,
            runtime,
            demoter,
            devices: Mutex::default(),
        })
    }

    fn devices(&self) -> MutexGuard<'_, BTreeMap<VolumeId, String>> {
        self.devices.lock()
    }

    fn ask<T>(&self, question: impl Future<Output = LinstorResult<T>>) -> LinstorResult<T> {
        self.runtime.block_on(ask_briefly(question))
    }

    /// `None` if LINSTOR has given this node no device for the volume.
    fn reported_path(&self, address: &Address) -> LinstorResult<Option<String>> {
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

    fn setting(&self, id: &VolumeId, node_context: &NodeContext, setting: &Setting) -> Result<String> {
        if let Some(value) = setting.in_context(&node_context.volume_context) {
            return Ok(value.to_owned());
        }
        let definition = self.ask(self.api.definition(&Address::of(id)?.resource))?;
        Ok(definition.and_then(|found| setting.in_definition(&found)).unwrap_or_default())
    }

    /// A volume that upstream made may have a command that a class would be refused for. It still mounts.
    fn xfs_command(&self, id: &VolumeId, node_context: &NodeContext) -> Result<Option<XfsCommand>> {
        let text = self.setting(id, node_context, &context::XFS_COMMAND)?;
        let command = XfsCommand::parse(&text);
        if command.is_none() && !text.is_empty() {
            tracing::warn!(volume = %id, "not running postMountXfsOpts, which is not {}", XfsCommand::SYNTAX);
        }
        Ok(command)
    }
}

/// The disk under a mount, unless the mount shows only one folder of it.
fn disk_under(mount: &Mount) -> Option<String> {
    mount.base_device().filter(|_| attached::is_whole(mount))
}

impl NodeBackend for Satellite {
    fn topology(&self) -> Result<Option<Topology>> {
        let node = self.runtime.block_on(self.api.node(self.node.as_str()))?;
        let labelling = self.runtime.block_on(self.labelling.resolve(&self.api))?;
        Ok(Some(labelling.with_pools(&node, &self.runtime.block_on(self.api.storage_pools())?)))
    }

    /// A copy has its source's filesystem, whatever its own class says.
    fn complete(&self, id: &VolumeId, capability: &Capability, node_context: &NodeContext) -> Result<Capability> {
        let Access::Mount { filesystem, flags } = &capability.access else { return Ok(capability.clone()) };
        let formatted =
            context::get(&node_context.publish_context, context::FILESYSTEM).and_then(|name| name.parse().ok());
        let flags = MountFlags::parse(&[self.setting(id, node_context, &context::MOUNT_OPTIONS)?])?.followed_by(flags);
        Ok(Capability { access: Access::Mount { filesystem: formatted.or(*filesystem), flags }, mode: capability.mode })
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, node_context: &NodeContext) -> Result<OpenVolume> {
        let owner = Parameters::from(node_context.volume_context.clone()).take_owner()?;
        let is_xfs = capability.is_some_and(|capability| capability.filesystem() == Some(FsType::Xfs));
        let xfs_command = if is_xfs { self.xfs_command(id, node_context)? } else { None };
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
        disk.xfs_command = xfs_command;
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

    fn begin_unmount(&self, id: &VolumeId, mount: &Mount) -> Option<Box<dyn Send>> {
        Some(Box::new(self.demoter.note_unmount(Address::of(id).ok()?.resource, disk_under(mount)?, mount)))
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

    /// The controller reports the state of the replicas. A node adds what DRBD does to its own I/O.
    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        Address::of(id).map(|address| self.demoter.condition(&address.resource))
    }

    fn rescue_path(&self, id: &VolumeId, _: &Location) -> Result<PathBuf> {
        attached::rescue_path(&self.lasting_folder, &Address::of(id)?.resource)
    }
}
