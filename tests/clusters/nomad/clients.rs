//! Clients that restart, drain, join and die, and an upgrade of the plugins, all with volumes in use.

use super::harness::*;

/// A directory and an image on the client `two`, each with the line `before`.
fn start_writers(scene: &Scene) -> Result<Vec<Job>> {
    let start = |kind| {
        let job = Job::using(&scene.volume(kind).of_kind(kind).with(&on_client("two")).create()?);
        job.start()?.append("before", &["before"])?;
        Ok(job)
    };
    ["directory", "ext4"].into_iter().map(start).collect()
}

/// Checks that the writers run on through `event`, and that they can be stopped and run again after it.
fn writers_outlast(scene: &Scene, event: impl FnOnce() -> Result<()>) -> Result<()> {
    let jobs = start_writers(scene)?;
    let allocations = jobs.iter().map(Job::running).collect::<Result<Vec<_>>>()?;

    event()?;

    for (job, allocation) in jobs.iter().zip(allocations) {
        allocation.append("after", &["before", "after"])?;
        job.stop()?;
        job.start()?.append("again", &["before", "after", "again"])?;
    }
    Ok(())
}

#[test]
fn data_survives_an_upgrade_of_the_plugin_jobs() -> Result<()> {
    alone(|scene| {
        writers_outlast(scene, || {
            let (image, old) = (unique("stowage:next"), plugins::containers()?);
            for client in CLIENTS {
                LAB.shell(client, &format!("docker tag {} {image}", plugins::IMAGE))?;
            }
            plugins::doubt();
            plugins::run(&image)?;
            let new = plugins::containers()?;
            ensure!(new.len() == old.len() && new.is_disjoint(&old), "{old:?} became {new:?}");
            Ok(())
        })
    })
}

#[test]
fn data_survives_a_restart_of_the_client() -> Result<()> {
    alone(|scene| writers_outlast(scene, || LAB.call(&["restart", "two"]).map(drop)))
}

#[test]
fn data_survives_a_reboot() -> Result<()> {
    alone(|scene| {
        let jobs = start_writers(scene)?;

        LAB.call(&["reboot", "two"])?;

        for job in jobs {
            eventually(|| job.running()?.shell("true"))?;
            job.running()?.append("after", &["before", "after"])?;
        }
        plugins::await_healthy(CLIENTS.len())
    })
}

#[test]
fn after_a_client_restart_one_of_two_allocations_stops_and_the_other_writes_on() -> Result<()> {
    alone(|scene| {
        let volume = scene.volume("data").shared("multi-node-multi-writer").create()?;
        let [leaving, staying] = ["leaving", "staying"].map(|name| Job::using(&volume).named(name).preferring("one"));
        let (first, second) = (leaving.start()?, staying.start()?);
        ensure!(first.client == "one" && second.client == "one", "{first:?} and {second:?} are not together");
        first.append("first", &["first"])?;

        LAB.call(&["restart", "one"])?;
        leaving.stop()?;
        eventually(|| {
            ensure!(volume.status()?["WriteAllocs"].get(&first.id).is_none(), "the stopped one keeps its claim");
            second.shell("true")
        })?;

        second.append("second", &["first", "second"])
    })
}

#[test]
fn shared_volumes_follow_their_tasks_through_a_drain() -> Result<()> {
    alone(|scene| {
        let mut jobs = Vec::new();
        for kind in ["directory", "ext4"] {
            let volume = scene.volume(kind).of_kind(kind).shared("single-node-writer").create()?;
            let job = Job::using(&volume).preferring("three");
            let allocation = job.start()?;
            ensure!(allocation.client == "three", "{allocation:?}");
            allocation.append("before", &["before"])?;
            jobs.push(job);
        }

        while_drained("three", || {
            jobs.iter().try_for_each(|job| job.running_elsewhere("three")?.append("after", &["before", "after"]))
        })
    })
}

#[test]
fn shared_plugins_restart_to_reach_a_pool_that_was_replaced_under_them() -> Result<()> {
    alone(|scene| {
        let volume = scene.volume("data").shared("single-node-writer").create()?;
        let old = plugins::containers()?;

        // As after a remount above the pool, the path is good on the host and dead in the containers.
        let pool = plugins::SHARED_POOL;
        LAB.shell(
            "one",
            &format!("cp -a {pool} {pool}.new; mv {pool} {pool}.old; mv {pool}.new {pool}; rm -r {pool}.old"),
        )?;

        eventually(|| {
            let new = plugins::containers()?;
            ensure!(new.difference(&old).count() == CLIENTS.len(), "{old:?} became {new:?}");
            Ok(())
        })?;
        plugins::await_healthy(CLIENTS.len())?;
        Job::using(&volume).start()?.append("after", &["after"])
    })
}

