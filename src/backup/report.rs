//! How the backups stand, for `stowage status`, `stowage doctor` and a scrape.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::subjects::{History, State, Subject};
use super::{Backups, Manager};
use crate::doctor::{Check, Finding, shell_word, skip_all};
use crate::metrics::text::{self, Labels, add_gauges};
use crate::restic::{Lane, Location, Opening, Repository};
use crate::volume::{Result, Schedule, VolumeId};

const REPOSITORY: Check = Check("backup.repository");
const VOLUMES: Check = Check("backup.volumes");

const TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct BackupStatus {
    pub findings: Vec<Finding>,
    /// When each volume had its last backup that is not torn.
    pub last_good: BTreeMap<VolumeId, Timestamp>,
}

impl Backups {
    pub async fn examine(&self, pool: Option<&Path>) -> Vec<Finding> {
        let Some(repository) = &self.repository else {
            return skip_all(&[REPOSITORY, VOLUMES], "no backups are made; set --backup-repository");
        };
        let Some(manager) = &self.manager else {
            let elsewhere = VOLUMES.skipped("run this where the controller runs");
            return [self.examine_access(pool, None).await, vec![elsewhere]].concat();
        };
        match in_time(repository, manager.examine()).await {
            Ok(status) => [vec![place(repository, pool)], status.findings].concat(),
            Err(failure) => vec![*failure],
        }
    }

    /// Whether this process reaches the repository with the id `expected`, or any if that is `None`.
    pub async fn examine_access(&self, pool: Option<&Path>, expected: Option<String>) -> Vec<Finding> {
        let Some(repository) = &self.repository else {
            let fix = "give it the same backup settings as the controller";
            return Vec::from_iter(expected.map(|_| REPOSITORY.failure("this node has no backup repository", fix)));
        };
        let open = repository.with_worker(Lane::Quick, expected.map_or(Opening::Existing, Opening::Only), |_| Ok(()));
        vec![in_time(repository, open).await.map_or_else(|failure| *failure, |()| place(repository, pool))]
    }

    /// `None` if there is no repository, or it does not open.
    pub async fn repository_id(&self) -> Option<String> {
        let repository = self.repository.as_ref()?;
        in_time(repository, repository.ensure()).await.ok()
    }

    /// `None` unless this is a controller that makes backups.
    pub async fn status(&self) -> Option<BackupStatus> {
        let status = in_time(self.repository.as_ref()?, self.manager.as_ref()?.examine()).await;
        Some(status.unwrap_or_else(|failure| BackupStatus { findings: vec![*failure], ..BackupStatus::default() }))
    }

    /// Only the controller that schedules has any, and one that reaches no node.
    pub fn metrics(&self) -> Option<String> {
        let (manager, now) = (self.manager.as_ref()?, Timestamp::now());
        let (state, mut registry) = (
            Some(manager.state.lock()).filter(|state| state.is_leading || state.is_cut_off)?,
            text::registry(&manager.driver),
        );
        let labels = |it: &Subject| -> Labels {
            let (namespace, claim) = it.claim.as_ref().and_then(|claim| claim.split_once('/')).unwrap_or_default();
            vec![("volume", it.id.to_string()), ("claim_namespace", namespace.into()), ("claim", claim.into())]
        };
        let mut add = |name, help, value: &dyn Fn(&str, &Subject) -> Option<u64>| {
            let samples = state.subjects.iter().filter_map(|(series, it)| Some((labels(it), value(series, it)?)));
            add_gauges(&mut registry, name, help, samples);
        };
        let seconds = |time: Option<Timestamp>| Some(time?.as_second().unsigned_abs());
        add(
            "stowage_backup_last_good_timestamp_seconds",
            "When the volume's last backup that is not torn was made",
            &|_, it| seconds(it.history.last_good),
        );
        add("stowage_backup_failed", "Whether the volume's last scheduled backup failed", &|_, it| {
            Some(it.history.failure.is_some().into())
        });
        add("stowage_backup_overdue", "Whether the volume lacks a backup that was due long ago", &|series, it| {
            Some(it.is_overdue(series, now).into())
        });
        let is_sound = !state.is_cut_off && state.access_problem.is_none() && state.upkeep_problem.is_none();
        let help = "Whether a node answers, and the backup repository opens and passed its last check and prune";
        add_gauges(&mut registry, "stowage_backup_repository_ok", help, [(Vec::new(), is_sound.into())]);
        Some(text::encode(&registry))
    }
}

