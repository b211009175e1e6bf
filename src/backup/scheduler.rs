//! Runs the backups that are due, lets old ones expire, and checks and prunes the repository.
//!
//! The first node that answers grants one controller the lead. That only saves work: a node looks in the repository
//! before it stores a scheduled backup, so a second scheduler would make no second one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::task::JoinSet;

use super::manager::Occasion;
use super::subjects::{State, Subject};
use super::{Manager, Task};
use crate::restic::Lane;
use crate::restic::protocol::{Check, Depth, Prune};
use crate::volume::{Backup, BackupId, ErrorKind, Job, JobKind, NodeLabel, Result, Retention};

const LONGEST_TICK: Duration = Duration::from_secs(60);
const SHORTEST_TICK: Duration = Duration::from_secs(1);
/// A lead lasts for this many ticks.
const TERM: u32 = 3;
/// How often it reads what others have added to the repository, or deleted.
const RECOUNT_EVERY: Duration = Duration::from_secs(3600);
/// In the whole cluster. A node runs one at a time.
const AT_ONCE: usize = 2;
const FIRST_RETRY: Duration = Duration::from_secs(120);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);
/// Upkeep follows new backups, at most once in this time or in so many of the default schedule's periods.
const UPKEEP_EVERY: Duration = Duration::from_secs(20 * 3600);
const UPKEEP_PERIODS: u32 = 10;
/// Each day's check reads one such part of the data.
const PARTS: u32 = 30;

struct Scheduler {
    manager: Arc<Manager>,
    tasks: JoinSet<Work>,
    /// The series that are being backed up, with their nodes.
    running: BTreeMap<String, Option<NodeLabel>>,
    is_in_upkeep: bool,
    wants_upkeep: bool,
    last_upkeep: Option<Instant>,
    last_recount: Option<Instant>,
}

enum Work {
    Backup(String),
    Upkeep { has_failed: bool },
}

pub async fn run(manager: Arc<Manager>) {
    let (tasks, running) = Default::default();
    let (last_upkeep, last_recount) = (None, None);
    let mut scheduler =
        Scheduler { manager, tasks, running, is_in_upkeep: false, wants_upkeep: false, last_upkeep, last_recount };
    // At the start, the nodes may be a moment away.
    let mut retry = SHORTEST_TICK;
    loop {
        let pause = match scheduler.look().await {
            Ok(()) => LONGEST_TICK,
            Err(error) => {
                tracing::warn!(%error, "cannot see which backups are due; retrying");
                retry = LONGEST_TICK.min(retry * 2);
                retry
            }
        };
        let next_look = tokio::time::Instant::now() + pause.min(scheduler.tick());
        loop {
            scheduler.start_due();
            tokio::select! {
                () = tokio::time::sleep_until(next_look) => break,
                Some(Ok(work)) = scheduler.tasks.join_next() => scheduler.ended(work),
            }
        }
    }
}

impl Scheduler {
    fn tick(&self) -> Duration {
        let (state, now) = (self.manager.state.lock(), Timestamp::now());
        let schedules = state.subjects.values().map(|subject| &subject.schedule).chain([&self.manager.schedule]);
        let shortest = schedules.filter_map(|schedule| schedule.period(now)).min();
        shortest.map_or(LONGEST_TICK, |period| (period / 2).clamp(SHORTEST_TICK, LONGEST_TICK))
    }

    /// After a failure, the backups go on by what was last seen.
    async fn look(&mut self) -> Result<()> {
        let has_lead = self.has_lead().await;
        self.manager.state.lock().is_cut_off = has_lead.is_err();
        if !has_lead? {
            (*self.manager.state.lock(), self.last_recount) = (State::default(), None);
            return Ok(());
        }
        self.manager.state.lock().is_leading = true;
        let surveyed = self.manager.survey().await.map(|mut survey| {
            let mut state = self.manager.state.lock();
            let has_news = survey.subjects.keys().any(|series| !state.subjects.contains_key(series));
            for (series, old) in std::mem::take(&mut state.subjects) {
                match survey.subjects.get_mut(&series) {
                    Some(new) => (new.since, new.history) = (old.since, old.history),
                    // Its node may be down, and its owner must hear that it gets no backups.
                    None if !survey.is_complete => drop(survey.subjects.insert(series, old)),
                    None => {}
                }
            }
            state.subjects = survey.subjects;
            has_news
        });
        if matches!(surveyed, Ok(true)) || self.last_recount.is_none_or(|last| last.elapsed() > RECOUNT_EVERY) {
            self.recount().await;
        }
        surveyed.map(drop)
    }

