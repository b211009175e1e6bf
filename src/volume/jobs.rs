//! Copies and deletes that go on when their caller has left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Error, JobInfo, JobKind, LOCK_TIMEOUT, Mutex, NodeLabel, Result, VolumeSpec};
use crate::host::Progress;

/// How long a failure waits for a caller. An orchestrator repeats a call well within this.
const FAILURE_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// Each job by the id of what it makes or changes.
pub struct Jobs<T = ()>(Mutex<BTreeMap<String, Job<T>>>);

impl<T> Default for Jobs<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

type Outcome<T> = Option<std::result::Result<T, Arc<Error>>>;

#[derive(Clone)]
pub struct Job<T = ()> {
    kind: JobKind,
    subject: String,
    /// Tells a repeat of the call from another call about the same id.
    request: String,
    pub progress: Arc<Progress>,
    outcome: watch::Sender<Outcome<T>>,
}

impl<T: Clone> Job<T> {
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

    async fn end(&self) -> Outcome<T> {
        self.outcome.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }
}

impl<T: Clone + Send + Sync + 'static> Jobs<T> {
    /// Starts `work`, or joins the job that an earlier call with this request started, and waits for its end.
    pub async fn run(
        self: &Arc<Self>,
        id: String,
        job: Job<T>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let joined = loop {
            let other = {
                let mut jobs = self.0.lock();
                match jobs.get(&id) {
                    Some(same) if same.request == job.request && !same.progress.is_cancelled() => break same.clone(),
                    Some(other) if other.is_running() => other.clone(),
                    _ => {
                        jobs.insert(id.clone(), job.clone());
                        tokio::spawn(self.clone().run_to_end(id.clone(), job.clone(), work));
                        break job;
                    }
                }
            };
            tokio::time::timeout(LOCK_TIMEOUT, other.end()).await.map_err(|_| Error::Busy(id.clone()))?;
        };
        let outcome = joined.end().await;
        self.forget(&id, &joined);
        outcome.ok_or(Error::Busy(id))?.map_err(|error| Error::Backend { kind: error.kind(), cause: error.into() })
    }

    async fn run_to_end(self: Arc<Self>, id: String, job: Job<T>, work: impl Future<Output = Result<T>>) {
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
            self.forget(&id, &job);
        }
        job.outcome.send_replace(Some(outcome.map_err(Arc::new)));
        if keep {
            tokio::time::sleep(FAILURE_LIFETIME).await;
            self.forget(&id, &job);
        }
    }

    /// Runs a removal on a thread that a shutdown does not wait for. The next start finishes it.
    pub fn remove_in_background(
        self: &Arc<Self>,
        id: String,
        job: Job<T>,
        remove: impl FnOnce(&Progress) + Send + 'static,
    ) {
        self.0.lock().insert(id.clone(), job.clone());
        let jobs = self.clone();
        std::thread::spawn(move || {
            remove(&job.progress);
            jobs.forget(&id, &job);
        });
    }

    fn forget(&self, id: &str, job: &Job<T>) {
        self.0.lock().retain(|of, other| of != id || !Arc::ptr_eq(&other.progress, &job.progress));
    }

    pub fn running(&self, node: &NodeLabel) -> Vec<JobInfo> {
        let describe = |job: &Job<T>| {
            let (done, total) = job.progress.done_and_total();
            JobInfo { kind: job.kind, subject: job.subject.clone(), node: node.clone(), done, total }
        };
        self.0.lock().values().filter(|job| job.is_running()).map(describe).collect()
    }

    /// Cancels the copy that makes or changes `id`, and waits a while for it to clear up.
    pub async fn cancel(&self, id: &str) {
        let Some(job) = self.0.lock().get(id).cloned() else { return };
        job.progress.cancel();
        if tokio::time::timeout(LOCK_TIMEOUT, job.end()).await.is_ok() {
            self.forget(id, &job);
        }
    }
}
