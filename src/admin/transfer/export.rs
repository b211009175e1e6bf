//! A volume or a snapshot into an archive, which gets its seal only if it shows one instant.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::sync::mpsc::Sender;

use super::borrowing::{as_block, as_filesystem};
use super::manifest::Manifest;
use super::pipe::{self, Outlet};
use super::{Error, ExportRequest, Exported, Format, Subject, Transfers};
use crate::backend::pool::{Key, Pool, Reading, Shelf};
use crate::host::archive::Writer;
use crate::host::filesystem::FsType;
use crate::host::{Context, tree};
use crate::node::read_filesystem;
use crate::volume::{Form, NodeLabel, Origin, Result, Size, Source, Volume, VolumeId, uninterrupted};

/// A reader that takes nothing for this long loses the export, which may be keeping a disk from other nodes.
const PATIENCE: Duration = Duration::from_secs(600);

/// An archive that has all its members, and whether their source stood still.
type Unsealed = (Writer<Outlet>, bool);

/// One export, once it is known what is to be read.
struct Job {
    id: String,
    form: Form,
    format: Format,
    allow_torn: bool,
    /// The pool, if the volume lies in one.
    pool: Option<Pool>,
}

impl Transfers {
    pub async fn export(
        &self,
        ExportRequest { subject, format, allow_torn }: ExportRequest,
        out: Sender<Vec<u8>>,
        interruption: impl Future<Output = Error>,
    ) -> Result<Exported> {
        let (origin, id, form) = self.find(subject).await?;
        let format = format.unwrap_or(if form == Form::Directory { Format::Files } else { Format::Image });
        let job = Job { id, form, format, allow_torn, pool: self.admin.pool.clone() };
        let pool = job.pool.clone().filter(|_| key_of(&job.id).is_some());
        match (pool, form, format, origin) {
            (_, Form::Directory, Format::Image, _) => Err(Error::NoImage.into()),
            (Some(pool), Form::Directory, _, origin) | (Some(pool), _, Format::Image, origin) => {
                let reading = pool.open_for_reading(origin).await?;
                let work = |outlet| uninterrupted((), move || job.read_entry(&reading, outlet));
                pipe::produce(out, PATIENCE, interruption, work).await
            }
            (.., Origin::Volume(id)) => self.export_borrowed(id, job, out, interruption).await,
            (.., Origin::Snapshot(_)) => Err(Error::ClosedSnapshot.into()),
        }
    }

    async fn find(&self, subject: Subject) -> Result<(Origin, String, Form)> {
        let (here, _) = self.node()?;
        let check_here = |id: &str| match key_of(id.trim()) {
            Some((_, Some(owner))) if owner != here.label() => Err(Error::Elsewhere { id: id.trim().into(), owner }),
            _ => Ok(()),
        };
        // A node that knows no peers could not look up another's id.
        check_here(subject.named())?;
        let (id, form, origin) = match &subject {
            Subject::Volume(named) => {
                let volume = self.admin.find_volume(named, false).await?;
                (volume.id.to_string(), volume.form, Origin::Volume(volume.id))
            }
            Subject::Snapshot(named) => {
                let snapshot = self.admin.find_snapshot(named).await?;
                (snapshot.id.to_string(), snapshot.form, Origin::Snapshot(snapshot.id))
            }
        };
        check_here(&id)?;
        // A damaged entry has no form, and opening it says what is wrong.
        let usual = if self.admin.pool.is_some() { Form::Image } else { Form::Disk };
        Ok((origin, id, form.unwrap_or(usual)))
    }

