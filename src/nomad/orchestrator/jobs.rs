//! Jobs and allocations, and which volumes they use.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Session;
use super::constraints::Constraint;
use crate::nomad::api::{Call, Result, nullable};

const READ_AT_ONCE: usize = 8;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Job {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    #[serde(rename = "ParentID")]
    parent_id: String,
    #[serde(rename = "Type")]
    kind: String,
    status: String,
    stop: bool,
    version: u64,
    create_index: u64,
    pub node_pool: String,
    #[serde(deserialize_with = "nullable")]
    pub datacenters: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub constraints: Vec<Constraint>,
    #[serde(deserialize_with = "nullable")]
    pub task_groups: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Group {
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub constraints: Vec<Constraint>,
    #[serde(deserialize_with = "nullable")]
    pub tasks: Vec<GroupTask>,
    #[serde(deserialize_with = "nullable")]
    volumes: BTreeMap<String, VolumeRequest>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct GroupTask {
    pub driver: String,
    #[serde(deserialize_with = "nullable")]
    pub constraints: Vec<Constraint>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct VolumeRequest {
    #[serde(rename = "Type")]
    kind: String,
    source: String,
    per_alloc: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    pub name: String,
    #[serde(rename = "NodeID")]
    pub client: String,
    pub task_group: String,
    desired_status: String,
    client_status: String,
    /// As it was when the allocation was placed. Only a client's list has it.
    #[serde(deserialize_with = "nullable")]
    job: Job,
}

impl Job {
    /// Stopped, or run to its end.
    pub fn is_over(&self) -> bool {
        self.stop || self.status == "dead"
    }

    fn uses(&self, id: &str) -> bool {
        self.task_groups.iter().any(|group| group.sources("csi", index_in(id)).any(|source| source == id))
    }
}

impl Group {
    /// The volumes of one kind that the allocation with this index, such as `[0]`, asks for.
    pub fn sources(&self, kind: &str, index: &str) -> impl Iterator<Item = String> {
        let requests = self.volumes.values().filter(move |request| request.kind == kind);
        requests.map(move |request| format!("{}{}", request.source, if request.per_alloc { index } else { "" }))
    }

    /// The indexes for which one of `ids` is a `per_alloc` volume, or else one empty index.
    pub fn indexes<'a>(&self, ids: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
        let is_own = |id: &&str| {
            let source = id.strip_suffix(index_in(id)).unwrap_or(id);
            self.volumes.values().any(|request| request.per_alloc && request.source == source)
        };
        let indexes: BTreeSet<_> = ids.filter(is_own).map(index_in).collect();
        if indexes.is_empty() { [""].into() } else { indexes }
    }
}

impl Allocation {
    pub fn uses(&self, namespace: &str, id: &str) -> bool {
        let mut groups = self.job.task_groups.iter().filter(|group| group.name == self.task_group);
        self.namespace == namespace && groups.any(|group| group.sources("csi", self.index()).any(|it| it == id))
    }

    pub fn index(&self) -> &str {
        index_in(&self.name)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }

    pub fn is_wanted(&self) -> bool {
        self.desired_status == "run" && !self.has_ended()
    }

    /// Stopping one would throw its work away.
    pub fn is_batch(&self) -> bool {
        matches!(self.job.kind.as_str(), "batch" | "sysbatch")
    }

    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

fn index_in(name: &str) -> &str {
    name.rfind('[').filter(|_| name.ends_with(']')).map_or("", |start| &name[start..])
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Deployment {
    status: String,
    job_version: u64,
    job_create_index: u64,
}

/// A job as it is listed.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Stub {
    #[serde(flatten)]
    job: Job,
    periodic: bool,
    parameterized_job: bool,
}

/// Asks for a job, or for what `below` names under it.
fn read_job(namespace: &str, id: &str, below: &[&str]) -> Call {
    Call::get(format!("read the job {namespace}/{id}"), &[&["job", id], below].concat()).within(namespace)
}

impl Session<'_> {
    /// Those of a namespace that use a volume among `ids`, without the finished runs of periodic and dispatched jobs.
    pub(super) async fn jobs_using(&self, namespace: &str, ids: &[&str]) -> Result<Vec<Job>> {
        self.jobs_where(namespace, ids, |it| it.job.parent_id.is_empty() || !it.job.is_over()).await
    }

    /// Nomad does not look at a waiting job again when its volume is registered. An allocation that has failed for want
    /// of the volume is replaced at once.
    pub(super) async fn evaluate_users(&self, namespace: &str, ids: &[&str]) -> Result<()> {
        let may_wait = |it: &Stub| !it.job.is_over() && !it.periodic && !it.parameterized_job;
        for Job { id, .. } in self.jobs_where(namespace, ids, may_wait).await? {
            let body = json!({"JobID": id, "EvalOptions": {"ForceReschedule": true}});
            let call = Call::put(format!("evaluate the job {namespace}/{id}"), &["job", &id, "evaluate"], body);
            self.api.run(call.within(namespace)).await?;
        }
        Ok(())
    }

    async fn jobs_where(&self, namespace: &str, ids: &[&str], is_wanted: fn(&Stub) -> bool) -> Result<Vec<Job>> {
        let list = Call::get(format!("list jobs in namespace {namespace}"), &["jobs"]).within(namespace);
        let read = |Stub { job: Job { id, .. }, .. }| self.api.find::<Job>(read_job(namespace, &id, &[]));
        let reads: Vec<_> = self.api.list(list).await?.into_iter().filter(is_wanted).map(read).collect();
        let jobs: Vec<_> = stream::iter(reads).buffered(READ_AT_ONCE).try_collect().await?;
        Ok(jobs.into_iter().flatten().filter(|job| ids.iter().any(|id| job.uses(id))).collect())
    }

    pub(super) async fn allocations_of(&self, job: &Job) -> Result<Vec<Allocation>> {
        self.api.list(read_job(&job.namespace, &job.id, &["allocations"])).await
    }

    /// Unlike a volume's own list, this has those that have yet to claim it.
    pub(super) async fn allocations_on(&self, client: &str) -> Result<Vec<Allocation>> {
        self.api.list(Call::get("list a client's allocations", &["node", client, "allocations"])).await
    }

    /// Why the scheduler might not replace this allocation. It places nothing for a deployment that has failed or is
    /// paused, and a stop can fail one that is under way.
    pub(super) async fn deployment_obstacle(&self, it: &Allocation) -> Result<Option<String>> {
        let (namespace, id) = (&it.namespace, it.job.id.as_str());
        let latest = self.api.find::<Deployment>(read_job(namespace, id, &["deployment"])).await?;
        let Some(deployment) = latest else { return Ok(None) };
        let problem = match deployment.status.as_str() {
            "successful" | "cancelled" => return Ok(None),
            "failed" => "has failed, so Nomad would not start it again; deploy a new version, or stop the job",
            _ => "must finish",
        };
        let job = self.api.find::<Job>(read_job(namespace, id, &[])).await?;
        let deployed = (deployment.job_create_index, deployment.job_version);
        let is_current = job.is_some_and(|job| (job.create_index, job.version) == deployed);
        Ok(is_current.then(|| format!("the deployment of job {namespace}/{id} {problem}")))
    }

    /// The scheduler then replaces it, and counts no attempt at rescheduling.
    pub(super) async fn stop_allocation(&self, it: &Allocation) -> Result<()> {
        let call = Call::put(format!("stop the allocation {}", it.label()), &["allocation", &it.id, "stop"], json!({}));
        self.api.find::<IgnoredAny>(call.within(&it.namespace)).await.map(drop)
    }
}
