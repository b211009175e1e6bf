//! Times each step from a node's death to the first write elsewhere, on real kubelets with the LINSTOR stand-in.
//! As root, with the Kubernetes lab up and the image loaded (see docs/testing.md):
//! `cargo bench --bench failover --profile dev -- [ROUNDS [DRBD_SECONDS]]`.
//! To try a kubelet setting, add it to `kubelet.yaml` in the lab's folder and restart each kubelet.

#![allow(dead_code, unused_imports, reason = "the scenarios' harness has more than a benchmark needs")]

#[path = "../tests/clusters/kubernetes/harness/mod.rs"]
mod harness;
#[path = "../tests/clusters/lab.rs"]
mod lab;
#[path = "../tests/clusters/kubernetes/linstor"]
mod linstor {
    pub mod site;
    pub mod writer;
}

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use harness::*;
use k8s_openapi::jiff::Timestamp;
use linstor::site::{DRBD_SECONDS, Site};
use linstor::writer::Writer;

const STEPS: [&str; 6] = ["storage notices", "pod deleted", "scheduled", "attached", "mounted", "first write"];
/// Of a kubelet's reports. A death at a random moment within it favours no part of that cycle.
const LONGEST_CYCLE: Duration = Duration::from_secs(10);

/// Seconds from the death to each of [`STEPS`].
type Round = [f64; STEPS.len()];

/// Notes when each change to a kind of object arrives. The objects' own times have only whole seconds.
struct Watch {
    kubectl: Child,
    changes: JoinHandle<Result<Vec<(Timestamp, Value)>>>,
}

impl Watch {
    fn start(scene: &Scene, kind: &str) -> Result<Self> {
        let get = format!("kubectl get {kind} --namespace {} --watch --output-watch-events", scene.namespace);
        let until_input_ends = format!("{get} --output json & read -r _; kill $!");
        let mut command = Command::new("tests/lab/kubernetes");
        command.args(["run", "sh", "-c", &until_input_ends]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut kubectl = command.spawn()?;
        let lines = BufReader::new(kubectl.stdout.take().context("no output")?).lines();
        let changes = thread::spawn(|| lines.map(|line| Ok((Timestamp::now(), line?.parse()?))).collect());
        Ok(Self { kubectl, changes })
    }

    fn end(mut self) -> Result<Changes> {
        self.kubectl.wait()?;
        self.changes.join().ok().context("the watch panicked")?.map(Changes)
    }
}

struct Changes(Vec<(Timestamp, Value)>);

impl Changes {
    fn first(&self, wanted: &[(&str, Value)]) -> Result<Timestamp> {
        let matches = |change: &Value| wanted.iter().all(|(pointer, value)| change.pointer(pointer) == Some(value));
        let found = self.0.iter().find(|(_, change)| matches(change));
        Ok(found.with_context(|| format!("no change had {wanted:?}"))?.0)
    }
}

/// Kills the writer's node, and revives it once `writer` has become its successor.
fn round(site: &Site, scene: &Scene, writer: &mut Writer, drbd_seconds: f64) -> Result<Round> {
    let (pods, attachments) = (Watch::start(scene, "pods")?, Watch::start(scene, "volumeattachments")?);
    thread::sleep(LONGEST_CYCLE.mul_f64(0.2 + fastrand::f64()));

    let death = Timestamp::now();
    LAB.call(&["destroy", &writer.node])?;
    let next = writer.await_successor()?;

    let (pods, attachments) = (pods.end()?, attachments.end()?);
    let on_new_node = ("/object/spec/nodeName", json!(next.node));
    let resource = site.resources()?[&scene.volume("data")?.name].take();
    let term = resource["history"].as_array().and_then(|terms| terms.last()).context("no history")?;
    let since_death = |time: Timestamp| time.duration_since(death).as_secs_f64();
    let times = [
        drbd_seconds,
        since_death(pods.first(&[("/type", json!("DELETED"))])?),
        since_death(pods.first(std::slice::from_ref(&on_new_node))?),
        since_death(attachments.first(&[on_new_node, ("/object/status/attached", json!(true))])?),
        term["from"].as_f64().context("no time")? - death.as_duration().as_secs_f64(),
        since_death(next.writes()?.first().context("no write")?.synced),
    ];
    next.expect_to_continue(&writer.writes()?)?;
    ensure!(resource["two_writers"] == false, "two nodes wrote at once: {resource}");

    LAB.call(&["revive", &writer.node])?;
    site.await_in_service(&writer.node)?;
    *writer = next;
    Ok(times)
}

fn print_row(name: &str, times: Round) {
    println!("  {name:8}{}", times.map(|seconds| format!("{seconds:17.1}")).concat());
}

fn print_summary(rounds: &[Round]) {
    let last = rounds.len() - 1;
    for (name, rank) in [("least", 0), ("median", last.div_ceil(2)), ("most", last)] {
        let ranked = |step: usize| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[step]).collect();
            times.sort_by(f64::total_cmp);
            times[rank]
        };
        print_row(name, std::array::from_fn(ranked));
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let count = arguments.next().map_or(Ok(5), |text| text.parse::<u8>()).context("ROUNDS is a count")?.max(1);
    let drbd_seconds =
        arguments.next().map_or(Ok(DRBD_SECONDS), |text| text.parse()).context("DRBD_SECONDS is a number")?;
    alone(|scene| {
        let site = Site::install()?;
        site.notice_losses_after(drbd_seconds)?;
        let mut writer = Writer::deploy(scene, "microk8s")?;
        for (title, leader_dies) in [("the leading controller is elsewhere", false), ("it dies with the node", true)] {
            println!("{title}\n  {:8}{}", "", STEPS.map(|step| format!("{step:>17}")).concat());
            let mut rounds = Vec::new();
            for number in 1..=count {
                let suits = |node: &str| (node == writer.node) == leader_dies;
                if !suits(&site.leader()?) {
                    site.lead_from(NODES.into_iter().find(|node| suits(node)).context("no node suits")?)?;
                }
                let times = round(&site, scene, &mut writer, drbd_seconds)?;
                print_row(&number.to_string(), times);
                rounds.push(times);
            }
            print_summary(&rounds);
            println!("  load average: {}", std::fs::read_to_string("/proc/loadavg")?);
        }
        scene.clear()
    })
}
