//! The driver's side of a repository: it starts workers and talks to them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::io::Errno;
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::opening::Unlocked;
use super::protocol::{Describe, Line, Message, Open, Request, Restore};
use super::{Location, worker};
use crate::host::{self, Context, Progress, descriptors, files, memory};
use crate::volume::{
    Backup, BackupError, BackupId, CancelToken, Error, ErrorKind, Mutex, Refusal, Restorer, Result, TransferError,
    WriteFn, uninterrupted,
};

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

/// Each lane runs only so many workers at a time, which bounds the driver's memory.
#[derive(Clone, Copy)]
pub enum Lane {
    /// Backups, restores, prunes and checks.
    Data,
    /// All that ends in moments, and must not wait behind those.
    Quick,
}

pub enum Opening {
    Existing,
    /// Makes the repository if there is none.
    Creating,
    /// The one with this id, which a controller has opened.
    Only(String),
}

pub struct Repository {
    pub location: Location,
    password_file: PathBuf,
    cache: PathBuf,
    /// Names the place where a repository was last seen, so that a folder that is not mounted never gets a new one.
    sighting: PathBuf,
    id: OnceLock<String>,
    unlocked: Mutex<Option<Unlocked>>,
    data_lane: Arc<Semaphore>,
    quick_lane: Arc<Semaphore>,
    stopping: CancelToken,
}

impl Repository {
    pub fn new(location: Location, password_file: PathBuf, lasting_folder: &Path) -> Self {
        let (data_lane, quick_lane) = (Semaphore::new(2).into(), Semaphore::new(1).into());
        Self {
            location,
            password_file,
            cache: lasting_folder.join("backup-cache"),
            sighting: lasting_folder.join("backup-repository"),
            id: OnceLock::new(),
            unlocked: Mutex::default(),
            data_lane,
            quick_lane,
            stopping: CancelToken::default(),
        }
    }

    /// Ends every worker, so that the driver can.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// Opens it, unless that has been done, and makes it if there is none.
    pub async fn ensure(self: &Arc<Self>) -> Result<String> {
        match self.id.get() {
            Some(id) => Ok(id.clone()),
            None => self
                .with_worker(Lane::Quick, Opening::Creating, |_| Ok(()))
                .await
                .map(|()| self.id.get().cloned().unwrap_or_default()),
        }
    }

    pub async fn ask<R: Request<Reply: 'static> + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        request: R,
    ) -> Result<R::Reply> {
        self.with_worker(lane, Opening::Existing, |worker| worker.ask(request)).await
    }

    /// Dropping the future ends the worker.
    pub async fn with_worker<T: Send + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        opening: Opening,
        work: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (repository, progress) = (self.clone(), Arc::<Progress>::default());
        let _wanted = progress.cancel_on_drop();
        uninterrupted((), move || work(&mut repository.start(lane, opening, progress)?)).await
    }

    /// This blocks, also while the lane is full. Cancelling `progress` ends the wait, and later the worker.
    pub fn start(&self, lane: Lane, opening: Opening, progress: Arc<Progress>) -> Result<Worker> {
        let lane = if matches!(lane, Lane::Data) { &self.data_lane } else { &self.quick_lane };
        let permit = loop {
            check_wanted(&progress, &self.stopping)?;
            match lane.clone().try_acquire_owned() {
                Ok(permit) => break permit,
                Err(_) => std::thread::sleep(BETWEEN_LOOKS),
            }
        };
        let mut worker =
            Worker::spawn(permit, progress, self.stopping.clone()).doing(|| "start the backup worker".into())?;
        // A folder is as near as a cache would be.
        let open_cache = || files::make_private_folder(&self.cache).and_then(|()| files::open_folder(&self.cache)).ok();
        let cache = (!matches!(self.location, Location::Folder(_))).then(open_cache).flatten();
        let (location, password_file) = (self.location.clone(), self.password_file.clone());
        let place = location.to_string();
        let was_seen = files::read(&self.sighting).is_ok_and(|seen| seen.as_deref() == Some(place.as_bytes()));
        let may_create = matches!(opening, Opening::Creating) && self.id.get().is_none() && !was_seen;
        let (has_cache, unlocked) = (cache.is_some(), self.unlocked.lock().clone());
        let open = Open { location, password_file, may_create, has_cache, unlocked };
        let found = worker.ask_with(open, cache.as_ref().map(AsFd::as_fd))?;
        let expected = if let Opening::Only(id) = &opening { Some(id) } else { self.id.get() };
        match (found, expected) {
            (None, _) if was_seen => Err(BackupError::Vanished(place).into()),
            (None, None) => Err(BackupError::NoRepository(place).into()),
            (Some((found, unlocked)), _) if expected.is_none_or(|id| *id == found) => {
                // A controller may have nowhere to write.
                if self.id.set(found).is_ok() && !was_seen {
                    let _ = files::replace(&self.sighting, place.as_bytes());
                }
                *self.unlocked.lock() = Some(unlocked);
                Ok(worker)
            }
            _ => Err(BackupError::OtherRepository(place).into()),
        }
    }
}

