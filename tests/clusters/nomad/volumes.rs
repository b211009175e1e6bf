//! Volumes through Nomad's command line. Every task here runs as user 1000.

use std::collections::BTreeSet;

use super::harness::*;

#[test]
fn nine_volumes_with_no_topology_each_draw_their_job_to_their_client() -> Result<()> {
    alongside(|scene| {
        let volumes = (1..=9).map(|number| scene.volume(&format!("v{number}")).create()).collect::<Result<Vec<_>>>()?;
        volumes.iter().try_for_each(|volume| Job::using(volume).submit())?;

        let mut clients = BTreeSet::new();
        for volume in &volumes {
            let allocation = Job::using(volume).running()?;
            allocation.append(&volume.id, &[&volume.id])?;
            ensure!(volume.holders()? == [&allocation.client], "{} is not only on {}", volume.id, allocation.client);
            ensure!(volume.status()?["Capacity"] == 1 << 30, "the default size is not 1 GiB");
            clients.insert(allocation.client);
        }
        ensure!(clients.len() > 1, "all nine are on {clients:?}");
        plugins::print_peak_memory()
    })
}

#[test]
fn a_volume_lands_on_the_requested_client_and_has_exactly_its_topology() -> Result<()> {
    alongside(|scene| {
        for client in CLIENTS {
            let volume = scene.volume(client).with(&on_client(client)).create()?;

            ensure!(volume.holders()? == [client], "it is on {:?}, not {client}", volume.holders()?);
            let node: Value = api(&format!("node/{}", client_id(client)?))?;
            let wanted = &node["CSINodePlugins"]["local.stowage.csi"]["NodeInfo"]["AccessibleTopology"];
            let status = volume.status()?;
            // Nomad pads the list with nulls.
            let found: Vec<_> =
                status["Topologies"].as_array().into_iter().flatten().filter(|one| !one.is_null()).collect();
            ensure!(found == [wanted], "the volume has {found:?} and its client {wanted}");
        }

        let refusal = scene.volume("lost").with(&on_client("nowhere")).create().err().context("it was made")?;
        ensure!(refusal.to_string().contains("allows none of the nodes"), "{refusal}");
        Ok(())
    })
}

#[test]
fn every_kind_takes_an_owner_and_the_usual_flags_and_outlasts_its_job() -> Result<()> {
    alongside(|scene| {
        let kinds = ["directory", "ext4", "xfs", "btrfs"];
        let jobs = kinds.map(|kind| Ok(Job::using(&scene.volume(kind).of_kind(kind).create()?)));
        let jobs = jobs.into_iter().collect::<Result<Vec<_>>>()?;
        jobs.iter().try_for_each(Job::submit)?;

        for (kind, job) in kinds.into_iter().zip(&jobs) {
            let allocation = job.running()?;
            let found = allocation.shell("id -u; stat -c '%u %g %a' /data; grep ' /data ' /proc/mounts")?;
            ensure!(found.starts_with("1000\n1000 2000 750\n"), "{kind}: {found}");
            // A reserved image takes no discards, so the kernel may drop that flag.
            ensure!(kind == "directory" || found.contains(kind) && found.contains("noatime"), "{kind}: {found}");
            allocation.append("first", &["first"])?;
            job.stop()?;
        }

        jobs.iter().try_for_each(Job::submit)?;
        jobs.iter().try_for_each(|job| job.running()?.append("second", &["first", "second"]))
    })
}

