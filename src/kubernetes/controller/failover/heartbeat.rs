//! A kubelet's heartbeat, as its Lease shows it. No clock is compared with another.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{Api, Client, ResourceExt};
use tokio::time::Instant;

use crate::kubernetes::controller::{Cache, Key};

const LEASES: &str = "kube-node-lease";
const USUAL_LEASE_SECONDS: u64 = 40;
const BEATS_PER_LEASE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeartbeatState {
    Steady,
    /// A beat is overdue, by more than the kubelet's jitter of 4%. Nodes that die together are all late before the
    /// first has stopped.
    Late,
    /// Two beats are missing.
    Stopped,
}

pub fn leases(client: Client) -> Cache<Lease> {
    Cache::new(Api::namespaced(client, LEASES))
}

/// By the node's name.
#[derive(Default)]
pub struct Heartbeats(BTreeMap<String, Heartbeat>);

impl Heartbeats {
    /// Follows the kubelets while this controller stands by, so that as a new leader it knows which are late already.
    pub async fn follow(&mut self, client: Client) {
        let leases = leases(client);
        let observing = leases.changes().for_each(|lease| {
            self.forget_if_all_silent(Instant::now());
            self.observe(&lease, &leases);
            std::future::ready(())
        });
        tokio::join!(leases.watch(), observing);
    }

    /// When a standby hears no kubelet at all, it is more likely the API server or its own watch that was silent.
    pub fn forget_if_all_silent(&mut self, now: Instant) {
        if self.0.values().all(|heartbeat| heartbeat.state(now) != HeartbeatState::Steady) {
            self.0.values_mut().for_each(|heartbeat| heartbeat.since = now);
        }
    }

    /// Takes note of a Lease that has changed or gone.
    pub fn observe(&mut self, lease: &Lease, leases: &Cache<Lease>) {
        let (node, now) = (lease.name_any(), Instant::now());
        match leases.get(&Key::of(lease)) {
            Some(lease) => self.0.entry(node).or_insert_with(|| Heartbeat::new(&lease, now)).observe(&lease, now),
            None => drop(self.0.remove(&node)),
        }
    }

    /// Goes by a fresh list. The standby's watch may have been cut off, so a beat found now may be long past.
    pub fn catch_up(&mut self, leases: &Cache<Lease>) {
        self.0.retain(|node, _| leases.get(&Key::new(LEASES, node)).is_some());
        leases.all().iter().for_each(|lease| self.observe(lease, leases));
        self.0.values_mut().for_each(|heartbeat| heartbeat.has_beaten = false);
    }

    pub fn state(&self, node: &str, now: Instant) -> HeartbeatState {
        self.0.get(node).map_or(HeartbeatState::Steady, |heartbeat| heartbeat.state(now))
    }

    /// Whether a beat has been seen since the node was last in doubt.
    pub fn has_beaten_since_doubt(&mut self, node: &str, is_in_doubt: bool) -> bool {
        self.0.get_mut(node).is_some_and(|heartbeat| {
            heartbeat.has_beaten &= !is_in_doubt;
            heartbeat.has_beaten
        })
    }
}

struct Heartbeat {
    renewal: Option<MicroTime>,
    since: Instant,
    interval: Duration,
    /// A dead node's Lease looks steady at first sight, so only a beat that was seen to happen shows life.
    has_beaten: bool,
}

impl Heartbeat {
    fn new(lease: &Lease, now: Instant) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        let seconds = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        let interval = Duration::from_secs(seconds.unwrap_or(USUAL_LEASE_SECONDS)) / BEATS_PER_LEASE;
        Self { renewal: spec.renew_time, since: now, interval, has_beaten: false }
    }

    fn observe(&mut self, lease: &Lease, now: Instant) {
        let fresh = Self::new(lease, now);
        if fresh.renewal != self.renewal {
            *self = Self { has_beaten: true, ..fresh };
        }
    }

    fn state(&self, now: Instant) -> HeartbeatState {
        match now - self.since {
            silence if silence > self.interval * 5 / 2 => HeartbeatState::Stopped,
            silence if silence > self.interval * 11 / 10 => HeartbeatState::Late,
            _ => HeartbeatState::Steady,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_against_a_node_only_while_another_is_heard() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let beat = |node: &str, seconds| (node.to_owned(), Heartbeat::new(&Lease::default(), after(seconds)));
        let mut heartbeats = Heartbeats([beat("dead", 0), beat("alive", 20)].into());

        heartbeats.forget_if_all_silent(after(30));
        assert_eq!(heartbeats.state("dead", after(30)), HeartbeatState::Stopped);

        heartbeats.forget_if_all_silent(after(60));
        assert_eq!(["dead", "alive"].map(|node| heartbeats.state(node, after(60))), [HeartbeatState::Steady; 2]);
    }
}
