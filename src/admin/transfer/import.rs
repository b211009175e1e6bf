//! An archive into a new volume, of which a failure leaves nothing.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::sync::Arc;

use futures_util::Stream;
use rustix::io::Errno;
use tokio::runtime::Handle;

use super::borrowing::as_block;
use super::error::blame_archive;
use super::manifest::Manifest;
use super::pending::{self, Pending};
use super::pipe::{self, Inlet, Lifeline};
use super::{Error, Format, ImportRequest, Imported, Transfers};
use crate::backend::peers::{Answers, Cluster, Request, Standing};
use crate::backend::pool::{Draft, Filling, Key, Pool, Shelf};
use crate::host::archive::{Reader, Tally};
use crate::host::filesystem::FsType;
use crate::host::tree::{self, Neighbours};
use crate::host::{Context, files};
use crate::node::fill_filesystem;
use crate::volume::{self, Disk, Form, Name, Release, Result, Size, Source, Volume, VolumeId, VolumeSpec};

/// An archive that is open, and how it is to be unpacked.
struct Job {
    archive: Reader<Inlet>,
    lifeline: Lifeline,
    manifest: Manifest,
    filesystem: Option<FsType>,
}

impl Transfers {
    pub async fn import(
        &self,
        request: ImportRequest,
        data: impl Stream<Item = Vec<u8>>,
        interruption: impl Future<Output = Error>,
    ) -> Result<Imported> {
        self.node()?;
        pipe::consume(data, interruption, |inlet| self.import_from(request, inlet)).await.map_err(blame_archive)
    }

    async fn import_from(&self, request: ImportRequest, inlet: Inlet) -> Result<Imported> {
        let (name, lifeline) = (request.name.clone(), inlet.lifeline());
        let (manifest, archive) = volume::uninterrupted((), || Manifest::open_archive(inlet)).await?;
        let spec = request.spec(&manifest, self.admin.pool.is_some())?;
        let filesystem = spec.usage.capabilities.iter().find_map(volume::Capability::filesystem);
        let job = Job { archive, lifeline, manifest, filesystem };
        let (volume, tally) = match &self.admin.pool {
            Some(pool) => self.import_into_pool(pool, spec, job).await?,
            None => self.import_into_disk(spec, job).await?,
        };
        let (form, archive_bytes) = (volume.profile.form.unwrap_or(Form::Disk), Size(tally.bytes));
        Ok(Imported { id: volume.id, name, form, size_bytes: volume.size, archive_bytes, sha256: tally.sha256() })
    }

    async fn import_into_pool(&self, pool: &Pool, spec: VolumeSpec, mut job: Job) -> Result<(Volume, Tally)> {
        let (name, runtime, lifeline) = (spec.name.clone(), Handle::current(), job.lifeline.clone());
        let peers = self.admin.cluster.clone().filter(|_| self.admin.info.backend == "local");
        if pool.survey(Key::new(Shelf::Volumes, &name)).await?.0 {
            return Err(Error::Exists(name).into());
        }
        check_free_among(peers.as_ref(), &name).await?;
        let filling = if job.manifest.format == Format::Files { Filling::Files } else { Filling::Bytes };
        let fill = move |draft| {
            match draft {
                Draft::Directory(folder) => tree::unpack(&mut job.archive, folder.as_fd(), Neighbours::Some)?,
                Draft::Disk(id, disk) => job.fill_with_files(&id, &*disk)?,
                Draft::Image(image) => job.fill_with_bytes(&image, Neighbours::Some)?,
            }
            Ok(job.archive.tally())
        };
        // Hours may have passed.
        let others = peers.clone();
        let confirm =
            move || runtime.block_on(check_free_among(others.as_ref(), &name)).and_then(|()| lifeline.check_last());
        let imported = pool.import(spec, filling, fill, confirm).await?;
        if let Some(peers) = peers {
            // The other nodes must know the name as taken, should this one go down.
            peers.sync_catalogs().await;
        }
        Ok(imported)
    }

