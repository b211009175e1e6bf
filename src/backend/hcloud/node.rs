//! Cloud volumes as the node sees them. Nothing here needs the API or its token.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::first_use::{self, NEVER_ATTACHED};
use super::options::{self, FirstUse};
use super::{Topologies, number, scsi};
use crate::backend::attached::{self, AttachedDisk};
use crate::host::filesystem::{FormatOptions, FsType};
use crate::host::mount::{self, Location, Mount, MountTable};
use crate::host::{BlockDevice, Namespace, Owner, block_device, device_mapper, loop_device, luks};
use crate::node::{Decrypted, Encryption, PASSPHRASE};
use crate::volume::{
    Capability, Condition, Disk, Error, NodeBackend, NodeContext, OpenVolume, Parameters, Result, Topology, VolumeId,
};

pub struct Disks {
    pub location: String,
    pub topologies: Topologies,
    pub namespace: Namespace,
    /// A folder that outlasts the process. Files found in an unmounted target are moved here.
    pub lasting_folder: PathBuf,
    pub backs_up: bool,
}

impl Disks {
    /// Whether a mount is of this volume. `None` when its disk has been detached, and could have been any volume's.
    fn shows(&self, mount: &Mount, number: u64) -> Option<bool> {
        let Some(device) = mount.base_device() else { return Some(false) };
        // A bound device file does not hold its disk, whose name passes to the next disk that is attached.
        if mount.is_device_file() && device_mapper::name_of(&device).is_none() && self.is_deleted(&mount.point) {
            return None;
        }
        scsi::belongs_to(&device, number)
    }

    fn is_deleted(&self, path: &Path) -> bool {
        self.namespace.enter(|| Result::Ok(path.metadata().is_ok_and(|file| file.nlink() == 0))).unwrap_or(false)
    }

    /// Where the whole of the volume is mounted.
    fn mount_points(&self, number: u64) -> Result<Vec<PathBuf>> {
        let table = self.namespace.mounts()?;
        let own = table.iter().filter(|mount| attached::is_whole(mount) && self.shows(mount, number) == Some(true));
        Ok(own.map(|mount| mount.point.clone()).collect())
    }

    /// A detached disk could have been any volume's, so what is left over one goes too.
    fn release_unused_devices(&self, number: u64) -> Result<()> {
        let is_own = |device: &str| scsi::belongs_to(device, number) == Some(true);
        for device in block_device::names()? {
            if device_mapper::under(&device).is_some_and(|base| is_own(&base) || scsi::is_detached(&base)) {
                attached::release_mapping(&device, &self.namespace)?;
            } else if let Some(base) = scsi::detached_disk_under(&device).or(is_own(&device).then_some(device)) {
                loop_device::release_unused_views(&base, &self.namespace)?;
            }
        }
        Ok(())
    }
}

impl NodeBackend for Disks {
    fn topology(&self) -> Result<Option<Topology>> {
        Ok(Some(self.topologies.of_node(&self.location)))
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, node_context: &NodeContext) -> Result<OpenVolume> {
        let number = number(id)?;
        let unsuitable = |reason: String| Error::Unsuitable { id: id.clone(), reason };
        capability.map_or(Ok(()), options::check_capability).map_err(|error| unsuitable(error.to_string()))?;
        let first_use = FirstUse::take_from(&mut Parameters::from(node_context.volume_context.clone()));
        let FirstUse { format_options, owner } = first_use.as_ref().cloned().unwrap_or_default();
        let mut disk = AttachedDisk::new(open_disk(number, node_context)?, id, owner, format_options)?;
        let is_first = first_use::record_opening(&self.lasting_folder, number)
            .inspect_err(|error| tracing::warn!(volume = %id, %error, "cannot record the first use of a disk"));
        disk.is_new.set(is_first.unwrap_or(false) && node_context.publish_context.contains_key(NEVER_ATTACHED));
        disk.map(self.backs_up && capability.is_some(), &self.namespace)?;
        let disk = unlock(id, disk, node_context.secrets.get(PASSPHRASE))?;
        let wants_filesystem = capability.is_some_and(|capability| !capability.is_block());
        if disk.encrypted_device().is_none() && wants_filesystem && luks::is_on(disk.device().file())? {
            return Err(unsuitable(format!("it is encrypted; give its {PASSPHRASE} in the node-publish secret")));
        }
        // Upstream took format options that stowage refuses. They no longer matter once there is a filesystem.
        if let Err(error) = first_use
            && wants_filesystem
            && FsType::detect(disk.device().file())?.is_none()
        {
            drop(disk);
            self.release(id)?;
            return Err(error);
        }
        Ok(OpenVolume::Disk(disk))
    }