impl Restorer for Repository {
    fn open(&self, id: &BackupId, progress: &Arc<Progress>) -> Result<(Backup, WriteFn)> {
        let (mut worker, id) = (self.start(Lane::Data, Opening::Existing, progress.clone())?, id.clone());
        let backup = worker.ask(Describe(id.clone()))?;
        let write =
            move |target: &File, neighbours| match worker.ask_with(Restore { id, neighbours }, Some(target.as_fd())) {
                // Only the caller knows whether the volume or its pool is too small.
                Err(error) if error.kind() == ErrorKind::Exhausted => {
                    Ok(Err(Errno::NOSPC).doing(|| "restore the backup".into())?)
                }
                other => other,
            };
        Ok((backup, Box::new(write)))
    }
}

fn check_wanted(progress: &Progress, stopping: &CancelToken) -> Result<()> {
    stopping.check().map_err(|_| TransferError::Stopping)?;
    Ok(progress.advance(0).doing(|| "go on with the backup repository".into())?)
}

pub struct Worker {
    /// `None` once it has ended.
    child: Option<Child>,
    lines: BufReader<UnixStream>,
    files: UnixStream,
    progress: Arc<Progress>,
    stopping: CancelToken,
    _permit: OwnedSemaphorePermit,
}

impl Worker {
    fn spawn(_permit: OwnedSemaphorePermit, progress: Arc<Progress>, stopping: CancelToken) -> io::Result<Self> {
        let ((lines, its_lines), (files, its_files)) = (UnixStream::pair()?, UnixStream::pair()?);
        lines.set_read_timeout(Some(BETWEEN_LOOKS))?;
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, it hears of a Ctrl-C from the driver, and still removes its lock.
        command.arg0("stowage").arg(worker::COMMAND).process_group(0);
        let child = command.stdin(OwnedFd::from(its_lines)).stdout(OwnedFd::from(its_files)).spawn()?;
        Ok(Self { child: Some(child), lines: BufReader::new(lines), files, progress, stopping, _permit })
    }

    pub fn ask<R: Request>(&mut self, request: R) -> Result<R::Reply> {
        self.ask_with(request, None)
    }

    /// However this returns, the worker has closed `file`.
    pub fn ask_with<R: Request>(&mut self, request: R, file: Option<BorrowedFd>) -> Result<R::Reply> {
        let reply = self.exchange(&request.into(), file).inspect_err(|_| drop(self.end()))?;
        Ok(serde_json::from_str(reply.get())?)
    }

    fn exchange(&mut self, message: &Message, file: Option<BorrowedFd>) -> Result<Box<RawValue>> {
        // If these fail the worker has ended, and its last line or its exit says why.
        let _ = file.map(|file| descriptors::send(&self.files, file));
        let _ = self.lines.get_mut().write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat());
        let mut line = Vec::new();
        loop {
            check_wanted(&self.progress, &self.stopping)?;
            match self.lines.read_until(b'\n', &mut line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Ok(_) if line.ends_with(b"\n") => {}
                _ => return Err(BackupError::WorkerDied(self.end()).into()),
            }
            match serde_json::from_slice(&std::mem::take(&mut line))? {
                Line::Progress { done, total } => self.progress.set(done, total),
                Line::Outcome(outcome) => {
                    return outcome.map_err(|Refusal { kind, message }| Error::Backend { kind, cause: message.into() });
                }
            }
        }
    }

    /// Says how it ended. One that is stuck on a lost server is left to a thread.
    fn end(&mut self) -> String {
        let Some(mut child) = self.child.take() else { return "it had ended already".into() };
        let _ = self.lines.get_ref().shutdown(Shutdown::Both);
        let mut ends_within =
            |time| host::wait_until(time, || Ok(!matches!(child.try_wait(), Ok(None)))).unwrap_or(false);
        if !ends_within(2 * worker::PARTING_TIME) {
            let _ = child.kill();
            let _ = host::wait_briefly(|| Ok(!matches!(child.try_wait(), Ok(None))));
        }
        let status = child.try_wait().ok().flatten();
        if status.is_none() {
            std::thread::spawn(move || child.wait());
        }
        status.map_or("it hangs".into(), |status| status.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end();
        memory::release_code_pages();
    }
}