    /// A disk cannot be built out of sight, so until it is whole the backend lets nobody else attach it.
    async fn import_into_disk(&self, mut spec: VolumeSpec, mut job: Job) -> Result<(Volume, Tally)> {
        let ((disks, here), _turn) = (pending::disks(&self.admin)?, self.names.turn(format!("{:?}", spec.name)).await?);
        let (name, capability) = (spec.name.clone(), spec.usage.capabilities.first().cloned().unwrap_or_else(as_block));
        spec.placement.preferred.extend(self.node()?.1.topology().await?);
        let importer = pending::new_holder()?;
        let volume = disks.begin_import(importer.clone(), spec).await?.ok_or(Error::Exists(name.clone()))?;
        let pending = match Pending::record(self, importer.clone(), volume.id.clone()) {
            Ok(pending) => pending,
            Err(error) => return disks.discard_import(importer, volume.id).await.and(Err(error)),
        };

        let id = volume.id.clone();
        let fill = move |source: &Source| {
            let Source::Disk(disk) = source else { return Err(volume::Error::NotOffered("disks")) };
            job.fill_disk(&id, &**disk)?;
            job.lifeline.check_last()?;
            Ok(job.archive.tally())
        };
        let outcome = async {
            let tally = self.with_attached(&pending, volume.clone(), capability, fill).await??;
            match disks.finish_import(importer, volume.id.clone(), here).await? {
                true => Ok(tally),
                false => Err(volume::Error::from(Error::Superseded(name))),
            }
        };
        match (outcome.await, pending.settle(Release::Detach).await) {
            (Ok(tally), _) => Ok((volume, tally)),
            (Err(cause), Ok(_)) => Err(cause),
            (Err(cause), Err(removal)) => {
                Err(Error::LeftBehind { id: volume.id, cause: cause.into(), removal: removal.into() }.into())
            }
        }
    }
}

/// Two local volumes of one name would make every later call for that name a matter of chance.
async fn check_free_among(peers: Option<&Arc<Cluster>>, name: &Name) -> Result<()> {
    let Some(peers) = peers else { return Ok(()) };
    let survey = Request::Survey { key: Key::new(Shelf::Volumes, name).to_string() };
    let Answers::<Standing> { given, failures } = peers.ask_everyone(&survey).await;
    match failures.into_iter().next() {
        _ if given.values().any(|standing| standing.has_it) => Err(Error::Exists(name.clone()).into()),
        Some(cause) => Err(Error::NameUncertain { name: name.clone(), cause: cause.into() }.into()),
        None => Ok(()),
    }
}

impl Job {
    fn fill_disk(&mut self, id: &VolumeId, disk: &dyn Disk) -> Result<()> {
        let (device, size) = (disk.device(), self.manifest.size_bytes);
        match self.manifest.format {
            Format::Files => self.fill_with_files(id, disk),
            Format::Image if device.size()? < size.0 => Err(Error::SmallerThanImage(size).into()),
            Format::Image => {
                // A thick pool hands out whatever its last user left, where the image expects zeros.
                tree::clear(device.file(), size.0, || self.lifeline.check())?;
                self.fill_with_bytes(device.file(), Neighbours::None)
            }
        }
    }

    fn fill_with_bytes(&mut self, image: &File, neighbours: Neighbours) -> Result<()> {
        Ok(tree::unpack_image(&mut self.archive, image, self.manifest.size_bytes.0, neighbours)?)
    }

    fn fill_with_files(&mut self, id: &VolumeId, disk: &dyn Disk) -> Result<()> {
        fill_filesystem(id, disk, self.filesystem, |root| {
            let mut entries = fs::read_dir(files::path_through(root)).doing(|| "list the new volume".into())?;
            if entries.any(|entry| !entry.is_ok_and(|entry| entry.file_name() == "lost+found")) {
                return Err(Error::NotEmpty(id.clone()).into());
            }
            match tree::unpack(&mut self.archive, root.as_fd(), Neighbours::None) {
                Err(error) if error.errno() == Some(Errno::NOSPC) => Err(Error::Overflow(disk.capacity()?).into()),
                other => Ok(other?),
            }
        })
    }
}
