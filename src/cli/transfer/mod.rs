//! `stowage volume export` and `import`, and `stowage snapshot export`.

mod archive_file;

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use archive_file::ArchiveFile;
use clap::Args;
use futures_util::future::OptionFuture;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::arguments::{Storage, name, parameter, parameter_map};
use super::claim::ForClaim;
use super::client::{Client, Options};
use super::exec::TimedOutput;
use super::output::{self, printable};
use super::{Exit, Failure, bad_arguments, size};
use crate::admin::protocol;
use crate::csi::transfer::{Frame, TransferClient};
use crate::host::filesystem::FsType;
use crate::host::signals;
use crate::settings::{Result, choice};
use crate::transfer::{ExportRequest, Exported, FileRequest, ImportRequest, Imported, PIECE_BYTES, Subject};
use crate::volume::{Format, Name, NodeId, Size, VolumeType};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage snapshot export nightly db.tar
  stowage volume export data | zstd >data.tar.zst
  stowage volume export db --format files | tar -t")]
pub struct Export {
    /// Its id or name, or a volume's claim.
    #[arg(value_name = "NAME")]
    named: String,

    /// A file that does not exist yet [default: standard output]
    file: Option<PathBuf>,

    /// files or image [default: files for a directory, and otherwise image]
    #[arg(long, value_parser = choice::<Format>)]
    format: Option<Format>,

    /// Succeed even if a workload writes meanwhile, so that the archive shows no single instant.
    #[arg(long)]
    allow_torn: bool,
}

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume import db db.tar
  stowage volume import data data.tar.zst --type image --size 20G
  tar -C /srv/old --format=posix --xattrs -S -c . | stowage volume import data")]
pub struct Import {
    /// A name that no other volume has.
    #[arg(value_parser = name)]
    name: Name,

    /// An export, or any tar archive, plain or compressed with gzip, zstd, xz or bzip2 [default: standard input]
    file: Option<PathBuf>,

    /// Such as 10G or 512MiB [default: that of the exported volume]
    #[arg(long, value_parser = size::parse)]
    size: Option<Size>,

    /// image, thin or directory [default: that of the export; for a plain tar directory, or with --size the backend's own]
    #[arg(long = "type", value_name = "TYPE", value_parser = choice::<VolumeType>)]
    kind: Option<VolumeType>,

    /// ext4, xfs or btrfs, to put the files on. Implies --type image.
    #[arg(long, conflicts_with = "block")]
    filesystem: Option<FsType>,

    /// The image is for use as a raw device, so even a btrfs in it keeps its UUID.
    #[arg(long)]
    block: bool,

    /// The node to make it on [default: the one that is asked, or from a controller the one with the most room]
    #[arg(long)]
    node: Option<NodeId>,

    #[command(flatten)]
    storage: Storage,

    /// A parameter as in a storage class, such as uid=1000. May be repeated.
    #[arg(long = "parameter", short, value_name = "NAME=VALUE", value_parser = parameter)]
    parameters: Vec<(String, String)>,

    #[command(flatten)]
    claim: ForClaim,
}

impl Export {
    pub async fn run(self, options: &Options, subject: fn(String) -> Subject) -> Result<()> {
        let request = ExportRequest { subject: subject(self.named), format: self.format, allow_torn: self.allow_torn };
        let destination = Destination::new(&self.file)?;
        let (client, is_stream) = (options.connect().await?, matches!(destination, Destination::Stream(_)));
        let bar = progress_bar(expected_bytes(&client, &request.subject).await)?;
        let mut transfers = TransferClient::new(client.channel.clone());
        let report: Exported = destination.save(transfers.export(Frame::of_json(&request)?), bar).await?;
        if !is_stream {
            return options.output.print(&report, describe_export);
        }
        let json = (options.output == output::Format::Json).then(|| serde_json::to_string_pretty(&report));
        eprintln!("{}", json.transpose()?.unwrap_or_else(|| describe_export(&report)));
        Ok(())
    }
}

/// A file of a backup is often text, so unlike an archive it may go to a terminal.
pub async fn get_file(client: &Client, request: FileRequest, file: Option<PathBuf>) -> Result<()> {
    let (destination, bar) = match named_file(&file) {
        Some(path) => (Destination::File(path), progress_bar(None)?),
        None => (Destination::Stream(io::stdout().as_fd().try_clone_to_owned()?.into()), ProgressBar::hidden()),
    };
    let mut transfers = TransferClient::new(client.channel.clone());
    destination.save::<Size>(transfers.get_file(Frame::of_json(&request)?), bar).await.map(drop)
}

enum Destination<'a> {
    Stream(File),
    File(&'a Path),
}

impl<'a> Destination<'a> {
    fn new(file: &'a Option<PathBuf>) -> Result<Self> {
        let stream =
            || standard_stream(io::stdout(), "name a file to write, or redirect standard output").map(Self::Stream);
        named_file(file).map_or_else(stream, |path| Ok(Self::File(path)))
    }

    /// Stores the data that `call` answers with, and returns its report.
    async fn save<T: DeserializeOwned>(self, call: impl Future<Output = Frames>, bar: ProgressBar) -> Result<T> {
        match self {
            Self::Stream(out) => {
                let mut timed = TimedOutput::new(&out);
                let report = download(call, &mut timed, bar).await?;
                timed.wait_for_reader().await;
                sync_if_stored(&out).map_err(|cause| format!("cannot write the archive: {cause}"))?;
                Ok(report)
            }
            Self::File(path) => {
                let (interrupted, mut archive) = (interruption()?, ArchiveFile::start(path)?);
                let report = tokio::select! {
                    report = download(call, &mut archive.file, bar) => report?,
                    () = interrupted => return Err("interrupted; no file was made".into()),
                };
                archive.finish().map(|()| report)
            }
        }
    }
}

