//! The volumes that are to be backed up, each with its schedule and how its backups stand.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::Manager;
use crate::volume::{
    Backup, BackupId, Birth, Description, Error, NodeLabel, Policy, Result, Retention, Schedule, Volume, VolumeId,
};

/// A backup counts as overdue this long after it was due, or one period if that is less.
const LATENESS: Duration = Duration::from_secs(12 * 3600);
/// A new volume is left alone for this long, or one period, since its workload is about to start.
const SETTLING_TIME: Duration = Duration::from_secs(10 * 60);

/// What the scheduler knows. It is empty in a controller that does not have the lead.
#[derive(Default)]
pub struct State {
    pub is_leading: bool,
    /// No node has answered, so no controller may have the lead.
    pub is_cut_off: bool,
    /// By their series.
    pub subjects: BTreeMap<String, Subject>,
    /// Why the repository could not be opened or listed.
    pub access_problem: Option<String>,
    /// Why the last check or prune failed.
    pub upkeep_problem: Option<String>,
    pub is_damaged: bool,
}

#[derive(Clone)]
pub struct Subject {
    pub id: VolumeId,
    pub claim: Option<String>,
    pub label: String,
    pub node: Option<NodeLabel>,
    pub schedule: Schedule,
    /// `None` while its owner's policy is not known, and so nothing may expire.
    pub retention: Option<Retention>,
    /// What is wrong with its owner's policy.
    pub complaint: Option<String>,
    /// When it was made, or else first seen.
    pub since: Timestamp,
    pub history: History,
}

#[derive(Clone, Default)]
pub struct History {
    pub last_scheduled: Option<Timestamp>,
    /// The last that is not torn.
    pub last_good: Option<Timestamp>,
    pub last: Option<Timestamp>,
    /// Why the last try failed, and how many have in a row.
    pub failure: Option<(String, u32)>,
    pub last_try: Option<Timestamp>,
}

impl State {
    pub fn note(&mut self, backup: &Backup) {
        let Some(Subject { history, .. }) = self.subjects.get_mut(&backup.of.series) else { return };
        let time = Some(backup.created);
        history.last = history.last.max(time);
        history.last_good = history.last_good.max(time.filter(|_| !backup.torn));
        history.last_scheduled = history.last_scheduled.max(time.filter(|_| backup.of.name.is_none()));
        history.failure.take_if(|_| time > history.last_try);
    }

    /// Takes the repository's word for all that it has.
    pub fn recount(&mut self, backups: &[Backup]) {
        for Subject { history, .. } in self.subjects.values_mut() {
            (history.last, history.last_good, history.last_scheduled) = (None, None, None);
        }
        backups.iter().filter(|backup| !backup.is_postdated()).for_each(|backup| self.note(backup));
    }
}

impl Subject {
    /// When the backup fell due that it still lacks. One backup makes up for all that were missed.
    pub fn due(&self, series: &str, now: Timestamp) -> Option<Timestamp> {
        let due = self.schedule.previous(series, now).filter(|due| self.history.last_scheduled < Some(*due))?;
        (self.since.checked_add(self.within_period(SETTLING_TIME, now)).ok()? <= now).then_some(due)
    }

    pub fn is_overdue(&self, series: &str, now: Timestamp) -> bool {
        let earlier = now.checked_sub(self.within_period(LATENESS, now)).unwrap_or(now);
        self.due(series, earlier).is_some_and(|due| self.history.last < Some(due))
    }

    pub fn within_period(&self, time: Duration, now: Timestamp) -> Duration {
        self.schedule.period(now).map_or(time, |period| period.min(time))
    }
}

/// The volumes that can be listed now.
pub struct Subjects {
    pub subjects: BTreeMap<String, Subject>,
    pub is_complete: bool,
}

/// Sets apart the copies on nodes that have returned, which may not be marked yet. Unfinished imports are in neither part.
pub fn without_old_copies(mut volumes: Vec<Volume>) -> (Vec<Volume>, Vec<Volume>) {
    volumes.retain(|volume| !volume.is_unfinished_import());
    let restored = volumes.iter().filter(|it| BackupId::in_origin(it.origin.as_ref()).is_some());
    let mut births = BTreeMap::<_, Option<Birth>>::new();
    for Description { name, birth, .. } in restored.map(|it| &it.description).filter(|it| it.node.is_some()) {
        let latest = births.entry(name.clone()).or_default();
        *latest = birth.clone().max(latest.take());
    }
    volumes.into_iter().partition(|Volume { description: it, .. }| {
        !it.is_superseded && births.get(&it.name).is_none_or(|latest| it.birth >= *latest)
    })
}

impl Manager {
    pub(super) async fn survey(&self) -> Result<Subjects> {
        let (all, policies) = (self.inner.survey_volumes().await?, self.policies().await?);
        // A pool has each volume's parameters on record, and a disk has none.
        let knows_policies = policies.is_some() || self.orchestrator.is_none() || !self.kind.features().attaches;
        let mut policies = policies.unwrap_or_default();
        let subject = |volume: Volume| {
            let policy = policies.remove(&volume.id.as_str().to_ascii_lowercase()).unwrap_or_default();
            (self.series(&volume), self.subject(volume, policy, knows_policies))
        };
        Ok(Subjects {
            subjects: without_old_copies(all.items).0.into_iter().map(subject).collect(),
            is_complete: all.gaps.is_empty(),
        })
    }

    /// By each volume's id in lower case, since no backend tells ids by their case. `None` if they cannot be seen.
    pub(super) async fn policies(&self) -> Result<Option<BTreeMap<String, Policy>>> {
        let Some(orchestrator) = &self.orchestrator else { return Ok(None) };
        let lower = |(id, policy): (VolumeId, _)| (id.as_str().to_ascii_lowercase(), policy);
        Ok(orchestrator.policies().await?.map(|all| all.into_iter().map(lower).collect()))
    }

    /// A policy that cannot be read must not stop the backups, nor let any expire.
    fn subject(&self, Volume { id, description, .. }: Volume, policy: Policy, knows_policies: bool) -> Subject {
        let Policy { schedule, keep } = policy.or(description.backups);
        let schedule = schedule.map_or(Ok(self.schedule.clone()), |text| text.parse());
        let retention = keep.map_or(Ok(self.retention.clone()), |text| text.parse());
        let unseen = "its parameters cannot be seen, so none of its backups expires; give the plugin's job \
                      deploy/nomad/backup.policy.hcl";
        let misread = |error: &Error| match error {
            Error::BadParameter { name, expected } => {
                let what = if name == Policy::SCHEDULE { "backup schedule" } else { "backup retention" };
                format!("its {what} cannot be read, so none of its backups expires; give {expected}")
            }
            other => other.to_string(),
        };
        let complaint = schedule.as_ref().err().or(retention.as_ref().err()).map(misread);
        let complaint = complaint.or((!knows_policies).then(|| unseen.into()));
        Subject {
            label: description.claim.clone().or(description.name).unwrap_or_else(|| id.to_string()),
            id,
            claim: description.claim,
            node: description.node,
            schedule: schedule.unwrap_or_else(|_| self.schedule.clone()),
            retention: retention.ok().filter(|_| complaint.is_none()),
            complaint,
            since: if let Some(Birth::Time(time)) = description.birth { time } else { Timestamp::now() },
            history: History::default(),
        }
    }
}
