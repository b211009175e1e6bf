//! A kubelet's heartbeat, as its Lease shows it. No clock is compared with another.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::time::Instant;

const USUAL_LEASE_SECONDS: u64 = 40;
const BEATS_PER_LEASE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rhythm {
    Steady,
    /// A beat is overdue, by more than the kubelet's jitter of 4%. Nodes that die together are all late before the
    /// first has stopped.
    Late,
    /// Two beats are missing.
    Stopped,
}

pub struct Pulse {
    renewal: Option<MicroTime>,
    since: Instant,
    interval: Duration,
    /// A dead node's Lease looks steady at first sight, so only a beat that was seen to happen shows life.
    pub has_beaten: bool,
}

impl Pulse {
    pub fn new(lease: &Lease, now: Instant) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        let seconds = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        let interval = Duration::from_secs(seconds.unwrap_or(USUAL_LEASE_SECONDS)) / BEATS_PER_LEASE;
        Self { renewal: spec.renew_time, since: now, interval, has_beaten: false }
    }

    pub fn feel(&mut self, lease: &Lease, now: Instant) {
        let fresh = Self::new(lease, now);
        if fresh.renewal != self.renewal {
            *self = Self { has_beaten: true, ..fresh };
        }
    }

    pub fn rhythm(&self, now: Instant) -> Rhythm {
        match now - self.since {
            silence if silence > self.interval * 5 / 2 => Rhythm::Stopped,
            silence if silence > self.interval * 11 / 10 => Rhythm::Late,
            _ => Rhythm::Steady,
        }
    }
}