async fn in_time<T>(
    repository: &Repository,
    work: impl Future<Output = Result<T>>,
) -> std::result::Result<T, Box<Finding>> {
    let fix = "put that right; no backups are made until then";
    let silence = || format!("{} gave no answer within {} s", repository.location, TIMEOUT.as_secs());
    let outcome = tokio::time::timeout(TIMEOUT, work).await.map_err(|_| REPOSITORY.failure(silence(), fix))?;
    Ok(outcome.map_err(|error| REPOSITORY.failed_with(error, fix))?)
}

fn place(repository: &Repository, pool: Option<&Path>) -> Finding {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    match &repository.location {
        Location::Folder(folder)
            if [pool, Some(Path::new("/"))].into_iter().flatten().any(|near| device(near) == device(folder)) =>
        {
            let problem = format!("the backups in {folder:?} lie on this node's own disk, and would be lost with it");
            REPOSITORY.warning(problem, "mount a network filesystem there, or use S3 or a REST server")
        }
        location => REPOSITORY.ok(format!("{location} opens with its password")),
    }
}

impl Manager {
    /// It reads the repository, so any controller can answer. Only the one that schedules knows why a backup failed.
    async fn examine(&self) -> Result<BackupStatus> {
        self.repository()?.ensure().await?;
        let catalog = self.catalog().await?;
        let mut seen = match self.survey().await {
            Ok(survey) => State { subjects: survey.subjects, ..State::default() },
            Err(error) => {
                return Ok(BackupStatus { findings: vec![VOLUMES.cannot_tell(error)], ..BackupStatus::default() });
            }
        };
        let known = self.state.lock();
        seen.subjects.extend(
            known
                .subjects
                .iter()
                .filter(|(_, it)| it.history.failure.is_some())
                .map(|(series, it)| (series.clone(), it.clone())),
        );
        seen.recount(&catalog.backups);
        let unreadable = catalog
            .damaged
            .iter()
            .map(|id| format!("the snapshot {id} cannot be read; run `stowage backup delete {id}`"));
        let problems = known.upkeep_problem.clone().into_iter().chain(unreadable);
        let problems =
            problems.map(|problem| REPOSITORY.failed_with(problem, "run `stowage backup check --read-data`"));
        let mut subjects: Vec<_> = seen.subjects.iter().collect();
        subjects.sort_by_key(|(_, subject)| &subject.label);
        let volumes = subjects.into_iter().map(|(series, subject)| finding_for(series, subject).about(&subject.id));
        let findings = problems.chain(VOLUMES.ok_unless(volumes, "there are no volumes")).collect();
        let last_good = seen.subjects.values().filter_map(|it| Some((it.id.clone(), it.history.last_good?)));
        Ok(BackupStatus { findings, last_good: last_good.collect() })
    }
}

fn finding_for(series: &str, subject: &Subject) -> Finding {
    let (Subject { label, history: History { last, last_good, failure, .. }, .. }, now) = (subject, Timestamp::now());
    let good = last_good.map_or(format!("{label} has no good backup"), |time| {
        format!("{label} had its last good backup {}", age(time))
    });
    // While a node is down, only a claim or an id is sure to mean one volume.
    let named = subject.claim.as_deref().unwrap_or(subject.id.as_str());
    let by_hand = format!("run `stowage backup create {}`", shell_word(named));
    match (failure, &subject.complaint) {
        (Some((cause, _)), _) => VOLUMES.failed_with(format!("{good}, and the last try failed: {cause}"), &by_hand),
        _ if subject.is_overdue(series, now) => {
            VOLUMES.failure(format!("{good}, and is overdue"), format!("{by_hand} to see why"))
        }
        (_, Some(complaint)) => VOLUMES.failed_with(format!("{good}, but {complaint}"), "correct that").into_warning(),
        _ if matches!(subject.schedule, Schedule::Off) => VOLUMES.ok(format!("{good}, and its schedule is off")),
        _ if last > last_good => VOLUMES.warning(
            format!("{good}, since its directory was written to throughout the later ones"),
            "give its workload a quiet hour and a schedule to match, or use an image",
        ),
        _ if last.is_none() => VOLUMES.warning(format!("{good} yet"), format!("wait for its schedule, or {by_hand}")),
        _ => VOLUMES.ok(good),
    }
}

/// Such as "3h 20m ago".
pub fn age(time: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(time).max(SignedDuration::ZERO).as_secs();
    match seconds {
        ..60 => format!("{seconds}s ago"),
        60..3600 => format!("{}m ago", seconds / 60),
        3600..172_800 => format!("{}h {}m ago", seconds / 3600, seconds / 60 % 60),
        _ => format!("{} days ago", seconds / 86_400),
    }
}
