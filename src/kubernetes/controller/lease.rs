//! Leader election on a Lease.
//!
//! No clock is compared with another. A candidate takes a lease that it has seen unchanged for the lease's duration,
//! and a leader stops well within that time from when it sent its last successful renewal.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Error, Result, Settings};
use crate::kubernetes::access;

#[derive(Clone, Copy)]
pub struct Timing {
    lease_seconds: u8,
    renew_deadline: Duration,
    poll: Duration,
    /// Short enough that a call which hangs can be made again before the deadline.
    call: Duration,
}

impl Timing {
    pub const USUAL: Self = Self {
        lease_seconds: 15,
        renew_deadline: Duration::from_secs(10),
        poll: Duration::from_secs(2),
        call: Duration::from_secs(4),
    };
    /// Failover uses this, because it must wait for a new leader if the old one was on the lost node.
    pub const FAST: Self = Self {
        lease_seconds: 6,
        renew_deadline: Duration::from_secs(5),
        poll: Duration::from_secs(1),
        call: Duration::from_secs(2),
    };
}

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    timing: Timing,
}

/// A version of the lease, and since when it has been seen.
struct Sighting {
    version: Option<String>,
    since: Instant,
    valid_for: Duration,
}

impl Election {
    pub fn new(client: Client, settings: &Settings, timing: Timing) -> Self {
        // The upstream provisioner uses the same name, so that the two never run at once.
        let name = settings.driver.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Self { api: Api::namespaced(client, &settings.namespace), name, identity: settings.identity.clone(), timing }
    }

    /// Waits to become the leader, and gives the instant that the term counts from.
    pub async fn win(&self) -> Instant {
        let mut sighting = None;
        loop {
            let started = Instant::now();
            match self.with_timeout(self.try_to_win(&mut sighting)).await {
                Ok(true) => {
                    tracing::info!(lease = self.name, identity = self.identity, "became the leader");
                    return started;
                }
                Err(error) if !error.is_conflict() => tracing::warn!(lease = self.name, %error, "cannot campaign"),
                _ => {}
            }
            sleep(self.timing.poll).await;
        }
    }

    /// Renews the lease, and returns when work must stop.
    pub async fn hold(&self, mut renewed: Instant) {
        loop {
            let deadline = renewed + self.timing.renew_deadline;
            let renewal = async {
                sleep(self.timing.poll).await;
                (Instant::now(), self.with_timeout(self.pass_to(Some(&self.identity))).await)
            };
            match timeout_at(deadline, renewal).await {
                Ok((sent, Ok(true))) => renewed = sent,
                Ok((_, Err(error))) => tracing::warn!(lease = self.name, %error, "cannot renew the lease"),
                Ok((_, Ok(false))) | Err(_) => return tracing::warn!(lease = self.name, "no longer the leader"),
            }
        }
    }

    /// Lets another controller take over at once. Call it only after all work has stopped.
    pub async fn resign(&self) {
        let mut outcome = self.with_timeout(self.pass_to(None)).await;
        // A renewal that was on its way may have landed in between.
        if outcome.as_ref().is_err_and(Error::is_conflict) {
            outcome = self.with_timeout(self.pass_to(None)).await;
        }
        if let Err(error) = outcome {
            tracing::warn!(lease = self.name, %error, "cannot release the lease; it will expire");
        }
    }

    async fn try_to_win(&self, sighting: &mut Option<Sighting>) -> Result<bool> {
        let found = self.api.get_opt(&self.name).await?;
        let version = found.as_ref().and_then(Lease::resource_version);
        let seen = match sighting.take() {
            Some(seen) if seen.version == version => seen,
            // The holder of a lease that was deleted may not have noticed yet.
            earlier => {
                let inherited = earlier.map(|seen| seen.valid_for).unwrap_or_default();
                let valid_for = found.as_ref().map_or(inherited, |lease| self.wait_for(lease));
                Sighting { version, since: Instant::now(), valid_for }
            }
        };
        let seen = sighting.insert(seen);
        if seen.since.elapsed() < seen.valid_for {
            return Ok(false);
        }

        let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
        let mut lease = found.unwrap_or(Lease { metadata, spec: None });
        let spec = lease.spec.get_or_insert_default();
        spec.acquire_time = Some(MicroTime(Timestamp::now()));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        self.write(lease, Some(&self.identity)).await?;
        Ok(true)
    }

    fn wait_for(&self, lease: &Lease) -> Duration {
        if holder(lease).is_none_or(|holder| holder == self.identity) {
            return Duration::ZERO;
        }
        let seconds = lease.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        Duration::from_secs(seconds.unwrap_or(Timing::USUAL.lease_seconds.into()))
    }

    async fn with_timeout(&self, call: impl Future<Output = Result<bool>>) -> Result<bool> {
        let silence = "the Kubernetes API did not answer; check that the controller can reach the API server";
        let outcome = timeout(self.timing.call, call).await.unwrap_or_else(|_| Err(Error::unusable(silence)));
        access::note(access::LEASE, outcome.as_ref().err().filter(|it| !it.is_conflict()).map(Error::to_string));
        outcome
    }

    /// False if the lease is not this controller's to pass on.
    async fn pass_to(&self, next: Option<&str>) -> Result<bool> {
        let own = self.api.get_opt(&self.name).await?.filter(|lease| holder(lease) == Some(&self.identity));
        let Some(lease) = own else { return Ok(false) };
        self.write(lease, next).await.map(|()| true)
    }

    /// Fails with a conflict if the lease has changed since it was read.
    async fn write(&self, mut lease: Lease, holder: Option<&str>) -> Result<()> {
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = holder.map(Into::into);
        spec.lease_duration_seconds = Some(self.timing.lease_seconds.into());
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(())
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
