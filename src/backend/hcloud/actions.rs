//! Waits for the API's asynchronous actions, with one request for all that are running.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::error::{Error, Result};
use super::model::Action;
use super::{Api, required};

const IDS_PER_REQUEST: usize = 25;
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
pub const TIMEOUT: Duration = Duration::from_secs(300);

type Waiter = (u64, oneshot::Sender<Action>);

pub struct Actions(mpsc::UnboundedSender<Waiter>);

impl Actions {
    pub fn new(api: Arc<Api>, first_interval: Duration) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        tokio::spawn(poll(api, arrivals, first_interval));
        Self(sender)
    }

    /// Giving up changes nothing: the action goes on, and a retry finds its result.
    pub async fn finish(&self, mut action: Action) -> Result<()> {
        if action.status == "running" {
            let (sender, finished) = oneshot::channel();
            let _ = self.0.send((action.id, sender));
            let finished = tokio::time::timeout(TIMEOUT, finished).await.ok().and_then(|sent| sent.ok());
            action = finished.ok_or(Error::StillRunning(action.command))?;
        }
        if action.status == "success" {
            return Ok(());
        }
        let problem = action.error.unwrap_or_default();
        Err(Error::ActionFailed { command: action.command, code: problem.code, message: problem.message })
    }
}

/// The interval doubles while nothing new arrives.
async fn poll(api: Arc<Api>, mut arrivals: mpsc::UnboundedReceiver<Waiter>, first_interval: Duration) {
    let mut waiting = Vec::new();
    let (mut interval, mut due) = (first_interval, Instant::now());
    loop {
        tokio::select! {
            arrival = arrivals.recv() => {
                let Some(waiter) = arrival else { return };
                interval = first_interval;
                due = if waiting.is_empty() { Instant::now() + interval } else { due.min(Instant::now() + interval) };
                waiting.push(waiter);
            }
            () = tokio::time::sleep_until(due), if !waiting.is_empty() => {
                hand_out_finished(&api, &mut waiting).await;
                interval = (interval * 2).min(LONGEST_INTERVAL.max(first_interval));
                due = Instant::now() + interval;
            }
        }
    }
}

async fn hand_out_finished(api: &Api, waiting: &mut Vec<Waiter>) {
    waiting.retain(|(_, waiter)| !waiter.is_closed());
    let ids: Vec<_> = waiting.iter().map(|(id, _)| ("id", id.to_string())).collect();
    for query in ids.chunks(IDS_PER_REQUEST) {
        match api.get("actions", query).await.and_then(|reply| required(reply.actions)) {
            Ok(actions) => {
                for action in actions.into_iter().filter(|action| action.status != "running") {
                    for (_, waiter) in waiting.extract_if(.., |(id, _)| *id == action.id) {
                        let _ = waiter.send(action.clone());
                    }
                }
            }
            Err(error) => tracing::warn!(%error, "cannot poll Hetzner's actions; will try again"),
        }
    }
}
