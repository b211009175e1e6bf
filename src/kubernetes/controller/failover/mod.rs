//! Restarts the pods of a lost node elsewhere. `docs/failover.md` gives the rules and the reasons for them.
//!
//! Suspicion is cheap and proves nothing: it only decides which nodes the backend is asked about. All that a later
//! leader needs is in the cluster: the attachments that are left, a mark on them, and a taint on the node.

mod attachment;
mod case;
mod heartbeat;
mod journal;
mod node;
mod pods;
mod rescue;
mod survey;

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{Context, Result, queue};
use crate::volume::{Fence, Mutex};

use case::Case;
pub use heartbeat::Heartbeats;
use rescue::Rescue;
use survey::{Survey, Surveyor};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(context: &Context, fence: &dyn Fence, heartbeats: Heartbeats) {
    let failover =
        Failover { context, fence, surveyor: Surveyor::new(context, fence, heartbeats), cases: Mutex::default() };
    let jobs = async {
        failover.surveyor.ready().await;
        let rounds = stream::unfold(Duration::ZERO, |pause| failover.next_round(pause));
        queue::work("failover", rounds.flat_map(stream::iter), |node| failover.reconcile(node)).await;
    };
    tokio::join!(failover.surveyor.watch(), jobs);
}

struct Failover<'a> {
    context: &'a Context,
    fence: &'a dyn Fence,
    surveyor: Surveyor<'a>,
    /// By the node's name.
    cases: Mutex<BTreeMap<String, Case>>,
}

impl Failover<'_> {
    /// The nodes that are due for a check, and the pause before the next round.
    async fn next_round(&self, pause: Duration) -> Option<(Vec<String>, Duration)> {
        sleep(pause).await;
        let started = Instant::now();
        let due = self.update_cases(self.surveyor.survey().await);
        Some((due, SURVEY_INTERVAL.saturating_sub(started.elapsed())))
    }

    fn update_cases(&self, survey: Survey) -> Vec<String> {
        let (mut cases, now) = (self.cases(), Instant::now());
        cases.retain(|node, _| survey.contains_key(node));
        let mut due = Vec::new();
        for (node, suspicion) in survey {
            let case = cases.entry(node.clone()).or_insert_with(|| Case::open(suspicion.clone(), now));
            case.update(suspicion, now);
            if case.begin_check(now) {
                due.push(node);
            }
        }
        due
    }

    /// After a failure the queue retries, with its own backoff.
    async fn reconcile(&self, node: String) -> Result<()> {
        let Some((suspicion, notes)) = self.cases().get(&node).map(Case::state) else { return Ok(()) };
        Rescue::new(self.context, self.fence, &node, &notes).act_on(&suspicion).await?;
        if let Some(case) = self.cases().get_mut(&node) {
            case.end_check(Instant::now());
        }
        Ok(())
    }

    fn cases(&self) -> MutexGuard<'_, BTreeMap<String, Case>> {
        self.cases.lock()
    }
}
