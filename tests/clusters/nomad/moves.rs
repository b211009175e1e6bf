//! Local volumes that change clients, and volumes that Nomad has lost, with no edit of their jobs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::json;

use super::harness::*;

const PLUGIN: &str = "stowage-local";
pub const SQLITE: &str = "sqlite3 -bail -cmd '.timeout 60000' /data/db";
/// What the harness gives every volume as `mount_flags`.
const FLAGS: &str = r#"context { mount_flags = "discard defaults noatime" }"#;

/// Through Docker, since on a busy machine `nomad alloc exec` can end with 0 before its command has.
pub fn stowage(arguments: &str) -> Result<String> {
    let allocation = plugins::allocation_on(PLUGIN, "one")?;
    LAB.shell("one", &format!("timeout 5m docker exec stowage-{allocation} stowage {arguments} 2>&1"))
}

pub fn refusal(arguments: &str) -> Result<String> {
    Ok(stowage(arguments).err().with_context(|| format!("`{arguments}` succeeded"))?.to_string())
}

/// Has the cluster to itself, with the policy that the manual gives for moves.
fn with_rights(scenario: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    alone(|scene| {
        shell(&super::manual::commands("nomad.md#the-policy-for-moves")?)?;
        let outcome = scenario(scene);
        shell("nomad acl policy delete stowage-local-rebind")?;
        outcome
    })
}