    /// An expansion comes with no passphrase, and shows nobody the data.
    fn open_mounted(
        &self,
        id: &VolumeId,
        capability: Option<&Capability>,
        node_context: &NodeContext,
    ) -> Result<OpenVolume> {
        let number = number(id)?;
        let Some(mapping) = device_mapper::find(&scsi::name(number))? else {
            return self.open(id, capability, node_context);
        };
        let mut disk =
            AttachedDisk::new(open_disk(number, node_context)?, id, Owner::default(), FormatOptions::default())?;
        disk.map(false, &self.namespace)?;
        Ok(OpenVolume::Disk(Box::new(Decrypted::new(BlockDevice::open(&mapping)?, Box::new(disk))?)))
    }

    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        number(id).is_ok_and(|number| self.shows(mount, number).unwrap_or(true))
    }

    fn mounts_of<'a>(&self, id: &VolumeId, table: &'a MountTable) -> Vec<&'a Mount> {
        let Ok(number) = number(id) else { return Vec::new() };
        table.iter().filter(|mount| self.shows(mount, number) == Some(true)).collect()
    }

    fn release(&self, id: &VolumeId) -> Result<()> {
        let Ok(number) = number(id) else { return Ok(()) };
        self.release_unused_devices(number)?;
        let points = self.mount_points(number)?;
        if !points.iter().all(|point| is_staging_path(point)) {
            return Ok(());
        }
        // Upstream 1.6 staged volumes. The orchestrator will not unstage them, since this driver does not stage.
        for staging in &points {
            self.namespace.enter(|| mount::at(staging)?.map_or(Ok(()), |_| mount::unmount(staging)))?;
        }
        if device_mapper::find(&scsi::name(number))?.is_some() {
            luks::close(&scsi::name(number))?;
        }
        if let Some(disk) = scsi::find(number, &scsi::usual_link(number))? {
            device_mapper::wait_until_unmapped(&disk)?;
        }
        Ok(())
    }

    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        let number = number(id)?;
        Ok(match scsi::find(number, &scsi::usual_link(number))? {
            Some(_) => Condition::Healthy,
            None => Condition::Abnormal("the disk has been detached from this server; restart the workload".into()),
        })
    }

    fn rescue_path(&self, id: &VolumeId, _: &Location) -> Result<PathBuf> {
        attached::rescue_path(&self.lasting_folder, &number(id)?.to_string())
    }
}

/// Recognises the staging paths of the kubelet and of Nomad.
fn is_staging_path(path: &Path) -> bool {
    let has = |folder: &str| path.iter().any(|name| name == folder);
    // Nomad's ends in the volume's usage, as in rw-file-system-single-node-writer. A volume, or a folder that a person
    // mounts one in, may be named "staging" too.
    let last = path.file_name().unwrap_or_default().to_string_lossy();
    let is_usage = ["ro-", "rw-"].iter().any(|start| last.starts_with(start));
    path.ends_with("globalmount")
        || has("staging") && is_usage && !["per-alloc", "pods", "publish"].into_iter().any(has)
}

fn open_disk(number: u64, node_context: &NodeContext) -> Result<BlockDevice> {
    // Upstream 1.6 gave no path.
    let link = node_context.publish_context.get(scsi::DEVICE_PATH).filter(|path| !path.is_empty());
    scsi::open(number, &link.map_or_else(|| scsi::usual_link(number), PathBuf::from))
}

/// The disk as the workload sees it. Each caller needs the passphrase, even if another has opened the mapping.
fn unlock(id: &VolumeId, disk: AttachedDisk, passphrase: Option<&SecretString>) -> Result<Box<dyn Disk>> {
    // Upstream resizes with no passphrase, which LUKS2 would need there.
    let encryption = Encryption { id, version: luks::Version::One, name: scsi::name(number(id)?) };
    match passphrase {
        Some(given) => Ok(Box::new(Decrypted::new(encryption.unlock(&disk, given, &[])?, Box::new(disk))?)),
        None if encryption.find_open(&disk)?.is_some() => {
            let reason = format!("it is encrypted and in use; stop its workload, or give its {PASSPHRASE}");
            Err(Error::Unsuitable { id: id.clone(), reason })
        }
        None => Ok(Box::new(disk)),
    }
}
