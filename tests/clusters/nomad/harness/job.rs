//! A job that idles as user 1000 with a volume at `/data`, and its allocations.

use serde::Deserialize;

use super::{Context, LAB, Result, Value, Volume, api, ensure, eventually, feed, shell};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(rename = "NodeName")]
    pub client: String,
    client_status: String,
    desired_status: String,
}

impl Allocation {
    pub fn all(namespace: &str, job: &str) -> Result<Vec<Self>> {
        api(&format!("job/{job}/allocations?namespace={namespace}"))
    }

    pub fn has_failed(&self) -> bool {
        self.client_status == "failed"
    }

    pub fn is_running(&self) -> bool {
        self.client_status == "running" && self.desired_status == "run"
    }

    /// Through Docker, since on a busy machine `nomad alloc exec` can lose the output of a short command.
    pub fn shell(&self, script: &str) -> Result<String> {
        LAB.call(&["on", &self.client, "docker", "exec", &format!("main-{}", self.id), "sh", "-ec", script])
    }

    pub fn shell_as_root(&self, script: &str) -> Result<String> {
        LAB.call(&["on", &self.client, "docker", "exec", "--user=0", &format!("main-{}", self.id), "sh", "-ec", script])
    }

    /// Adds a line to the volume's file, and checks all that the file then holds.
    pub fn append(&self, line: &str, expected: &[&str]) -> Result<()> {
        let found = self.shell(&format!("echo '{line}' >>/data/file; sync /data/file; cat /data/file"))?;
        ensure!(found.lines().eq(expected.iter().copied()), "{} holds {found:?}, not {expected:?}", self.name);
        Ok(())
    }
}

pub struct Job {
    namespace: String,
    name: String,
    source: String,
    access_mode: &'static str,
    attachment_mode: &'static str,
    /// More than one means a volume for each.
    count: usize,
    placement: String,
    /// The source of a second volume, which no task mounts.
    second_source: Option<&'static str>,
    reschedule: &'static str,
    shutdown_delay: &'static str,
}

impl Job {
    pub fn using(volume: &Volume) -> Self {
        let source = volume.id.split('[').next().unwrap_or_default().to_owned();
        let Volume { namespace, access_mode, attachment_mode, .. } = volume.clone();
        Self {
            namespace,
            name: source.clone(),
            source,
            access_mode,
            attachment_mode,
            count: 1,
            placement: String::new(),
            second_source: None,
            reschedule: "",
            shutdown_delay: "0s",
        }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn per_alloc(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// Runs on this client while it can.
    pub fn preferring(self, client: &str) -> Self {
        let placement = format!("affinity {{\nattribute = node.unique.name\nvalue = \"{client}\"\nweight = 100\n}}");
        Self { placement, ..self }
    }

    pub fn never_on(self, client: &str) -> Self {
        let placement =
            format!("constraint {{\nattribute = node.unique.name\noperator = \"!=\"\nvalue = \"{client}\"\n}}");
        Self { placement, ..self }
    }

    pub fn also_using(self, source: &'static str) -> Self {
        Self { second_source: Some(source), ..self }
    }

    pub fn never_rescheduled(self) -> Self {
        Self { reschedule: "attempts = 0\nunlimited = false", ..self }
    }

    /// Its task runs on for a while after Nomad has stopped the allocation.
    pub fn slow_to_stop(self) -> Self {
        Self { shutdown_delay: "20s", ..self }
    }

    /// Its deployment goes on for minutes.
    pub fn slow_to_deploy(self) -> Self {
        Self { placement: r#"update { min_healthy_time = "4m" }"#.into(), ..self }
    }

    pub fn submit(&self) -> Result<()> {
        let Self { namespace, name, source, access_mode, attachment_mode, count, placement, .. } = self;
        let (per_alloc, Self { reschedule, shutdown_delay, .. }) = (*count > 1, self);
        let volume = |label: &str, source: &str| {
            format!(
                r#"volume "{label}" {{
                     type            = "csi"
                     source          = "{source}"
                     access_mode     = "{access_mode}"
                     attachment_mode = "{attachment_mode}"
                     per_alloc       = {per_alloc}
                   }}"#
            )
        };
        let (first, second) =
            (volume("data", source), self.second_source.map(|it| volume("second", it)).unwrap_or_default());
        let specification = format!(
            r#"job "{name}" {{
                 namespace = "{namespace}"
                 {placement}
                 group "main" {{
                   count = {count}
                   reschedule {{
                     delay          = "5s"
                     delay_function = "constant"
                     {reschedule}
                   }}
                   {first}
                   {second}
                   task "main" {{
                     driver = "docker"
                     user   = "1000:1000"

                     shutdown_delay = "{shutdown_delay}"
                     config {{
                       image        = "lab.test/workload:1"
                       network_mode = "none"
                     }}
                     volume_mount {{
                       volume      = "data"
                       destination = "/data"
                     }}
                     resources {{
                       cpu    = 20
                       memory = 16
                     }}
                   }}
                 }}
               }}"#
        );
        feed("nomad job run -detach -", &specification).map(drop)
    }

    pub fn start(&self) -> Result<Allocation> {
        self.submit()?;
        self.running()
    }

    /// Waits until all run, and returns them in the order of their index.
    pub fn all_running(&self) -> Result<Vec<Allocation>> {
        eventually(|| {
            let (mut running, others): (Vec<_>, Vec<_>) =
                Allocation::all(&self.namespace, &self.name)?.into_iter().partition(Allocation::is_running);
            ensure!(running.len() == self.count, "{} has {others:?}", self.name);
            running.sort_by(|one, other| one.name.cmp(&other.name));
            Ok(running)
        })
    }

    pub fn running(&self) -> Result<Allocation> {
        self.all_running()?.pop().context("the job has no allocations")
    }

    pub fn running_elsewhere(&self, client: &str) -> Result<Allocation> {
        eventually(|| {
            let mut all = Allocation::all(&self.namespace, &self.name)?.into_iter();
            all.find(|one| one.is_running() && one.client != client).with_context(|| format!("still on {client}"))
        })
    }

    /// What Nomad says of all its allocations.
    pub fn events(&self) -> Result<String> {
        Ok(api::<Value>(&format!("job/{}/allocations?namespace={}", self.name, self.namespace))?.to_string())
    }

    pub fn stop(&self) -> Result<()> {
        shell(&format!("nomad job stop -detach -namespace {} {}", self.namespace, self.name))?;
        eventually(|| {
            let all = Allocation::all(&self.namespace, &self.name)?;
            ensure!(all.iter().all(|one| one.client_status != "running"), "still running: {all:?}");
            Ok(())
        })
    }
}