type Frames = tonic::Result<tonic::Response<tonic::Streaming<Frame>>>;

async fn download<T: DeserializeOwned>(
    call: impl Future<Output = Frames>,
    out: &mut impl Write,
    bar: ProgressBar,
) -> Result<T> {
    let mut frames = call.await?.into_inner();
    while let Some(Frame { json, data }) = frames.message().await? {
        if !json.is_empty() {
            return Ok(serde_json::from_slice(&json)?);
        }
        out.write_all(&data).map_err(|cause| format!("cannot write the archive: {cause}"))?;
        bar.inc(data.len() as u64);
    }
    Err(Failure::new(Exit::Unreachable, "the driver broke off; see its log, then run this again").into())
}

fn sync_if_stored(out: &File) -> io::Result<()> {
    let kind = out.metadata()?.file_type();
    if kind.is_file() || kind.is_block_device() { out.sync_all() } else { Ok(()) }
}

/// Measuring reads a whole directory, which is worth it only for a bar that someone sees.
async fn expected_bytes(client: &Client, subject: &Subject) -> Option<u64> {
    let (Subject::Volume(named), true) = (subject, io::stderr().is_terminal()) else { return None };
    let volume = client.ask(protocol::Volume { named: named.clone(), measure: true }).await.ok()?;
    Some(volume.used_bytes?.0)
}

fn describe_export(Exported { id, torn, archive_bytes, sha256, .. }: &Exported) -> String {
    let warning = if *torn { ", TORN: it was in use meanwhile" } else { "" };
    format!("exported {}: {}{warning}\nsha256 {sha256}", printable(id), size::show(*archive_bytes))
}

pub async fn import(options: &Options, import: Import) -> Result<()> {
    let Import { name, file, size, kind, filesystem, block, node, storage, parameters, claim } = import;
    if kind.is_some_and(|kind| !kind.is_device()) && filesystem.is_some() {
        return bad_arguments("a directory has no filesystem of its own; give --type image");
    }
    let kind = kind.map(|kind| ("type".into(), kind.to_string()));
    let parameters =
        parameter_map(parameters.into_iter().chain(kind).chain(storage.parameters()).chain(claim.parameters()))?;
    let node = node.map(|node| node.label());
    let request = ImportRequest { name: name.as_str().into(), size, filesystem, block, parameters, node };
    let input = match named_file(&file) {
        Some(path) => File::open(path).map_err(|cause| format!("cannot open {path:?}: {cause}"))?,
        None => standard_stream(io::stdin(), "name a file to read, or pipe an archive in")?,
    };
    let client = options.connect().await?;
    claim.hold(&client).await?;
    let report = upload(&client, &request, input).await?;
    claim.bind(&client, &report.id).await?;
    options.output.print(&report, |Imported { id, name, kind, size_bytes, sha256, .. }| {
        format!("imported volume {} ({id}): {kind}, {}\nsha256 {sha256}", printable(name), size::show(*size_bytes))
    })
}

async fn upload(client: &Client, request: &ImportRequest, mut input: File) -> Result<Imported> {
    let bar = progress_bar(input.metadata().ok().filter(|found| found.is_file()).map(|found| found.len()))?;
    let ((sender, pieces), progress) = (mpsc::channel(1), bar.downgrade());
    let reading = tokio::task::spawn_blocking(move || {
        loop {
            let mut piece = vec![0; PIECE_BYTES];
            let count = input.read(&mut piece)?;
            piece.truncate(count);
            if count == 0 || sender.blocking_send(piece).is_err() {
                return io::Result::Ok(());
            }
            progress.upgrade().inspect(|bar| bar.inc(count as u64));
        }
    });
    let frames = tokio_stream::once(Frame::of_json(request)?).chain(ReceiverStream::new(pieces).map(Frame::of_data));
    match TransferClient::new(client.channel.clone()).import(frames).await {
        Ok(report) => Ok(serde_json::from_slice(&report.into_inner().json)?),
        // To the driver, input that cannot be read looks cut short.
        Err(status) if reading.is_finished() => match reading.await? {
            Err(cause) => Err(format!("cannot read the archive: {cause}").into()),
            Ok(()) => Err(status.into()),
        },
        Err(status) => Err(status.into()),
    }
}

fn named_file(argument: &Option<PathBuf>) -> Option<&Path> {
    argument.as_deref().filter(|path| *path != Path::new("-"))
}

/// Gives an unbuffered file, since Rust's standard output scans each write for line ends.
fn standard_stream(stream: impl AsFd + IsTerminal, fix: &str) -> Result<File> {
    if stream.is_terminal() {
        return bad_arguments(format!("an archive cannot pass through a terminal; {fix}"));
    }
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

/// The bar shows only on a terminal, and is cleared when dropped.
fn progress_bar(expected_bytes: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match expected_bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear))
}

/// Keeps these signals from ending the process before it has removed its unfinished file.
fn interruption() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = (!signals::is_ignored(libc::SIGHUP)).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(_) = OptionFuture::from(hangup.as_mut().map(|hangup| hangup.recv())) => {}
        }
    })
}
