//! The controller's memory and idle processor time in a cluster of 10,000 bound claims, on a real API server.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::Options;
use crate::harness::*;
use crate::kubernetes_objects::{Objects, plant};
use crate::linstor::Cluster;
use crate::report::{Row, Target};

const CLAIMS: usize = 10_000;
const PROVISIONED: usize = 100;
/// What the chart requests for the controller.
const MEBIBYTES: f64 = 64.0;
const IDLE_TIME: Duration = Duration::from_secs(20);
const LONGEST_CATCH_UP: Duration = Duration::from_secs(400);

pub fn run(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let api = ApiServer::start(sandbox)?;
    Ok([local(sandbox, &api)?, with_failover(sandbox, &api)?].into_iter().flatten().collect())
}

fn local(sandbox: &Sandbox, api: &ApiServer) -> Result<Vec<Row>> {
    let (secret, address) = (sandbox.path("peer-secret"), sandbox.free_address().to_string());
    fs::write(&secret, "the secret that these two peers share")?;
    let peer = |name| sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", &secret).flags(["--peers", &address]);
    let node = peer("node-0").flags(["--peer-listen", &address]).start()?;
    let objects = Objects { driver: "local.stowage.csi", generation: 0 };
    plant(api, objects.node(0).into_iter().chain([objects.class()]))?;
    plant(api, (0..CLAIMS).flat_map(|number| objects.bound(number)))?;

    let controller = start_controller(peer("controller"), api)?;
    catch_up(api, &controller, &objects)?;
    let mut rows = vec![memory("Controller with 10,000 claims", &controller)?, idle("`local`", &controller)?];

    for generation in 1..=2 {
        let objects = Objects { generation, ..objects };
        plant(api, (0..CLAIMS).flat_map(|number| objects.bound(number)))?;
        catch_up(api, &controller, &objects)?;
    }
    plant(api, (CLAIMS + 1..=CLAIMS + PROVISIONED).map(|number| objects.waiting(number)))?;
    wait_until("the waiting claims have volumes", || Ok(node.pool_entries("volumes")?.len() == PROVISIONED))?;
    rows.push(memory("The same after all are replaced twice and 100 more provisioned", &controller)?);
    Ok(rows)
}

/// The most that a controller keeps: every volume is attached, and failover surveys the nodes each second.
fn with_failover(sandbox: &Sandbox, api: &ApiServer) -> Result<Vec<Row>> {
    let objects = Objects { driver: "linstor.stowage.csi", generation: 3 };
    plant(api, (0..Objects::NODES).flat_map(|number| objects.node(number)))?;
    plant(api, (0..CLAIMS).flat_map(|number| objects.bound(number).into_iter().chain([objects.attachment(number)])))?;

    let linstor = Cluster::of_nodes(sandbox, (0..Objects::NODES).map(|number| format!("name=node-{number}")), &[])?;
    let settings = sandbox.node("attacher").flags(["--backend=linstor"]);
    let controller = start_controller(settings.env("LS_CONTROLLERS", &linstor.url), api)?;
    catch_up(api, &controller, &objects)?;
    let work = "Controller with 10,000 claims attached to 100 nodes, and failover";
    Ok(vec![memory(work, &controller)?, idle("failover", &controller)?])
}

fn start_controller(settings: DriverBuilder, api: &ApiServer) -> Result<Driver> {
    settings
        .flags(["--mode=controller", "--kubernetes", "--namespace=default"])
        .env("KUBECONFIG", api.kubeconfig())
        .start()
}

/// The controller puts a missing finalizer back only when it has read all that came before.
fn catch_up(api: &ApiServer, controller: &Driver, objects: &Objects) -> Result<()> {
    let [_, mut volume] = objects.bound(CLAIMS);
    volume["metadata"]["finalizers"].take();
    let name = format!("pv/{}", volume["metadata"]["name"].as_str().context("no name")?);
    plant(api, [volume])?;
    let start = Instant::now();
    while api.get(&name)?["metadata"]["finalizers"].is_null() || busy_share(controller, Duration::from_secs(1))? > 0.2 {
        ensure!(start.elapsed() < LONGEST_CATCH_UP, "the controller never caught up");
        sleep(Duration::from_secs(1));
    }
    Ok(())
}

fn busy_share(controller: &Driver, span: Duration) -> Result<f64> {
    let before = Usage::of(controller.pid())?.processor_time;
    sleep(span);
    Ok((Usage::of(controller.pid())?.processor_time - before).div_duration_f64(span))
}

fn memory(work: &str, controller: &Driver) -> Result<Row> {
    let Usage { resident_kib, anonymous_kib, processor_time, .. } = Usage::of(controller.pid())?;
    let detail = format!("{} MiB anonymous; {processor_time:.1?} of processor time so far", anonymous_kib / 1024);
    Ok(Row::new(work, resident_kib as f64 / 1024.0, "MiB", Target::AtMost(MEBIBYTES)).detail(detail))
}

fn idle(with: &str, controller: &Driver) -> Result<Row> {
    let millicores = 1000.0 * busy_share(controller, IDLE_TIME)?;
    let row = Row::new(format!("That controller when idle, with {with}"), millicores, "millicores", Target::None);
    Ok(row.detail(format!("over {IDLE_TIME:?}")))
}
