use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use super::*;
use crate::crash::workload::power::PowerSupply;
use crate::peers::cluster::{self, ADDRESSES, NODES, member, three, three_and_a_controller};

/// At `--rate 64KiB` this takes two minutes, so the first pass never ends unless the rate is raised.
fn add_bulk(target: &Path) -> Result<()> {
    let mut file = File::create(target.join("bulk"))?;
    file.write_all(&vec![7; 8 << 20])?;
    Ok(file.sync_all()?)
}

fn begin_slowly(controller: &Client, a: &Driver, b: &Driver, kind: Kind) -> Result<Volume> {
    let (volume, target) = mounted_on(controller, a, "data", kind)?;
    add_bulk(&target)?;
    a.unmount(&volume)?;
    move_to(controller, "data", b).args(["--rate", "64KiB", "--no-wait"]).text()?;
    wait_for_move(controller, "the copy runs", |it| it["total"].as_u64() > Some(0))?;
    Ok(volume)
}

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Source,
    Target,
    Controller,
}

/// Each rename lingers, so that the kill lands between two steps.
fn kill_at_each_step(sandbox: &Sandbox, victim: Victim) -> Result<()> {
    const RENAMES: &str = "?rename,renameat,renameat2";
    let (trace, inject) = (format!("--trace={RENAMES}"), format!("--inject={RENAMES}:delay_exit=60000"));
    let start = |index: usize| {
        let node = member(sandbox, NODES[index])?.flags(["--mode", "node", "--peer-listen", ADDRESSES[index]]);
        node.wrapper(["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", &trace, &inject]).start()
    };
    let (mut a, mut b) = (start(0)?, start(1)?);
    let mut controller = cluster::bare_controller(sandbox)?.flags(["--peers", &ADDRESSES[..2].join(",")]).start()?;
    for step in ["drafted", "sealed", "handed_over", "arrived", "departed"] {
        let (volume, target) = mounted_on(&controller, &a, step, Kind::Reserved)?;
        controller.snapshot(step, &volume)?;
        write_payload(&target, "last")?;
        a.unmount(&volume)?;
        let is_reached = || match step {
            "drafted" => b.pool().join("incoming").exists(),
            "arrived" => b.volume_folder(&volume).exists(),
            "departed" => a.pool().join("moved").join(volume.key()).exists(),
            phase => fs::read_to_string(a.pool().join("outgoing").join(volume.key()))
                .is_ok_and(|note| serde_json::from_str::<Value>(&note).is_ok_and(|note| note["phase"] == phase)),
        };
        let _command = Process::spawn(move_to(&controller, step, &b).stdout(Stdio::null()).stderr(Stdio::null()))?;
        // On a busy machine the step may be missed, and the kill then comes after the move.
        let began = std::time::Instant::now();
        while !is_reached() && a.volume_folder(&volume).exists() {
            ensure!(began.elapsed().as_secs() < 60, "the move was never {step}");
            std::thread::sleep(std::time::Duration::from_millis(2));
        }

        match victim {
            Victim::Source => a.restart()?,
            Victim::Target => b.restart()?,
            Victim::Controller => controller.restart()?,
        }

        if step != "drafted" {
            assert!(a.stage(&volume).is_err(), "the old copy can be written when {step}");
        }
        wait_until("the old copy is gone", || Ok(!a.volume_folder(&volume).exists()))?;
        expect_empty([&a, &b], IN_TRANSIT)?;
        expect_on(&b, &volume, "last")?;
        stowage(&controller, ["volume", "restore", step, "--from-snapshot", step, "--yes"]).text()?;
        expect_on(&b, &volume, step)?;
        expect_empty([&a], &["volumes", "snapshots"])?;
    }
    Ok(())
}

#[test]
fn a_move_finishes_whenever_the_source_is_killed() -> Result<()> {
    sandbox(|sandbox| kill_at_each_step(sandbox, Victim::Source))
}

#[test]
fn a_move_finishes_whenever_the_target_is_killed() -> Result<()> {
    sandbox(|sandbox| kill_at_each_step(sandbox, Victim::Target))
}