/// Nomad takes a context only from the second `create`.
pub fn movable(volume: Volume, client: &str) -> Result<Volume> {
    let volume = volume.with(&on_client(client)).with(r#"capacity_min = "64MiB""#);
    eventually(|| volume.clone().create())?.with(FLAGS).create()
}

/// All that a move must leave as it is.
pub fn settings(volume: &Volume) -> Result<Vec<Value>> {
    let kept = "ID Namespace Name PluginID Parameters Context MountOptions Capacity RequestedCapacityMin \
                RequestedCapacityMax RequestedCapabilities RequestedTopologies";
    let status = volume.status()?;
    Ok(kept.split_whitespace().map(|field| status[field].clone()).collect())
}

pub fn expect_no_trace_of_a_move() -> Result<()> {
    let notes: Vec<Value> = api("vars?prefix=nomad/jobs/stowage-moves")?;
    ensure!(notes.is_empty(), "left over: {notes:?}");
    let clients: Vec<Value> = api("nodes")?;
    ensure!(clients.iter().all(|it| it["SchedulingEligibility"] == "eligible"), "not all are eligible: {clients:?}");
    Ok(())
}

/// Runs `event` while rows are inserted, and returns those that the database acknowledged.
fn under_load(job: &Job, event: impl FnOnce() -> Result<()>) -> Result<Vec<String>> {
    let is_over = AtomicBool::new(false);
    let write = || {
        let mut acknowledged = Vec::new();
        while !is_over.load(Ordering::Relaxed) {
            let batch = unique("row");
            let script = format!(
                "for n in $(seq 100); do {SQLITE} \"insert into rows values('{batch}-$n', randomblob(2048))\"; \
                 echo; echo ack {batch}-$n; done"
            );
            // A batch that is cut short has still had its first rows acknowledged.
            let output = job.running().and_then(|it| it.shell(&script)).unwrap_or_else(|error| error.to_string());
            acknowledged.extend(output.lines().filter_map(|line| line.strip_prefix("ack ")).map(str::to_owned));
        }
        acknowledged
    };
    thread::scope(|scope| {
        let writer = scope.spawn(write);
        let outcome = event();
        is_over.store(true, Ordering::Relaxed);
        outcome.and(writer.join().ok().context("the writer panicked"))
    })
}

#[test]
fn a_database_under_load_outlives_its_evacuated_client_with_every_acknowledged_row() -> Result<()> {
    with_rights(|scene| {
        with_new_client(&[], |client| {
            plugins::await_healthy(CLIENTS.len() + 1)?;
            let volume = movable(scene.volume("db").of_kind("ext4"), client)?;
            let job = Job::using(&volume).never_rescheduled();
            let (first, before) = (job.start()?, settings(&volume)?);
            first.shell(&format!("{SQLITE} 'create table rows(name, noise)'"))?;

            let acknowledged = under_load(&job, || {
                eventually(|| first.shell(&format!("test $({SQLITE} 'select count(*) from rows') -gt 20")))?;
                println!("{}", stowage(&format!("node evacuate {client} --yes"))?);
                ensure!(LAB.shell(client, &format!("ls {}/volumes", plugins::LOCAL_POOL))?.is_empty());
                expect_no_trace_of_a_move()?;
                LAB.call(&["destroy", client])?;
                job.running_elsewhere(client).map(drop)
            })?;

            let second = job.running_elsewhere(client)?;
            ensure!(second.shell(&format!("{SQLITE} 'pragma integrity_check'"))? == "ok");
            let rows = second.shell(&format!("{SQLITE} 'select name from rows'"))?;
            let lost: Vec<_> = acknowledged.iter().filter(|name| !rows.lines().any(|row| row == *name)).collect();
            ensure!(acknowledged.len() >= 20 && lost.is_empty(), "of {} rows, lost {lost:?}", acknowledged.len());
            second.shell("grep ' /data .*noatime' /proc/mounts")?;
            ensure!(settings(&volume)? == before, "{before:?} became {:?}", settings(&volume)?);
            ensure!(volume.holders()? == [&second.client], "it is on {:?}", volume.holders()?);
            let all = Allocation::all(&volume.namespace, "db")?;
            ensure!(all.len() == 2 && !all.iter().any(Allocation::has_failed), "{all:?}");
            stowage(&format!("node forget {client} --yes")).map(drop)
        })
    })
}

#[test]
fn a_move_that_lacks_a_right_or_the_mount_flags_is_refused_before_anything_changes() -> Result<()> {
    alone(|scene| {
        let volume = scene.volume("data").with(&on_client("two")).create()?;
        let (job, id) = (Job::using(&volume), volume.external_id()?);
        let (allocation, command) = (job.start()?, format!("volume move {id} --to three"));
        let message = refusal(&command)?;
        ensure!(
            message.contains("-job stowage-local stowage-local-rebind deploy/nomad/rebind.policy.hcl"),
            "{message}"
        );

        let policy = std::fs::read_to_string("deploy/nomad/rebind.policy.hcl")?;
        let apply = |text: &str| feed("nomad acl policy apply -namespace default -job stowage-local partial -", text);
        let check = || {
            let capabilities = ["csi-write-volume", "read-job", "list-jobs", "alloc-lifecycle", "evaluate-job"];
            let lesser = capabilities.map(|one| policy.replace(one, "csi-list-volume"));
            let others = [(r#", "destroy""#, ""), (r#" "write","#, ""), (r#"= "write""#, r#"= "read""#)];
            for text in lesser.into_iter().chain(others.map(|(right, rest)| policy.replace(right, rest))) {
                apply(&text)?;
                let message = refusal(&command)?;
                ensure!(message.contains("the plugin may not"), "{message}\nunder\n{text}");
            }
            apply(&policy)?;
            let message = refusal(&command)?;
            ensure!(message.contains("hides the mount flags"), "{message}");
            // The way out that the message names needs no stop.
            volume.clone().with(FLAGS).create()?;
            stowage(&format!("{command} --dry-run"))
        };
        let outcome = check();
        shell("nomad acl policy delete partial")?;
        outcome?;

        ensure!(volume.external_id()? == id && volume.holders()? == ["two"] && job.running()?.id == allocation.id);
        expect_no_trace_of_a_move()
    })
}

#[test]
fn the_volumes_of_one_allocation_move_together_to_a_client_that_the_job_allows() -> Result<()> {
    with_rights(|scene| {
        let [data, log, other, _] =
            ["data[0]", "log[0]", "data[1]", "log[1]"].map(|id| movable(scene.volume(id), "two"));
        let (data, log, other) = (data?, log?, other?);
        let job = Job::using(&data).per_alloc(2).also_using("log").never_on("one");
        job.submit()?;
        let before = job.all_running()?;
        before[0].append("before", &["before"])?;

        let message = refusal(&format!("volume move {} --to one", data.external_id()?))?;
        ensure!(message.contains("could not run on node one"), "{message}");
        stowage(&format!("volume move {} --to three", data.external_id()?))?;

        job.running_elsewhere("two")?.append("after", &["before", "after"])?;
        ensure!(data.holders()? == ["three"] && log.holders()? == ["three"] && other.holders()? == ["two"]);
        ensure!(job.all_running()?[1].id == before[1].id, "the other allocation was restarted");
        // Its own file still names the old client, and still expands it.
        let grown = scene.volume("data[0]").with(&on_client("two")).with(r#"capacity_min = "128MiB""#).create()?;
        ensure!(grown.status()?["Capacity"] == 128 << 20);
        expect_no_trace_of_a_move()
    })
}

#[test]
fn a_volume_that_is_deregistered_comes_back_after_a_cancel_and_after_a_kill_of_every_plugin() -> Result<()> {
    with_rights(|scene| {
        let volume = movable(scene.volume("data"), "two")?;
        let (job, id, before) = (Job::using(&volume).slow_to_stop(), volume.external_id()?, settings(&volume)?);
        let first = job.start()?;
        first.append("first", &["first"])?;
        let begin = || {
            stowage(&format!("volume move {id} --to three --no-wait"))?;
            eventually(|| volume.status().err().context("it is still registered"))
        };
        let successor =
            |of: &Allocation| eventually(|| Some(job.running()?).filter(|it| it.id != of.id).context("none"));

        begin()?;
        stowage(&format!("volume move {id} --cancel"))?;
        let second = successor(&first)?;
        ensure!(first.shell("true").is_err(), "both allocations run");
        second.append("second", &["first", "second"])?;
        ensure!(volume.external_id()? == id && settings(&volume)? == before);
        expect_no_trace_of_a_move()?;

        begin()?;
        for client in CLIENTS {
            LAB.shell(client, &format!("docker kill stowage-{}", plugins::allocation_on(PLUGIN, client)?))?;
        }
        job.running_elsewhere("two")?.append("third", &["first", "second", "third"])?;
        eventually(|| {
            ensure!(volume.holders()? == ["three"] && settings(&volume)? == before);
            expect_no_trace_of_a_move()
        })
    })
}

#[test]
fn a_move_stops_no_job_that_its_deployment_would_keep_from_starting_again() -> Result<()> {
    with_rights(|scene| {
        let volume = movable(scene.volume("data"), "two")?;
        let first = Job::using(&volume).slow_to_deploy().start()?;
        first.append("first", &["first"])?;

        stowage(&format!("volume move {} --to three --no-wait", volume.external_id()?))?;

        await_text("/data must finish", || stowage("volume list"))?;
        let deployment: Value = api(&format!("job/data/deployment?namespace={}", volume.namespace))?;
        scene.shell(&format!("nomad deployment fail -detach {}", deployment["ID"]))?;
        await_text("/data has failed", || stowage("volume list"))?;
        first.append("second", &["first", "second"])?;

        let job = Job::using(&volume);
        job.submit()?;
        job.running_elsewhere("two")?.append("third", &["first", "second", "third"])?;
        eventually(expect_no_trace_of_a_move)
    })
}

#[test]
fn adopt_registers_lost_volumes_by_their_old_ids_in_their_own_namespace() -> Result<()> {
    with_rights(|scene| {
        let volumes = [scene.volume("data[0]").of_kind("ext4"), scene.volume("data[1]"), scene.volume("unused")];
        let volumes = volumes.into_iter().map(Volume::create).collect::<Result<Vec<_>>>()?;
        let (first, unused) = (volumes[0].external_id()?, volumes[2].external_id()?);
        let job = Job::using(&volumes[0]).per_alloc(2);
        job.submit()?;
        job.all_running()?.iter().try_for_each(|it| it.append(&it.name, &[&it.name]))?;
        job.stop()?;
        for volume in &volumes {
            eventually(|| scene.shell(&format!("nomad volume deregister '{}'", volume.id)))?;
        }
        job.submit()?;
        let message = refusal(&format!("adopt {first} --claim default/data"))?;
        ensure!(message.contains("belongs to another namespace"), "{message}");
        let trial = stowage("adopt --dry-run").unwrap_or_else(|error| error.to_string());
        ensure!(trial.contains("would be adopted") && volumes[0].status().is_err(), "{trial}");

        // It fails for the volume that was never mounted, and so has no namespace.
        let report = stowage("adopt").unwrap_or_else(|error| error.to_string());

        ensure!(report.contains("no mark that names its namespace"), "{report}");
        job.all_running()?.iter().try_for_each(|it| it.append("again", &[&it.name, "again"]))?;
        let everywhere: Vec<Value> = api("volumes?type=csi&namespace=*")?;
        ensure!(everywhere.iter().all(|it| it["ExternalID"] != json!(unused)), "{everywhere:?}");

        stowage(&format!("adopt {unused} --claim {}/unused", volumes[2].namespace))?;
        ensure!(volumes[2].external_id()? == unused);
        Ok(())
    })
}

#[test]
fn a_volume_made_with_a_claim_is_registered_under_that_id() -> Result<()> {
    with_rights(|scene| {
        let (volume, name) = (scene.volume("data"), unique("made"));
        let job = Job::using(&volume);
        job.submit()?;
        let create = |name: &str, claim: &str| format!("volume create {name} --size 64MiB --claim {claim}");

        stowage(&create(&name, &format!("{}/data", volume.namespace)))?;

        job.running()?.append("first", &["first"])?;
        let message = refusal(&create("second", &format!("{}/data", volume.namespace)))?;
        ensure!(message.contains("is taken"), "{message}");
        let message = refusal(&create("second", "nowhere/data"))?;
        ensure!(message.contains("does not exist"), "{message}");
        ensure!(!stowage("volume list")?.contains("second"));
        Ok(())
    })
}
