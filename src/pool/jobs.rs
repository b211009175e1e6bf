//! Copies and deletes that go on when their caller has left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::Pool;
use crate::host::Progress;
use crate::volume::{Error, JobInfo, JobKind, LOCK_TIMEOUT, Mutex, Result, VolumeSpec};

/// How long a failure waits for a caller. An orchestrator repeats a call well within this.
const FAILURE_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// Each job by the id of what it makes or changes.
pub type Jobs = Mutex<BTreeMap<String, Job>>;

type Outcome = Option<std::result::Result<(), Arc<Error>>>;

#[derive(Clone)]
pub struct Job {
    kind: JobKind,
    subject: String,
    /// Tells a repeat of the call from another call about the same id.
    request: String,
    pub progress: Arc<Progress>,
    outcome: watch::Sender<Outcome>,
}

impl Job {
    pub fn new(kind: JobKind, subject: &str, request: String) -> Self {
        Self { kind, subject: subject.into(), request, progress: Arc::default(), outcome: watch::Sender::new(None) }
    }

    /// A repeat from another node may prefer another place, so the placement is no part of the request.
    pub fn for_volume(spec: &VolumeSpec) -> Result<Self> {
        let request = serde_json::to_string(&(&spec.origin, spec.size, &spec.requirements))?;
        Ok(Self::new(JobKind::Volume, spec.name.as_str(), request))
    }

    fn is_running(&self) -> bool {
        self.outcome.borrow().is_none()
    }

    async fn end(&self) -> Outcome {
        self.outcome.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }
}

impl Pool {
    /// Starts `work`, or joins the job that an earlier call with this request started, and waits for its end.
    pub(super) async fn run_job(
        &self,
        id: String,
        job: Job,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let joined = loop {
            let other = {
                let mut jobs = self.jobs.lock();
                match jobs.get(&id) {
                    Some(same) if same.request == job.request && !same.progress.is_cancelled() => break same.clone(),
                    Some(other) if other.is_running() => other.clone(),
                    _ => {
                        jobs.insert(id.clone(), job.clone());
                        tokio::spawn(self.clone().see_through(id.clone(), job.clone(), work));
                        break job;
                    }
                }
            };
            tokio::time::timeout(LOCK_TIMEOUT, other.end()).await.map_err(|_| Error::Busy(id.clone()))?;
        };
        let outcome = joined.end().await;
        self.forget_job(&id, &joined);
        outcome.unwrap_or(Ok(())).map_err(|error| Error::Backend { kind: error.kind(), cause: error.into() })
    }

    async fn see_through(self, id: String, job: Job, work: impl Future<Output = Result<()>>) {
        let outcome = work.await;
        let is_cancelled = job.progress.is_cancelled();
        let outcome = outcome.map_err(|error| if is_cancelled { Error::Cancelled(job.subject.clone()) } else { error });
        // A call that came too early to start anything is no failure to keep.
        let is_unheard = job.outcome.receiver_count() == 0 && !is_cancelled;
        let keep = match &outcome {
            Err(error) if is_unheard && !matches!(error, Error::Busy(_)) => {
                tracing::warn!(subject = job.subject, %error, "a copy has failed; the next call for it is told");
                true
            }
            _ => false,
        };
        if !keep {
            self.forget_job(&id, &job);
        }
        job.outcome.send_replace(Some(outcome.map_err(Arc::new)));
        if keep {
            tokio::time::sleep(FAILURE_LIFETIME).await;
            self.forget_job(&id, &job);
        }
    }

    /// Runs a removal on a thread that a shutdown does not wait for. The next start finishes it.
    pub(super) fn remove_in_background(&self, id: String, job: Job, remove: impl FnOnce(&Progress) + Send + 'static) {
        self.jobs.lock().insert(id.clone(), job.clone());
        let pool = self.clone();
        std::thread::spawn(move || {
            remove(&job.progress);
            pool.forget_job(&id, &job);
        });
    }

    fn forget_job(&self, id: &str, job: &Job) {
        self.jobs.lock().retain(|of, other| of != id || !Arc::ptr_eq(&other.progress, &job.progress));
    }

    pub(super) fn running_jobs(&self) -> Vec<JobInfo> {
        let describe = |job: &Job| {
            let (done, total) = job.progress.done_and_total();
            JobInfo { kind: job.kind, subject: job.subject.clone(), node: self.node().clone(), done, total }
        };
        self.jobs.lock().values().filter(|job| job.is_running()).map(describe).collect()
    }

    /// Cancels the copy that makes or changes `id`, and waits a while for it to clear up.
    pub(super) async fn cancel(&self, id: &str) {
        let Some(job) = self.jobs.lock().get(id).cloned() else { return };
        job.progress.cancel();
        if tokio::time::timeout(LOCK_TIMEOUT, job.end()).await.is_ok() {
            self.forget_job(id, &job);
        }
    }
}
