//! Reading an entry out of the pool, and building one from a stream.

use std::fs::File;
use std::time::Duration;

use super::{Entry, EntryKind, Key, OpenPool, Pool, Record, VolumeOptions};
use crate::host::lock::Sharing;
use crate::host::tree::{self, Fingerprint};
use crate::host::{block_device, files};

use crate::node::read_files;
use crate::volume::{
    Consistency, ContentSource, Data, Error, Format, Reader, Result, Tearing, TransferError, Volume, VolumeSpec,
    WriteFn,
};

/// An entry's folder or image. It holds no lock, so that no workload waits for it, and detects changes instead.
pub struct UnlockedData {
    data: Data,
    /// For an image: its version, and where it was in use, when it was opened.
    image: Option<(Version, Option<String>)>,
    cache_time: Duration,
    entry: Entry,
}

/// It changes with each write to an image or a device.
#[derive(PartialEq)]
enum Version {
    File(Fingerprint),
    Device(u64),
}

impl Version {
    fn of(content: &File) -> Result<Self> {
        Ok(match block_device::name_behind(&files::path_through(content)) {
            Some(device) => Self::Device(block_device::changes_of(&device)?),
            None => Self::File(tree::fingerprint_of_file(content)?),
        })
    }
}

impl Pool {
    /// `None` if the source has to be mounted to be read in this format.
    pub async fn open_unlocked(&self, source: ContentSource, format: Format) -> Result<Option<UnlockedData>> {
        if matches!(&source, ContentSource::Volume(id) if self.folder(id).is_some()) {
            return if format == Format::Image { Err(TransferError::NoImage.into()) } else { Ok(None) };
        }
        self.read(move |root| {
            let (entry, _lock) = root.locked(&source)?;
            let Some(file) = entry.store.read(&entry, format)? else { return Ok(None) };
            let image = match (format, &source) {
                (Format::Files, _) => None,
                (Format::Image, ContentSource::Volume(_)) => Some(root.place_of_use(&entry.key)?),
                (Format::Image, ContentSource::Snapshot(_)) => Some(None),
            };
            let image = image.map(|place| Result::Ok((Version::of(&file)?, place))).transpose()?;
            let Record { size, filesystem, encrypted: is_ciphertext, .. } = entry.record_as_found()?;
            let data = Data { file, size, filesystem, is_ciphertext };
            Ok(Some(UnlockedData { data, image, cache_time: root.pool.cache_time(), entry }))
        })
        .await
    }

    /// Makes a volume that appears whole or not at all. `confirm` is called last, and may still refuse it.
    pub async fn import(
        &self,
        spec: VolumeSpec,
        format: Format,
        write: WriteFn,
        confirm: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Volume> {
        let options = VolumeOptions::parse(spec.requirements.clone(), self)?;
        let key = Key::new(EntryKind::Volumes, &spec.name);
        self.change(self.id(&key), move |root| {
            let _lock = root.lock(&key, Sharing::Exclusive)?;
            if root.holds(&key)? {
                return Err(Error::NameTaken { name: spec.name, difference: "source" });
            }
            root.describe(&root.build_from_stream(&key, &spec, &options, (format, write), confirm)?)
        })
        .await
    }
}

impl OpenPool<'_> {
    /// The caller holds the key's lock, and has found the name free.
    pub(super) fn build_from_stream(
        &self,
        key: &Key,
        spec: &VolumeSpec,
        options: &VolumeOptions,
        (format, write): (Format, WriteFn),
        confirm: impl FnOnce() -> Result<()>,
    ) -> Result<Entry> {
        let (mut record, store) = options.record(self, spec, None)?;
        // The image's filesystem may have been made on small sectors.
        if format == Format::Image {
            record.sector_bytes = store.sector_bytes(self, false)?;
            options.check_takes_image()?;
        }
        let grant = self.admit(&record, store, spec.size.required().is_some())?;
        let fill = |draft: &Entry| {
            grant.spend(|| store.create(self, draft))?;
            store.write(self, draft, options, format, write)
        };
        self.build(self.place(key), (record, store), fill, |_| self.check_takes_volumes().and_then(|()| confirm()))
    }
}

impl UnlockedData {
    /// This blocks.
    pub fn read(self, Reader { read, tearing, .. }: Reader) -> Result<Consistency> {
        let consistency = match &self.image {
            None => read_files(&self.data, read, self.cache_time)?,
            Some((_, Some(place))) if tearing == Tearing::Refuse => {
                return Err(TransferError::Mounted { id: self.entry.id.clone(), place: place.clone() }.into());
            }
            Some((before, place)) => {
                read(&self.data)?;
                std::thread::sleep(self.cache_time);
                Consistency::of(place.is_none() && Version::of(&self.data.file)? == *before)
            }
        };
        self.entry.check_still_has(&self.data.file).map(|()| consistency)
    }
}
