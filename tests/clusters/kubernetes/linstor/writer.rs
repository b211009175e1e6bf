//! A Deployment that appends to a journal on its volume, and prints each line once it is synced.

use k8s_openapi::jiff::Timestamp;

use super::super::harness::*;
use super::site::{CLASS, scheduling_only_on};

/// It outlasts any error, so a pod that is left behind writes again as soon as anything lets it.
const SCRIPT: &str = r#"
    trap 'exit 0' TERM
    while sleep 0.2; do
        line="$HOSTNAME $((count += 1))"
        echo "$line" >>/data/journal && sync /data/journal && echo "$line"
    done"#;

/// One pod of the Deployment.
pub struct Writer<'a> {
    scene: &'a Scene,
    pub pod: String,
    pub node: String,
}

pub struct Write {
    pub synced: Timestamp,
    pub line: String,
}

impl<'a> Writer<'a> {
    pub fn deploy(scene: &'a Scene, node: &str) -> Result<Self> {
        let labels = json!({"app": "writer"});
        let mut pod = Pod::new("writer", "data").with_container("command", json!(["sh", "-c", SCRIPT]));
        pod = pod.with("terminationGracePeriodSeconds", json!(30));
        let template = json!({"metadata": {"labels": labels}, "spec": pod.0["spec"]});
        scene.claim(Claim::new("data", CLASS))?;
        scheduling_only_on(node, || {
            scene.apply(&json!({
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": "writer"},
                "spec": {"selector": {"matchLabels": labels}, "template": template},
            }))?;
            Self::await_other_than(scene, "")
        })
    }

    pub fn move_to(&self, node: &str) -> Result<Self> {
        scheduling_only_on(node, || {
            self.scene.kubectl(&format!("delete pod {}", self.pod))?;
            self.await_successor()
        })
    }

    /// Returns once another pod has written.
    pub fn await_successor(&self) -> Result<Self> {
        Self::await_other_than(self.scene, &self.pod)
    }

    fn await_other_than(scene: &'a Scene, earlier: &str) -> Result<Self> {
        eventually(|| {
            let selector = format!("--field-selector status.phase=Running,metadata.name!={earlier}");
            let found = list(&format!("pods --namespace {} {selector}", scene.namespace))?.pop();
            let found = found.context("no new pod runs")?;
            let (pod, node) = (text(&found, "/metadata/name").into(), text(&found, "/spec/nodeName").into());
            let writer = Self { scene, pod, node };
            ensure!(!writer.writes()?.is_empty(), "{} has not written", writer.pod);
            Ok(writer)
        })
    }

    /// From the container's log on the node's disk, which can be read while the node is dead.
    pub fn writes(&self) -> Result<Vec<Write>> {
        let Self { scene, pod, node } = self;
        let logs = format!("\"$LAB\"/disk/hosts/{node}/var/log/pods/{}_{pod}_*/main/*.log", scene.namespace);
        let log = LAB.call(&["run", "sh", "-c", &format!("cat {logs}")])?;
        let printed = log.lines().filter_map(|entry| entry.split_once(" stdout F "));
        printed.map(|(time, line)| Ok(Write { synced: time.parse()?, line: line.into() })).collect()
    }

    /// The journal has all of `synced`, and nothing of another pod comes after this one's first line.
    pub fn expect_to_continue(&self, synced: &[Write]) -> Result<()> {
        let journal = self.scene.shell(&self.pod, "cat /data/journal")?;
        let (inherited, own) = journal.split_at(journal.find(&self.pod).context("its own lines are missing")?);
        ensure!(!synced.is_empty(), "there was nothing to lose");
        let start = self.writes()?.first().context("no write")?.synced;
        for Write { line, synced } in synced {
            ensure!(*synced < start, "{line:?} was synced after {} took over", self.pod);
            ensure!(inherited.lines().any(|found| found == line), "the synced line {line:?} is lost");
        }
        let stray = own.lines().find(|line| !line.starts_with(&self.pod));
        ensure!(stray.is_none(), "{stray:?} was written after {} took over", self.pod);
        Ok(())
    }
}