#[test]
fn a_move_finishes_whenever_the_controller_is_killed() -> Result<()> {
    sandbox(|sandbox| kill_at_each_step(sandbox, Victim::Controller))
}

test_each_kind!(a_copy_whose_connection_is_cut_goes_on_at_the_rate_last_given: Directory, Reserved);
fn a_copy_whose_connection_is_cut_goes_on_at_the_rate_last_given(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let ([a, b, _c], controller) = three_and_a_controller(sandbox)?;
    let volume = begin_slowly(&controller, &a, &b, kind)?;

    cmd!("ip", "rule", "add", "pref", "10", "lookup", "local")?;
    cmd!("ip", "rule", "del", "pref", "0")?;
    cmd!("ip", "rule", "add", "pref", "5", "to", "127.0.0.12", "blackhole")?;
    wait_for_move(&controller, "it notices", |it| it["waiting"].as_str().is_some_and(|it| it.contains("node-b")))?;
    expect_on(&a, &volume, "data")?;
    cmd!("ip", "rule", "del", "pref", "5")?;
    wait_until("the node answers", || Ok(move_to(&controller, "data", &b).args(["--rate", "1GB"]).text().is_ok()))?;

    assert_eq!(fs::read(b.mount(&at(&volume, &b))?.join("bulk"))?, vec![7; 8 << 20]);
    expect_empty([&a, &b], IN_TRANSIT)
}

#[test]
fn a_cancel_ends_the_copy_and_the_volume_can_move_again() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, c] = three(sandbox)?;
        let volume = begin_slowly(&a, &a, &b, Kind::Reserved)?;

        assert_eq!(stowage(&c, ["volume", "move", "data", "--cancel"]).text()?, "data stays on node node-a\n");

        expect_empty([&b], &["volumes", "incoming"])?;
        expect_on(&a, &volume, "data")?;
        move_to(&b, "data", &c).text()?;
        expect_on(&c, &volume, "data")?;
        expect_empty([&a, &b, &c], IN_TRANSIT)
    })
}

#[test]
fn a_volume_that_is_deleted_halfway_is_gone_from_both_nodes() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, _c] = three(sandbox)?;
        let volume = begin_slowly(&a, &a, &b, Kind::Reserved)?;

        b.delete(&volume)?;

        expect_empty([&a, &b], &[IN_TRANSIT, &["volumes", "moved"]].concat())
    })
}

#[test]
fn a_target_that_fills_up_has_the_move_undone() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 32 * MIB)?;
        let (a, b) =
            (cluster::node(sandbox, 0)?.start()?, cluster::node(sandbox, 1)?.pool(disk.path().join("pool")).start()?);
        let _c = cluster::node(sandbox, 2)?.start()?;
        let (volume, target) = mounted_on(&a, &a, "data", Kind::Directory)?;
        move_to(&a, "data", &b).arg("--no-wait").text()?;
        wait_for_phase(&a, "stopping")?;

        fs::write(target.join("bulk"), vec![7; 40 << 20])?;
        a.unmount(&volume)?;

        let reason = wait_for_phase(&a, "undone")?["reason"].to_string();
        assert!(reason.contains("No space left"), "{reason}");
        expect_on(&a, &volume, "data")?;
        expect_empty([&b], &["volumes", "incoming"])
    })
}

#[test]
fn a_move_to_a_node_that_is_gone_for_good_is_undone() -> Result<()> {
    sandbox(|sandbox| {
        let ([a, mut b, _c], controller) = three_and_a_controller(sandbox)?;
        let volume = begin_slowly(&controller, &a, &b, Kind::Directory)?;
        b.kill()?;

        stowage(&controller, ["node", "forget", "node-b", "--yes"]).text()?;

        wait_for_phase(&controller, "undone")?;
        expect_on(&a, &volume, "data")?;
        b.restart()?;
        expect_empty([&b], &["volumes", "incoming"])
    })
}