    async fn has_lead(&self) -> Result<bool> {
        let (sites, mut failures) = self.manager.nodes.answering().await;
        let task = Task::Lead { controller: self.manager.here.to_string(), term: self.tick() * TERM };
        for site in sites {
            match site.ask(task.clone()).await {
                Err(error) => failures.push(error),
                answer => return answer,
            }
        }
        Err(failures.pop().unwrap_or(crate::volume::BackupError::NoNode.into()))
    }

    /// The first one also makes the repository, so that a wrong setting shows at once and not at night.
    async fn recount(&mut self) {
        let manager = &self.manager;
        let catalog = async {
            manager.repository()?.ensure().await?;
            manager.catalog().await
        };
        let catalog = catalog.await;
        let mut state = manager.state.lock();
        state.access_problem = catalog.as_ref().err().map(ToString::to_string);
        self.last_recount = catalog.is_ok().then(Instant::now);
        match catalog {
            Ok(catalog) => state.recount(&catalog.backups),
            Err(error) => tracing::error!(%error, "no backups can be made until this is put right"),
        }
    }

    fn start_due(&mut self) {
        let (manager, now) = (self.manager.clone(), Timestamp::now());
        let mut state = manager.state.lock();
        let upkeep_every =
            manager.schedule.period(now).map_or(UPKEEP_EVERY, |period| UPKEEP_EVERY.min(period * UPKEEP_PERIODS));
        let upkeep_every = if state.upkeep_problem.is_some() && !state.is_damaged {
            upkeep_every.min(LONGEST_RETRY)
        } else {
            upkeep_every
        };
        let is_upkeep_due = self.wants_upkeep && self.last_upkeep.is_none_or(|last| last.elapsed() > upkeep_every);
        let is_rested = |subject: &Subject| {
            let Some(((_, tries), last)) = subject.history.failure.as_ref().zip(subject.history.last_try) else {
                return true;
            };
            let pause = LONGEST_RETRY.min(FIRST_RETRY * 2u32.pow((tries - 1).min(8)));
            now.duration_since(last).unsigned_abs() >= subject.within_period(pause, now)
        };
        let due = |(series, subject): (&String, &Subject)| {
            Some((subject.history.last_try, subject.due(series, now).filter(|_| is_rested(subject))?, series.clone()))
        };
        // Each gets its turn, even when backups take longer than their period.
        for (_, due, series) in state.subjects.iter().filter_map(due).collect::<BTreeSet<_>>() {
            let Some(subject) = state.subjects.get_mut(&series) else { continue };
            let is_busy = self.running.contains_key(&series)
                || subject.node.is_some() && self.running.values().any(|it| *it == subject.node);
            if is_busy || self.is_in_upkeep || self.running.len() >= AT_ONCE {
                continue;
            }
            subject.history.last_try = Some(now);
            self.running.insert(series.clone(), subject.node.clone());
            self.tasks.spawn(back_up(manager.clone(), series, subject.clone(), due));
        }
        if is_upkeep_due && state.is_leading && self.running.is_empty() && !self.is_in_upkeep {
            (self.is_in_upkeep, self.last_upkeep) = (true, Some(Instant::now()));
            self.tasks.spawn(keep_up(manager.clone()));
        }
    }

    fn ended(&mut self, work: Work) {
        match work {
            Work::Backup(series) => {
                self.running.remove(&series);
                self.wants_upkeep = true;
            }
            Work::Upkeep { has_failed } => (self.is_in_upkeep, self.wants_upkeep) = (false, has_failed),
        }
    }
}

async fn back_up(manager: Arc<Manager>, series: String, subject: Subject, due: Timestamp) -> Work {
    let (id, occasion) =
        (subject.id.clone(), Occasion::Scheduled { due, next: subject.schedule.next(&series, Timestamp::now()) });
    let (job, this) = (Job::new(JobKind::Backup, id.as_str(), String::new()), manager.clone());
    let (job_id, progress) = (format!("the scheduled backup of {id}"), job.progress.clone());
    let outcome = manager.backups.run(job_id, job, async move { this.store(&id, occasion, &progress).await }).await;
    // It has been deleted, or has moved and has another id.
    if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        manager.state.lock().subjects.remove(&series);
        return Work::Backup(series);
    }
    if let Some(Subject { history, .. }) = manager.state.lock().subjects.get_mut(&series) {
        let tries = history.failure.take().map_or(1, |(_, tries)| tries.saturating_add(1));
        history.failure = outcome.as_ref().err().map(|error| (error.to_string(), tries));
        history.last_scheduled = history.last_scheduled.max(outcome.is_ok().then_some(due));
    }
    tell_owner(&manager, &subject, &outcome).await;
    let is_damaged = manager.state.lock().is_damaged;
    if let Some(retention) = subject.retention.filter(|_| outcome.is_ok() && !is_damaged)
        && let Err(error) = expire(&manager, &series, &retention).await
    {
        tracing::warn!(volume = %subject.id, %error, "cannot delete old backups");
        manager.state.lock().upkeep_problem = Some(error.to_string());
    }
    Work::Backup(series)
}

