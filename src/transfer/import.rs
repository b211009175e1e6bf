//! Imports an archive into a new volume. A failure leaves nothing behind.

use std::fs::File;
use std::os::fd::AsFd;

use futures_util::Stream;

use super::manifest::Manifest;
use super::pipe::{self, Inlet};
use super::relayed::Relayed;
use super::{ImportRequest, Imported, contents, own_node};
use crate::admin::Admin;
use crate::archive::{self, Fault};
use crate::host::{self, Context};
use crate::volume::{Error, ErrorKind, Format, Result, Size, TransferError, VolumeType, Writer, uninterrupted};

/// Runs the import here, or on the node that is to have the volume.
pub async fn import(
    admin: &Admin,
    request: ImportRequest,
    data: impl Stream<Item = Vec<u8>>,
    interruption: impl Future<Output = TransferError>,
) -> Result<Imported> {
    let here = own_node(admin);
    let Some(relay) = &admin.backend.relay else {
        return match request.node.clone().filter(|node| Some(node) != here.as_ref()) {
            Some(other) => Err(TransferError::OutOfReach(other).into()),
            None => import_here(admin, request, data, interruption).await,
        };
    };
    let Some(runner) = relay.importer(request.node.as_ref(), here.as_ref()).await? else {
        return import_here(admin, request, data, interruption).await;
    };
    let (name, request) = (request.name.parse()?, Relayed::Import(request));
    tokio::select! {
        biased;
        error = interruption => Err(error.into()),
        outcome = relay.import(runner, &name, &request, data) => outcome,
    }
}

pub(super) async fn import_here(
    admin: &Admin,
    request: ImportRequest,
    data: impl Stream<Item = Vec<u8>>,
    interruption: impl Future<Output = TransferError>,
) -> Result<Imported> {
    let contents = contents(admin)?;
    let work = |inlet: Inlet| async move {
        let (name, cancel) = (request.name.clone(), inlet.cancel.clone());
        let open = || Manifest::open_archive(inlet.decompressed().doing(|| "import".into())?);
        let (manifest, mut archive) = uninterrupted((), open).await?;
        let spec = request.spec(&manifest, !admin.backend.features.attaches)?;
        let (Manifest { format, size_bytes: size, .. }, (sender, checksum)) = (manifest, std::sync::mpsc::channel());
        let write = move |target: &File, neighbours| {
            match format {
                Format::Files => archive::unpack(&mut archive, target.as_fd(), neighbours)?,
                Format::Image => archive::unpack_image(&mut archive, target, size.0, neighbours)?,
            }
            Ok(sender.send(archive.checksum).map_err(|_| TransferError::HungUp)?)
        };
        let volume = contents.write(spec, format, Writer { write: Box::new(write), size, cancel }).await?;
        let checksum = checksum.try_recv().map_err(|_| TransferError::HungUp)?;
        let (kind, archive_bytes) = (volume.description.kind.unwrap_or(VolumeType::Disk), Size(checksum.bytes));
        Ok(Imported { id: volume.id, name, kind, size_bytes: volume.size, archive_bytes, sha256: checksum.sha256() })
    };
    pipe::consume(data, interruption, work).await.map_err(blame_archive)
}

/// A bad archive is no fault of the driver's.
fn blame_archive(error: Error) -> Error {
    match &error {
        Error::Host(host::Error::Io { cause, .. }) if Fault::behind(cause).is_some() => {
            Error::Backend { kind: ErrorKind::Damaged, cause: error.into() }
        }
        _ => error,
    }
}