    async fn export_borrowed(
        &self,
        id: VolumeId,
        job: Job,
        out: Sender<Vec<u8>>,
        interruption: impl Future<Output = Error>,
    ) -> Result<Exported> {
        let demand = self.node()?.1.demand_for(id.clone());
        let volume @ Volume { size, .. } = self.admin.volumes()?.get(id.clone()).await?;
        let recalled = Error::Recalled(id.clone());
        let interruption = async {
            tokio::select! {
                error = interruption => error,
                () = demand => recalled,
            }
        };
        let capability = if job.format == Format::Image { as_block() } else { as_filesystem(None) };
        let work = |outlet| async move {
            let read = move |source: &Source| Ok((job.read_source(&id, source, size, outlet)?, job));
            // Only a loan that has ended well shows that nobody else had the volume.
            let ((archive, stood_still), job) = self.with_volume(volume, capability, read).await?;
            uninterrupted((), move || job.seal(archive, stood_still)).await
        };
        pipe::produce(out, PATIENCE, interruption, work).await
    }
}

fn key_of(id: &str) -> Option<(Key, Option<NodeLabel>)> {
    Key::from_id(Shelf::Volumes, id).or_else(|| Key::from_id(Shelf::Snapshots, id))
}

impl Job {
    fn read_entry(&self, reading: &Reading, outlet: Outlet) -> Result<Exported> {
        let Reading { content, size, filesystem, place_of_use, fingerprint, .. } = reading;
        if let Some(place) = place_of_use.clone().filter(|_| !self.allow_torn) {
            return Err(Error::Mounted { id: self.id.clone(), place }.into());
        }
        let (archive, stood_still) = match fingerprint {
            None => self.read_files(content, *size, None, outlet)?,
            Some(before) => {
                let archive = self.read_image(content, *filesystem, outlet)?;
                self.outwait_caches();
                (archive, place_of_use.is_none() && tree::fingerprint_of_file(content)? == *before)
            }
        };
        reading.check_still_there()?;
        self.seal(archive, stood_still)
    }

    fn read_source(&self, id: &VolumeId, source: &Source, size: Size, outlet: Outlet) -> Result<Unsealed> {
        Ok(match (source, self.format) {
            (Source::Directory(directory), _) => self.read_files(&directory.folder, size, None, outlet)?,
            (Source::Disk(disk), Format::Files) => {
                read_filesystem(id, &**disk, |root, kind| self.read_files(root, size, Some(kind), outlet))?
            }
            (Source::Disk(disk), Format::Image) => {
                let (device, before) = (disk.device(), disk.device().changes()?);
                let archive = self.read_image(device.file(), FsType::detect(device.file())?, outlet)?;
                device.flush()?;
                (archive, device.changes()? == before)
            }
        })
    }

    fn read_files(&self, root: &File, size: Size, filesystem: Option<FsType>, outlet: Outlet) -> Result<Unsealed> {
        let mut archive = Manifest::new(Format::Files, self.form, size, filesystem).start_archive(outlet)?;
        let packed = tree::pack(root.as_fd(), &mut archive)?;
        self.outwait_caches();
        Ok((archive, packed == tree::fingerprint(root.as_fd())?))
    }

    fn read_image(&self, image: &File, filesystem: Option<FsType>, outlet: Outlet) -> Result<Writer<Outlet>> {
        let length = rustix::fs::seek(image, rustix::fs::SeekFrom::End(0)).doing(|| "measure the image".into())?;
        let mut archive = Manifest::new(Format::Image, self.form, Size(length), filesystem).start_archive(outlet)?;
        tree::pack_image(image, length, &mut archive)?;
        Ok(archive)
    }

    fn outwait_caches(&self) {
        self.pool.iter().for_each(Pool::outwait_caches);
    }

    fn seal(&self, archive: Writer<Outlet>, stood_still: bool) -> Result<Exported> {
        let (id, format, torn) = (self.id.clone(), self.format, !stood_still);
        if torn && !self.allow_torn {
            return Err(Error::Torn(id).into());
        }
        let tally = archive.finish().doing(|| "finish the archive".into())?;
        Ok(Exported { id, format, torn, archive_bytes: Size(tally.bytes), sha256: tally.sha256() })
    }
}