async fn tell_owner(manager: &Manager, subject: &Subject, outcome: &Result<Option<Backup>>) {
    let news = match outcome {
        Ok(None) => return,
        Ok(Some(Backup { id, torn: false, .. })) => Ok(format!("Stored backup {id}")),
        Ok(Some(Backup { id, .. })) => {
            Ok(format!("Stored backup {id}, which is torn: the directory was written to throughout"))
        }
        Err(error) => {
            tracing::error!(volume = %subject.id, claim = subject.claim, %error, "a scheduled backup has failed");
            Err(error.to_string())
        }
    };
    if let Some((orchestrator, claim)) =
        manager.orchestrator.as_ref().zip(manager.claim(&subject.id).await.ok().flatten())
    {
        orchestrator.report_backup(&claim, news.as_deref().map_err(String::as_str)).await;
        if let Some(complaint) = &subject.complaint {
            orchestrator.report_backup(&claim, Err(complaint)).await;
        }
    }
}

async fn expire(manager: &Manager, series: &str, retention: &Retention) -> Result<()> {
    let all = manager.catalog().await?;
    let own = all.backups.iter().filter(|backup| backup.of.series == series && !backup.is_postdated());
    // A claim's own retention goes with it, and no other may decide on the backups that were made under it.
    let claim = own.clone().next_back().map(|latest| &latest.of.claim);
    let expired = expired(own.filter(|backup| Some(&backup.of.claim) == claim), retention);
    if expired.is_empty() || !all.damaged.is_empty() { Ok(()) } else { manager.delete(expired).await }
}

/// Torn backups are counted by themselves, so that none pushes out a good one.
fn expired<'a>(own: impl Iterator<Item = &'a Backup>, retention: &Retention) -> Vec<BackupId> {
    let (torn, good): (Vec<_>, Vec<_>) = own.filter(|backup| backup.of.name.is_none()).partition(|backup| backup.torn);
    let expired = |backups: Vec<&Backup>| {
        let kept = retention.kept(&backups.iter().map(|backup| backup.created).collect());
        backups
            .into_iter()
            .filter(|backup| !kept.contains(&backup.created))
            .map(|backup| backup.id.clone())
            .collect::<Vec<_>>()
    };
    [expired(torn), expired(good)].concat()
}

/// The check comes first, since a prune must not run on a damaged repository.
async fn keep_up(manager: Arc<Manager>) -> Work {
    let day = u32::try_from(Timestamp::now().as_second() / (24 * 3600)).unwrap_or_default();
    let outcome = async {
        let is_damaged = manager.state.lock().is_damaged;
        manager.check(if is_damaged { Depth::AllData } else { Depth::Part { number: day % PARTS, of: PARTS } }).await?;
        manager.repository()?.ask(Lane::Data, Prune).await
    };
    let outcome = outcome.await;
    match &outcome {
        Ok(freed) => tracing::info!(freed = freed.0, "checked and pruned the backup repository"),
        Err(error) => tracing::error!(%error, "cannot check and prune the backup repository"),
    }
    manager.state.lock().upkeep_problem = outcome.as_ref().err().map(ToString::to_string);
    Work::Upkeep { has_failed: outcome.is_err() }
}

impl Manager {
    /// Returns how many backups there are. Nothing expires while the last check has found damage.
    pub async fn check(&self, depth: Depth) -> Result<usize> {
        let outcome = self.repository()?.ask(Lane::Data, Check(depth)).await;
        let mut state = self.state.lock();
        match &outcome {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                (state.is_damaged, state.upkeep_problem) = (true, Some(error.to_string()))
            }
            // Another part's being sound says nothing of the one that was not.
            Ok(_) if matches!(depth, Depth::AllData) => (state.is_damaged, state.upkeep_problem) = (false, None),
            _ => {}
        }
        outcome
    }
}
