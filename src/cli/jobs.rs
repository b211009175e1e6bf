//! How commands show, wait for and cancel the driver's long copies and deletes.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tokio::time::sleep;

use super::Driver;
use super::output::printable;
use crate::admin::{Inventory, protocol};
use crate::doctor::shell_word;
use crate::pool::{EntryKind, Key};
use crate::settings::Result;
use crate::volume::{JobInfo, JobKind, MoveStatus};

const POLL: Duration = Duration::from_millis(250);

/// What a `list` prints as JSON.
#[derive(Serialize)]
pub struct Listed<T> {
    #[serde(flatten)]
    pub inventory: Inventory<T>,
    pub jobs: Vec<JobInfo>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<MoveStatus>,
}

impl<T> Listed<T> {
    /// Adds the jobs that concern this kind of entry.
    pub async fn with_jobs(
        driver: &Driver,
        kind: EntryKind,
        inventory: impl Future<Output = Result<Inventory<T>>>,
    ) -> Result<Self> {
        let (mut jobs, inventory) = tokio::join!(driver.jobs(), inventory);
        jobs.retain(|job| concerns(job) == kind);
        Ok(Self { inventory: inventory?, jobs, moves: Vec::new() })
    }
}

fn concerns(job: &JobInfo) -> EntryKind {
    match job.kind {
        JobKind::Snapshot => EntryKind::Snapshots,
        JobKind::Delete if Key::from_id(EntryKind::Snapshots, &job.subject).is_some() => EntryKind::Snapshots,
        JobKind::Volume | JobKind::Restore | JobKind::Backup | JobKind::Delete | JobKind::Unknown => EntryKind::Volumes,
    }
}

/// A line for each on standard error, which keeps the table whole for `grep` and `awk`.
pub fn mention(jobs: &[JobInfo]) {
    jobs.iter().for_each(|job| eprintln!("stowage: {}", describe(job)));
}

pub fn describe(job: &JobInfo) -> String {
    let subject = printable(&job.subject);
    match job.kind {
        JobKind::Volume => format!("volume {subject} is being made: {job}"),
        JobKind::Snapshot => format!("snapshot {subject} is being taken: {job}"),
        JobKind::Restore => format!("volume {subject} is being restored: {job}"),
        JobKind::Backup => format!("volume {subject} is being backed up: {job}"),
        JobKind::Delete => format!("the space of {subject} is still being freed: {job}"),
        JobKind::Unknown => format!("a job is running for {subject} on node {}", job.node),
    }
}

/// Names a job, which may or may not be running.
pub struct Job<'a> {
    pub driver: &'a Driver,
    pub kind: JobKind,
    pub subject: &'a str,
}

impl Job<'_> {
    pub async fn find(&self) -> Option<JobInfo> {
        self.driver.jobs().await.into_iter().find(|job| self.is(job))
    }

    fn is(&self, job: &JobInfo) -> bool {
        job.kind == self.kind && job.subject == self.subject
    }

    /// Like [`Self::follow`], for a copy that a backend of disks makes by itself, and runs no job for.
    pub async fn follow_copy<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        if self.driver.attaches() { call.await } else { self.follow(call).await }
    }

    /// Waits for the call that runs the job, with a bar on a terminal. Ctrl-C ends only the waiting.
    pub async fn follow<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        let sized = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")?;
        let open_ended = ProgressStyle::with_template("{spinner} {bytes} copied")?;
        tokio::select! {
            biased;
            caught = tokio::signal::ctrl_c() => Err(caught.map(|()| self.interruption_notice())?.into()),
            outcome = call => outcome,
            never = self.draw(&bar, sized, open_ended) => match never {},
        }
    }

    async fn draw(&self, bar: &ProgressBar, sized: ProgressStyle, open_ended: ProgressStyle) -> Infallible {
        if bar.is_hidden() {
            return pending().await;
        }
        loop {
            sleep(POLL).await;
            let Some(JobInfo { done, total, .. }) = self.find().await else { continue };
            bar.set_style(if total == 0 { open_ended.clone() } else { sized.clone() });
            bar.update(|state| {
                state.set_len(total.max(done));
                state.set_pos(done);
            });
        }
    }

    fn interruption_notice(&self) -> String {
        let subject = printable(&shell_word(self.subject));
        let (noun, cancel) = match self.kind {
            JobKind::Backup => {
                return "interrupted, but the backup goes on in the driver; see `stowage backup list`".into();
            }
            JobKind::Snapshot => ("snapshot", format!("delete {subject}")),
            JobKind::Restore => ("volume", format!("restore {subject} --cancel")),
            JobKind::Volume | JobKind::Delete | JobKind::Unknown => ("volume", format!("delete {subject}")),
        };
        format!(
            "interrupted, but the copy goes on in the driver; follow it with `stowage {noun} list`, or cancel it with \
             `stowage {noun} {cancel}`"
        )
    }

    /// Returns when the job has ended, which it may have done by finishing.
    pub async fn cancel(&self) -> Result<()> {
        loop {
            self.driver.client.ask(protocol::CancelJob { kind: self.kind, subject: self.subject.into() }).await?;
            if !self.driver.client.ask(protocol::Jobs).await?.iter().any(|job| self.is(job)) {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }
}