#[test]
fn a_client_joins_and_dies_with_no_restart_of_the_others_and_its_shared_volume_moves() -> Result<()> {
    alone(|scene| {
        let others = plugins::containers()?;
        with_new_client(&[], |client| {
            plugins::await_healthy(CLIENTS.len() + 1)?;
            let local = eventually(|| scene.volume("local").with(&on_client(client)).create())?;
            ensure!(local.external_id()?.ends_with(client), "it is {}", local.external_id()?);
            let job = Job::using(&scene.volume("shared").shared("single-node-writer").create()?).preferring(client);
            let allocation = job.start()?;
            ensure!(allocation.client == client, "{allocation:?}");
            allocation.append("before", &["before"])?;

            LAB.call(&["destroy", client])?;
            // Nomad keeps a lost allocation's claim until its next sweep, which is minutes away.
            let id = client_id(client)?;
            await_text("down", || shell(&format!("nomad node status -t '{{{{.Status}}}}' {id}")))?;
            shell("nomad system gc")?;

            await_text("stowage node release", || job.events())?;
            shell(&format!("{} node release {client} --yes", plugins::exec("stowage-shared", "one")?))?;

            job.running_elsewhere(client)?.append("after", &["before", "after"])?;
            scene.volume("later").create()?;
            ensure!(plugins::containers()? == others, "a plugin on another client was restarted");

            // The dead client's volume stands until the operator says that it is gone.
            let refusal = scene.shell("nomad volume delete local").err().context("it was deleted")?;
            ensure!(refusal.to_string().contains("--forget-nodes"), "{refusal}");
            plugins::doubt();
            plugins::run_with(&format!("-var image={} -var forget_nodes={client}", plugins::IMAGE))?;
            scene.delete(&local)
        })
    })
}

#[test]
fn a_plugin_that_restarts_without_its_pool_still_unmounts() -> Result<()> {
    alone(|scene| {
        let volume = scene.volume("data").with(&on_client("two")).create()?;
        let job = Job::using(&volume);
        job.start()?.append("before", &["before"])?;
        let (pool, plugin) = (plugins::LOCAL_POOL, plugins::allocation_on("stowage-local", "two")?);
        let restart = || shell(&format!("nomad alloc restart {plugin}"));

        LAB.shell("two", &format!("mv {pool}/pool.json {pool}.json"))?;
        let outcome = restart().and_then(|_| {
            await_text("but for unmounting", || shell(&format!("nomad alloc logs -stderr {plugin}")))?;
            job.stop()?;
            eventually(|| {
                let left: Vec<_> = LAB.mounts("two")?.into_iter().filter(|line| line.contains("/data/rw-")).collect();
                ensure!(left.is_empty(), "still mounted: {left:?}");
                Ok(())
            })
        });
        LAB.shell("two", &format!("mv {pool}.json {pool}/pool.json"))?;
        eventually(restart)?;
        outcome?;

        plugins::await_healthy(CLIENTS.len())?;
        job.start()?.append("after", &["before", "after"])
    })
}

#[test]
fn a_client_that_is_drained_with_its_plugin_keeps_its_volumes_and_their_names() -> Result<()> {
    alone(|scene| {
        let volume = scene.volume("data").with(&on_client("three")).create()?;
        let (id, external_id) = (client_id("three")?, volume.external_id()?);
        scene.shell("nomad volume deregister data")?;

        shell(&format!("timeout 3m nomad node drain -enable -yes {id}"))?;
        let while_away = || {
            plugins::await_healthy(CLIENTS.len() - 1)?;
            for client in ["one", "two"] {
                shell(&format!("nomad alloc restart {}", plugins::allocation_on("stowage-local", client)?))?;
            }
            eventually(|| scene.volume("other").create())?;
            // Nomad asks the plugins only in a namespace that has a volume.
            let list = scene.shell("nomad volume status -verbose");
            for refusal in [list.err(), scene.volume("data").create().err()] {
                ensure!(refusal.as_ref().is_some_and(|error| error.to_string().contains("node three")), "{refusal:?}");
            }
            Ok(())
        };
        let outcome = while_away();
        shell(&format!("nomad node drain -disable -yes {id}"))?;
        plugins::await_healthy(CLIENTS.len())?;
        eventually(|| volume.clone().with(&format!(r#"external_id = "{external_id}""#)).submit("register"))?;
        outcome
    })
}
