//! The worker process. It ends at its first failure, and as soon as the driver hangs up or dies.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use serde_json::value::RawValue;

use super::adapter::Watch;
use super::protocol::Line;
use super::session::Session;
use crate::host::{Progress, machine, memory};
use crate::volume::{BackupError, Refusal, Result};

/// The hidden command that runs it.
pub const COMMAND: &str = "backup-worker";

const BETWEEN_REPORTS: Duration = Duration::from_millis(200);
/// How long it tries to remove its lock. It may have a volume open meanwhile.
pub(super) const PARTING_TIME: Duration = Duration::from_secs(2);
/// Threads, each with buffers of its own, are started for every core in sight.
const MOST_CORES: usize = 4;

enum Event {
    Outcome(Result<Box<RawValue>>),
    HungUp,
}

pub fn run() -> ExitCode {
    memory::share_one_arena();
    memory::return_large_blocks();
    machine::keep_to_cores(MOST_CORES);
    machine::yield_memory_first();
    // Two more than there are cores, since a thread also waits for its reads and uploads.
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads + 2).build_global();
    let (sender, events) = mpsc::channel();
    let (alarms, panics) = (sender.clone(), sender.clone());
    let alarm = Box::new(move |error| drop(alarms.send(Event::Outcome(Err(error)))));
    std::panic::set_hook(Box::new(move |panic| {
        let _ = panics.send(Event::Outcome(Err(BackupError::WorkerDied(panic.to_string().replace('\n', " ")).into())));
    }));
    let watch = Arc::new(Watch { alarm, progress: Progress::default(), lock: Default::default() });
    start_work(Session::new(watch.clone()), sender);
    let last_line = report(&watch.progress, &events);

    let (parting, parted) = mpsc::channel::<()>();
    thread::spawn(move || drop((watch.lock.get().map(|lock| lock.release()), parting)));
    let _ = parted.recv_timeout(PARTING_TIME);
    match last_line {
        Ok(None) => ExitCode::SUCCESS,
        Ok(Some(refusal)) => say(&Line::Outcome(Err(refusal))).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Err(_) => ExitCode::FAILURE,
    }
}

/// One thread listens even while the other works, so that a hang-up is noticed at once.
fn start_work(mut session: Session, events: Sender<Event>) {
    let ((requests, lines), hang_up) = (mpsc::channel::<String>(), events.clone());
    thread::spawn(move || {
        let _ = io::stdin().lines().map_while(io::Result::ok).try_for_each(|line| requests.send(line));
        let _ = hang_up.send(Event::HungUp);
    });
    thread::spawn(move || {
        for line in lines {
            let outcome = serde_json::from_str(&line).map_err(Into::into).and_then(|message| session.answer(message));
            let _ = events.send(Event::Outcome(outcome));
        }
    });
}

/// Passes on answers and progress, until a hang-up or the failure that it returns.
fn report(progress: &Progress, events: &Receiver<Event>) -> io::Result<Option<Refusal>> {
    let mut reported = (0, 0);
    loop {
        match events.recv_timeout(BETWEEN_REPORTS) {
            Ok(Event::Outcome(Ok(reply))) => say(&Line::Outcome(Ok(reply)))?,
            Ok(Event::Outcome(Err(error))) => return Ok(Some(error.into())),
            Ok(Event::HungUp) | Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) if progress.done_and_total() == reported => {}
            Err(RecvTimeoutError::Timeout) => {
                reported = progress.done_and_total();
                say(&Line::Progress { done: reported.0, total: reported.1 })?;
            }
        }
    }
}

/// Standard input is a socket, and carries the answers too.
fn say(line: &Line) -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.write_all(&[serde_json::to_vec(line)?, b"\n".into()].concat())
}
