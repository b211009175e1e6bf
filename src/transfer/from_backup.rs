//! Streams one file out of a backup.

use std::io::{self, Write};
use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::pipe::{self, Outlet};
use crate::admin::Admin;
use crate::host::Context;
use crate::restic::protocol::Dump;
use crate::restic::{Lane, Opening};
use crate::volume::{BackupId, Result, Size, TransferError, uninterrupted};

#[derive(Serialize, Deserialize)]
pub struct FileRequest {
    pub backup: BackupId,
    pub path: String,
}

/// Returns the file's length.
pub async fn get_file(
    admin: &Admin,
    FileRequest { backup: id, path }: FileRequest,
    out: mpsc::Sender<Vec<u8>>,
    interruption: impl Future<Output = TransferError>,
) -> Result<Size> {
    let repository = admin.backups.manager()?.repository()?;
    let work = async |mut outlet: Outlet| {
        let (mut from_worker, to_worker) = io::pipe().doing(|| "make a pipe".into())?;
        let dump = repository.with_worker(Lane::Data, Opening::Existing, move |worker| {
            worker.ask_with(Dump { id, path }, Some(to_worker.as_fd()))
        });
        let mut pass_on =
            move || io::copy(&mut from_worker, &mut outlet).and_then(|length| outlet.flush().map(|()| Size(length)));
        let (dumped, length) =
            tokio::join!(dump, uninterrupted((), move || Ok(pass_on().doing(|| "pass the file on".into())?)));
        dumped.and(length)
    };
    pipe::produce(out, super::export::TIMEOUT, interruption, work).await
}
