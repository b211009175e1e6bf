//! Cloud volumes as the node sees them. Nothing here needs the API or its token.

use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::wish::{self, FirstUse};
use super::{Topologies, VOLUMES_PER_SERVER, number, scsi};
use crate::backend::attached::{self, AttachedDisk};
use crate::host::filesystem::FsType;
use crate::host::mount::{self, Location, Mount};
use crate::host::{BlockDevice, Namespace, block_device, loop_device, luks};
use crate::volume::{
    Capability, Chore, Condition, Details, Disk, Error, NodeTraits, Parameters, Result, Source, Sources, VolumeId,
};

const PASSPHRASE: &str = "encryption-passphrase";

pub struct Disks {
    pub location: String,
    pub topologies: Topologies,
    pub namespace: Namespace,
    /// Outlasts the process, and takes files that are found in bare targets.
    pub lasting_folder: PathBuf,
}

impl Disks {
    fn whose(mount: &Mount, number: u64) -> Option<bool> {
        mount.kernel_device_name().map_or(Some(false), |name| scsi::belongs_to(&loop_device::base_of(&name), number))
    }
}

impl Sources for Disks {
    /// Upstream has not staged since 2.0, and would leave a staging mount behind for whoever went back to it.
    fn traits(&self) -> NodeTraits {
        let topology = Some(self.topologies.of_node(&self.location));
        NodeTraits { topology, stages: false, max_volumes: Some(VOLUMES_PER_SERVER) }
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, details: &Details) -> Result<Source> {
        let number = number(id)?;
        let unsuitable = |reason: String| Error::Unsuitable { id: id.clone(), reason };
        capability.into_iter().try_for_each(wish::check_capability).map_err(|error| unsuitable(error.to_string()))?;
        let first_use = FirstUse::take_from(&mut Parameters::from(details.volume_context.clone()));
        let FirstUse { format_options, owner } = first_use.as_ref().cloned().unwrap_or_default();
        // Upstream 1.6 gave no path.
        let link = details.publish_context.get(scsi::DEVICE_PATH).filter(|path| !path.is_empty());
        let raw = scsi::open(number, &link.map_or_else(|| scsi::usual_link(number), PathBuf::from))?;
        let mut disk = AttachedDisk::new(raw, id, owner, format_options)?;
        disk.mapping = unlock(id, &disk, details.secrets.get(PASSPHRASE))?;
        let wants_filesystem = capability.is_some_and(|capability| !capability.is_block());
        if disk.mapping.is_none() && wants_filesystem && luks::is_on(&disk.raw)? {
            return Err(unsuitable(format!("it is encrypted; give its {PASSPHRASE} in the node-publish secret")));
        }
        // Upstream took format options that stowage refuses. They no longer matter once there is a filesystem.
        if let Err(error) = first_use
            && wants_filesystem
            && FsType::detect(disk.device().file())?.is_none()
        {
            return Err(error);
        }
        Ok(Source::Disk(Box::new(disk)))
    }

    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        number(id).is_ok_and(|number| Self::whose(mount, number).unwrap_or(true))
    }

    fn release(&self, id: &VolumeId) -> Result<()> {
        let Ok(number) = number(id) else { return Ok(()) };
        let table = self.namespace.mounts()?;
        let mounts: Vec<_> = table
            .iter()
            .filter(|mount| mount.root.path() == Path::new("/") || mount.is_device_file())
            .filter(|mount| Self::whose(mount, number) == Some(true))
            .collect();
        // Upstream 1.6 staged, and an orchestrator does not unstage for a driver that says it does not.
        let is_in_use = !mounts.iter().all(|mount| is_staging_path(&mount.point));
        for staged in mounts.iter().filter(|_| !is_in_use) {
            self.namespace.enter(|| mount::at(&staged.point)?.map_or(Ok(()), |_| mount::unmount(&staged.point)))?;
        }
        for device in block_device::names()?.iter().filter(|name| scsi::belongs_to(name, number) == Some(true)) {
            loop_device::release_unused_views(device, &self.namespace)?;
        }
        if !is_in_use && luks::find(&scsi::name(number))?.is_some() {
            luks::close(&scsi::name(number))?;
        }
        Ok(())
    }

    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        number(id).map(|_| Condition::Healthy)
    }

    fn shelter(&self, id: &VolumeId, _: &Location) -> Result<PathBuf> {
        attached::shelter(&self.lasting_folder, &number(id)?.to_string())
    }
}

/// The kubelet's and Nomad's.
fn is_staging_path(path: &Path) -> bool {
    path.ends_with("globalmount") || ["/csi/staging", "/local/csi/staging"].iter().any(|nomad| path.starts_with(nomad))
}

/// The open LUKS mapping, if the volume has or is to have one. An expansion comes with no passphrase.
fn unlock(id: &VolumeId, disk: &AttachedDisk, passphrase: Option<&SecretString>) -> Result<Option<BlockDevice>> {
    let name = scsi::name(number(id)?);
    let unsuitable = |reason: &str| Err(Error::Unsuitable { id: id.clone(), reason: reason.into() });
    match luks::find(&name)? {
        Some(mapping) if luks::lies_on(&mapping, &disk.raw) => return Ok(Some(BlockDevice::open(&mapping)?)),
        // It is left from before the disk was last detached.
        Some(_) => luks::close(&name)?,
        None => {}
    }
    let Some(passphrase) = passphrase else { return Ok(None) };
    if !luks::is_on(&disk.raw)? {
        if !disk.is_due(Chore::Format)? && !disk.is_blank()? {
            return unsuitable("it holds unencrypted data, which encrypting would destroy; remove the passphrase");
        }
        disk.set_due(Chore::Format, true)?;
        luks::format(&disk.raw, passphrase)?;
        disk.set_due(Chore::Format, false)?;
    }
    match luks::open(&disk.raw, &name, passphrase)? {
        Some(mapping) => Ok(Some(mapping)),
        None => unsuitable("the passphrase does not unlock it; give the one that it was encrypted with"),
    }
}
