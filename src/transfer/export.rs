//! Exports a volume or a snapshot. The archive is sealed only if it shows one instant.

use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::manifest::Manifest;
use super::pipe::{self, Outlet};
use super::relayed::Relayed;
use super::{ExportRequest, Exported, Subject, contents, own_node};
use crate::admin::Admin;
use crate::archive::{self, Writer};
use crate::host::Context;
use crate::host::tree::Fingerprint;
use crate::volume::{
    Consistency, ContentSource, Data, Format, Reader, Result, Size, Tearing, TransferError, VolumeType, uninterrupted,
};

/// An export fails if nothing reads it for this long, since it may be keeping a disk from other nodes.
pub(super) const TIMEOUT: Duration = Duration::from_secs(600);

/// A request whose subject has been looked up.
#[derive(Serialize, Deserialize)]
pub(super) struct Found {
    pub source: ContentSource,
    kind: VolumeType,
    format: Option<Format>,
    allow_torn: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    encrypted: bool,
}

/// Runs the export here, or on the node that has the data.
pub async fn export(
    admin: &Admin,
    request: ExportRequest,
    out: mpsc::Sender<Vec<u8>>,
    interruption: impl Future<Output = TransferError>,
) -> Result<Exported> {
    let Some(relay) = &admin.backend.relay else {
        contents(admin)?;
        return export_here(admin, find_here(admin, &request).await?, out, interruption).await;
    };
    let found = find(admin, &request).await?;
    let runner = relay.exporter(&found.source, own_node(admin).as_ref()).await?;
    let Some(runner) = runner else { return export_here(admin, found, out, interruption).await };
    let request = Relayed::Export(found);
    tokio::select! {
        outcome = relay.export(runner, &request, out) => outcome,
        error = interruption => Err(error.into()),
    }
}

pub(super) async fn export_here(
    admin: &Admin,
    Found { source, kind, format, allow_torn, encrypted }: Found,
    out: mpsc::Sender<Vec<u8>>,
    interruption: impl Future<Output = TransferError>,
) -> Result<Exported> {
    let contents = contents(admin)?;
    let format = format.unwrap_or(if kind.is_device() { Format::Image } else { Format::Files });
    let (id, tearing) = (source.id().to_owned(), if allow_torn { Tearing::Allow } else { Tearing::Refuse });
    let (interrupt, recalled) = oneshot::channel();
    let interruption = async {
        tokio::select! {
            error = interruption => error,
            Ok(error) = recalled => error,
        }
    };
    let work = |outlet| async move {
        let (sender, unsealed) = std::sync::mpsc::channel();
        let read = move |data: &Data| {
            let (archive, fingerprint) = pack(data, format, kind, encrypted || data.is_ciphertext, outlet)?;
            let _ = sender.send(archive);
            Ok(fingerprint)
        };
        let consistency = contents.read(source, format, Reader { read: Box::new(read), tearing, interrupt }).await;
        // Even after a failure this must be on a thread that may block, since an archive flushes when it is dropped.
        uninterrupted((), move || {
            let torn = consistency? == Consistency::Torn;
            let archive = unsealed.try_recv().ok().filter(|_| allow_torn || !torn);
            let checksum =
                archive.ok_or(TransferError::Torn(id.clone()))?.finish().doing(|| "finish the archive".into())?;
            Ok(Exported { id, format, torn, archive_bytes: Size(checksum.bytes), sha256: checksum.sha256() })
        })
        .await
    };
    pipe::produce(out, TIMEOUT, interruption, work).await
}

/// A node that knows no peers cannot look up another's id, but can say whose it is. The lookup comes first, since a
/// snapshot that has moved here keeps its id.
async fn find_here(admin: &Admin, request: &ExportRequest) -> Result<Found> {
    let id = request.subject.named().trim();
    let owner = admin.backend.controller()?.node_of(id).filter(|owner| Some(owner) != own_node(admin).as_ref());
    match (find(admin, request).await, owner) {
        (Err(_), Some(owner)) => Err(TransferError::Elsewhere { id: id.into(), owner }.into()),
        (found, _) => found,
    }
}

async fn find(admin: &Admin, &ExportRequest { ref subject, format, allow_torn }: &ExportRequest) -> Result<Found> {
    let (source, kind, encrypted) = match subject {
        Subject::Volume(named) => {
            admin.find_volume(named, false).await.map(|it| (ContentSource::Volume(it.id), it.kind, it.encrypted))?
        }
        Subject::Snapshot(named) => {
            admin.find_snapshot(named).await.map(|it| (ContentSource::Snapshot(it.id), it.kind, false))?
        }
    };
    // A damaged entry has no type, and opening it says what is wrong.
    Ok(Found { source, kind: kind.unwrap_or(VolumeType::Disk), format, allow_torn, encrypted })
}

fn pack(
    data: &Data,
    format: Format,
    kind: VolumeType,
    encrypted: bool,
    outlet: Outlet,
) -> Result<(Writer<Outlet>, Option<Fingerprint>)> {
    let start = |size| Manifest::new(format, kind, size, data.filesystem).encrypted_if(encrypted).start_archive(outlet);
    match format {
        Format::Files => {
            let mut archive = start(data.size)?;
            let fingerprint = archive::pack(data.file.as_fd(), &mut archive)?;
            Ok((archive, Some(fingerprint)))
        }
        Format::Image => {
            let length = (&data.file).seek(SeekFrom::End(0)).doing(|| "measure the image".into())?;
            let mut archive = start(Size(length))?;
            archive::pack_image(&data.file, length, &mut archive)?;
            Ok((archive, None))
        }
    }
}