#[test]
fn a_raw_volume_is_a_device_that_keeps_its_bytes() -> Result<()> {
    alongside(|scene| {
        let job = Job::using(&scene.volume("raw").of_kind("ext4").raw().with(r#"capacity_min = "16MiB""#).create()?);
        job.start()?.shell_as_root("test -b /data; echo kept | dd of=/data conv=fsync")?;
        job.stop()?;

        ensure!(job.start()?.shell_as_root("head -c 4 /data")? == "kept");
        Ok(())
    })
}

#[test]
fn each_allocation_gets_the_volume_with_its_index_in_brackets() -> Result<()> {
    alongside(|scene| {
        let first = scene.volume("data[0]").with(&on_client("three")).create()?;
        scene.volume("data[1]").of_kind("ext4").with(&on_client("one")).create()?;
        let job = Job::using(&first).per_alloc(2);

        job.submit()?;

        for (allocation, client) in job.all_running()?.iter().zip(["three", "one"]) {
            ensure!(allocation.client == client, "{allocation:?} is not on {client}");
            allocation.append(client, &[client])?;
        }
        Ok(())
    })
}

#[test]
fn creating_again_with_a_larger_size_grows_a_volume_that_is_in_use() -> Result<()> {
    alongside(|scene| {
        let sized = |size| scene.volume("data").of_kind("xfs").with(&format!(r#"capacity_min = "{size}""#)).create();
        let allocation = Job::using(&sized("300MiB")?).start()?;
        allocation.append("small", &["small"])?;
        let mebibytes = || -> Result<u32> { Ok(allocation.shell("df -Pm /data | awk 'END { print $2 }'")?.parse()?) };
        ensure!(mebibytes()? <= 300);

        let volume = sized("600MiB")?;

        ensure!(volume.status()?["Capacity"] == 600 << 20 && mebibytes()? > 500, "it has {} MiB", mebibytes()?);
        allocation.append("large", &["small", "large"])
    })
}

#[test]
fn a_restore_and_a_clone_of_a_mounted_image_hold_what_it_held_then() -> Result<()> {
    alongside(|scene| {
        let image = |id| scene.volume(id).of_kind("default").with(r#"capacity_min = "16MiB""#);
        let source = image("source").with(&on_client("three")).create()?;
        let writer = Job::using(&source).start()?;
        writer.append("early", &["early"])?;
        let snapshot =
            scene.shell(&format!("nomad volume snapshot create source {} | grep -o 'snap-[^ ]*'", unique("copy")))?;
        writer.append("late", &["early", "late"])?;

        let restored = image("restored").with(&format!(r#"snapshot_id = "{snapshot}""#)).create()?;
        let clone = image("clone").with(&format!(r#"clone_id = "{}""#, source.external_id()?));
        let clone = clone.with(&on_client("one")).create()?;
        ensure!(restored.holders()? == ["three"] && clone.holders()? == ["one"], "a copy is on the wrong client");
        scene.shell(&format!("nomad volume snapshot delete local.stowage.csi {snapshot}"))?;

        Job::using(&restored).start()?.append("restored", &["early", "restored"])?;
        Job::using(&clone).start()?.append("clone", &["early", "late", "clone"])?;
        ensure!(!scene.shell("nomad volume snapshot list -plugin local.stowage.csi")?.contains(&snapshot));
        writer.append("last", &["early", "late", "last"])
    })
}

#[test]
fn a_volume_that_is_registered_again_keeps_its_data() -> Result<()> {
    alongside(|scene| {
        let volume = scene.volume("old").with(&on_client("two")).create()?;
        let (job, external_id) = (Job::using(&volume), volume.external_id()?);
        job.start()?.append("old", &["old"])?;
        job.stop()?;
        eventually(|| scene.shell("nomad volume deregister old"))?;

        let volume = scene.volume("new").with(&format!(r#"external_id = "{external_id}""#)).with(&on_client("two"));

        Job::using(&volume.submit("register")?).start()?.append("new", &["old", "new"])
    })
}

#[test]
fn volumes_with_one_id_in_two_namespaces_stay_apart_on_one_client() -> Result<()> {
    let start = |scene: &Scene| Job::using(&scene.volume("data").with(&on_client("one")).create()?).start();
    alongside(|scene| {
        let first = start(scene)?;
        first.append("first", &["first"])?;

        Scene::play(|other| start(other)?.append("second", &["second"]))?;

        first.append("again", &["first", "again"])
    })
}
