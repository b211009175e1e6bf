//! Follows the driver's long copies and deletes: it reports them in Events, and cancels a copy whose object is deleted.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use tokio::time::{Instant, sleep};
use tonic::{Code, Response};

use super::{Ability, Context, Error, Result, status};
use crate::admin::protocol::{CancelJob, Jobs};
use crate::pool::{EntryKind, Key};
use crate::volume::{JobInfo, JobKind};

const FIRST_REPORT: Duration = Duration::from_secs(3);
const BETWEEN_REPORTS: Duration = Duration::from_secs(30);
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
/// The driver waits longer than this for the space of what it deletes, so a quicker answer leaves no job behind.
const QUICK_DELETE: Duration = Duration::from_secs(1);

/// A volume or snapshot that is filled from another.
pub struct Copying<'a> {
    pub context: &'a Context,
    pub kind: EntryKind,
    pub name: &'a str,
    /// The object that its owner looks at.
    pub about: &'a ObjectReference,
    /// It is asked often, so it should read a cache.
    pub is_wanted: &'a (dyn Fn() -> bool + Sync),
}

impl Copying<'_> {
    /// Waits for the call that makes the copy. Gives `None` if the copy is no longer wanted, and is known not to exist.
    ///
    /// The call is made even for a copy that is not wanted, since only its answer tells what an earlier call made.
    pub async fn follow<T>(&self, call: impl Future<Output = tonic::Result<Response<T>>>) -> Result<Option<T>> {
        let answer = tokio::select! {
            biased;
            answer = call => answer,
            (never, ..) = async { tokio::join!(self.report(), self.cancel_when_unwanted()) } => match never {},
        };
        match answer.map_err(Error::from) {
            Ok(made) => Ok(Some(made.into_inner())),
            Err(error) if !(self.is_wanted)() && self.left_nothing(&error).await => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn job_kind(&self) -> JobKind {
        match self.kind {
            EntryKind::Volumes => JobKind::Volume,
            EntryKind::Snapshots => JobKind::Snapshot,
        }
    }

    async fn report(&self) -> Infallible {
        sleep(FIRST_REPORT).await;
        loop {
            if let Ok(Some(job)) = find_job(self.context, self.job_kind(), self.name).await
                && (self.is_wanted)()
            {
                self.context.events.progress(self.about, "Copying", &format!("Copying the data: {job}")).await;
            }
            sleep(BETWEEN_REPORTS).await;
        }
    }

    /// It keeps cancelling, because the job may begin only after the first request to stop it.
    async fn cancel_when_unwanted(&self) -> Infallible {
        if !self.is_in_a_pool() {
            return pending().await;
        }
        loop {
            // The pause comes first, so that the call joins a running job and does not begin another after it.
            sleep(BETWEEN_LOOKS).await;
            if !(self.is_wanted)()
                && let Err(error) =
                    self.context.driver.ask(CancelJob { kind: self.job_kind(), subject: self.name.into() }).await
            {
                tracing::warn!(%error, name = self.name, "cannot cancel a copy; retrying");
            }
        }
    }

    fn is_in_a_pool(&self) -> bool {
        !self.context.driver.can(Ability::PublishUnpublishVolume)
    }

    /// Some failures, such as a source that cannot be read, say nothing of earlier calls and come again at each try.
    /// A complete list then decides.
    async fn left_nothing(&self, error: &Error) -> bool {
        match status::refusal(error) {
            _ if matches!(error, Error::Driver(answer) if status::settles(answer, true)) => true,
            // Lists leave out a damaged snapshot.
            Some(Code::DataLoss) if self.kind == EntryKind::Snapshots => false,
            Some(_) if self.is_in_a_pool() => self.is_absent().await.unwrap_or(false),
            _ => false,
        }
    }

    /// Jobs are looked at first, since one that ends meanwhile puts its result in the list.
    async fn is_absent(&self) -> Result<bool> {
        let Ok(name) = self.name.parse() else { return Ok(false) };
        if find_job(self.context, self.job_kind(), self.name).await?.is_some() {
            return Ok(false);
        }
        let (key, ids) = (Key::new(self.kind, &name), self.context.driver.ids(self.kind).await?);
        Ok(!ids.iter().filter_map(|id| Key::from_id(self.kind, id)).any(|(listed, _)| listed == key))
    }
}

/// Waits for the call that deletes `id`, and says so if its space is not free yet.
pub async fn delete<T>(
    context: &Context,
    about: &ObjectReference,
    id: &str,
    call: impl Future<Output = tonic::Result<T>>,
) -> Result<()> {
    let started = Instant::now();
    call.await?;
    if started.elapsed() > QUICK_DELETE
        && let Ok(Some(job)) = find_job(context, JobKind::Delete, id).await
    {
        let message = format!("The data is deleted, and its space is still being freed: {job}");
        context.events.progress(about, "FreeingSpace", &message).await;
    }
    Ok(())
}

async fn find_job(context: &Context, kind: JobKind, subject: &str) -> Result<Option<JobInfo>> {
    Ok(context.driver.ask(Jobs).await?.into_iter().find(|job| job.kind == kind && job.subject == subject))
}