#[test]
fn half_a_copy_from_a_node_that_is_gone_for_good_is_dropped() -> Result<()> {
    sandbox(|sandbox| {
        let ([mut a, b, _c], controller) = three_and_a_controller(sandbox)?;
        begin_slowly(&controller, &a, &b, Kind::Directory)?;
        a.kill()?;

        stowage(&controller, ["node", "forget", "node-a", "--yes"]).text()?;

        expect_empty([&b], &["incoming", "volumes"])
    })
}

test_each_kind!(the_new_copy_survives_a_power_cut_as_soon_as_the_old_one_is_gone: Directory, Reserved);
fn the_new_copy_survives_a_power_cut_as_soon_as_the_old_one_is_gone(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (power, a) = (PowerSupply::new(sandbox, "ext4")?, cluster::node(sandbox, 0)?.start()?);
    let (mut b, _c) = (cluster::node(sandbox, 1)?.pool(power.pool()).start()?, cluster::node(sandbox, 2)?.start()?);
    let (volume, target) = mounted_on(&a, &a, "data", kind)?;
    a.snapshot("before", &volume)?;
    move_to(&a, "data", &b).arg("--no-wait").text()?;
    wait_for_phase(&a, "stopping")?;
    write_payload(&target, "last")?;
    a.unmount(&volume)?;
    wait_until("the old copy is gone", || Ok(!a.volume_folder(&volume).exists()))?;

    power.cut(&mut b)?;
    power.reboot(&b)?;
    b.restart()?;

    expect_on(&b, &volume, "last")?;
    stowage(&b, ["volume", "restore", &at(&volume, &b).id, "--from-snapshot", "before", "--yes"]).text()?;
    expect_on(&b, &volume, "data")
}

/// Leaves the notes as a kill does: with `a` sealed, and the copy on `b` verified. Nothing runs afterwards.
fn kill_after_the_last_pass(nodes: [&mut Driver; 3], phase_of_source: &str) -> Result<Volume> {
    let [a, b, controller] = nodes;
    let (volume, _) = mounted_on(controller, a, "data", Kind::Directory)?;
    move_to(controller, "data", b).arg("--no-wait").text()?;
    let id = wait_for_phase(controller, "stopping")?["id"].as_str().context("no id")?.to_owned();
    controller.kill()?;
    a.unmount(&volume)?;
    let notes = [a.pool().join("outgoing").join(&id), b.pool().join("incoming").join(&id).join("note.json")];
    for (path, phase) in notes.iter().zip([phase_of_source, "sealed"]) {
        let mut note: Value = serde_json::from_slice(&fs::read(path)?)?;
        (note["phase"], note["entries"]) = (phase.into(), [volume.key()].into());
        fs::write(path, note.to_string())?;
    }
    Ok(volume)
}

#[test]
fn a_verified_copy_is_put_to_use_when_its_source_loses_its_pool() -> Result<()> {
    sandbox(|sandbox| {
        let ([mut a, mut b, _c], mut controller) = three_and_a_controller(sandbox)?;
        let volume = kill_after_the_last_pass([&mut a, &mut b, &mut controller], "sealed")?;
        a.kill()?;
        fs::remove_dir_all(a.pool())?;
        fs::create_dir(a.pool()).and_then(|()| fs::write(a.pool().join("start-afresh"), ""))?;

        a.restart()?;
        controller.restart()?;

        expect_empty([&b], &["incoming"])?;
        expect_on(&b, &volume, "data")
    })
}

#[test]
fn a_move_whose_drafts_are_lost_after_the_hand_over_is_undone() -> Result<()> {
    sandbox(|sandbox| {
        let ([mut a, mut b, _c], mut controller) = three_and_a_controller(sandbox)?;
        let volume = kill_after_the_last_pass([&mut a, &mut b, &mut controller], "handed_over")?;
        fs::remove_dir_all(b.pool().join("incoming"))?;

        controller.restart()?;

        wait_for_phase(&controller, "undone")?;
        expect_on(&a, &volume, "data")
    })
}
