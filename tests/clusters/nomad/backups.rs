//! Backups that are turned on as the manual says, and volumes that come back from them.

use super::harness::*;
use super::manual::commands;
use super::moves::{SQLITE, expect_no_trace_of_a_move, movable, refusal, settings};

const PLUGIN: &str = "stowage-local";

const WRITER: &str = "while true; do echo 'insert into rows values(randomblob(512));'; sleep 0.1; done";

/// Has the cluster to itself. The local plugin backs up every five seconds, and keeps three backups.
fn with_backups(scenario: impl FnOnce(&Scene) -> Result<()>) -> Result<()> {
    alone(|_| {
        let (home, folder) = (tempfile::tempdir()?, unique("/srv/backups"));
        let choices = "NOMAD_VAR_backup_schedule=5s NOMAD_VAR_backup_keep=3";
        let manual = commands("backup.md#turn-backups-on")?.replace("/srv/backups", &folder);
        let outcome = shell(&format!("export HOME={} {choices}\n{manual}", home.path().display())).and_then(|_| {
            let password = std::fs::read_to_string(home.path().join("backup-password"))?;
            let container = format!("docker inspect stowage-{}", plugins::allocation_on(PLUGIN, "one")?);
            let shown = shell("nomad job inspect stowage-local")? + &LAB.shell("one", &container)?;
            ensure!(shown.contains(&folder) && !shown.contains(password.trim()), "{shown}");
            plugins::await_healthy(CLIENTS.len())?;
            Scene::play(scenario)
        });
        plugins::run(plugins::IMAGE)?;
        shell(
            "nomad var purge nomad/jobs/stowage-local/plugin
             nomad acl policy delete stowage-local-backup
             nomad acl policy delete stowage-local-rebind",
        )?;
        outcome
    })
}

/// Gives these jobs of a disk backend their secrets and their policy, and returns the variables that turn backups on.
pub fn prepare(jobs: &[&str]) -> Result<String> {
    let items = format!("RESTIC_PASSWORD={} peer_secret={}", unique("password"), unique("secret").repeat(4));
    for job in jobs {
        shell(&format!(
            "nomad var put -force -out=none nomad/jobs/{job}/plugin {items}
             nomad acl policy apply -namespace default -job {job} {job}-backup deploy/nomad/backup.policy.hcl"
        ))?;
    }
    Ok(format!("-var backup_repository={}", unique("/srv/backups")))
}

/// A disk is read where it is mounted, so any plugin that gets the call must reach that client's.
pub fn expect_disk_restores(scene: &Scene, volume: &Volume, copy: Volume) -> Result<()> {
    let first = Job::using(volume).start()?;
    first.append("first", &["first"])?;
    let output = scene.shell(&format!("nomad volume snapshot create -parameter backup=true {} once", volume.id))?;
    first.append("second", &["first", "second"])?;
    let copy = from_snapshot(copy, &output)?;
    Job::using(&copy).start()?.append("other", &["first", "other"])
}

/// `output` is that of `nomad volume snapshot create`.
fn from_snapshot(volume: Volume, output: &str) -> Result<Volume> {
    let id = output.lines().last().and_then(|row| row.split_whitespace().next()).context("no id")?;
    volume.with(&format!(r#"snapshot_id = "{id}""#)).create()
}

fn allow_recovery() -> Result<()> {
    shell(&commands("nomad.md#the-policy-for-moves")?).map(drop)
}

/// The ids of its backups, the oldest first.
fn backups_of(volume: &Volume) -> Result<Vec<String>> {
    let list: Value = shell(&format!("{} backup list --output json", plugins::exec(PLUGIN, "one")?))?.parse()?;
    let own = list["items"].as_array().context("no items")?.iter();
    let own = own.filter(|it| it["claim"] == format!("{}/{}", volume.namespace, volume.id));
    Ok(own.map(|it| it["id"].to_string()).collect())
}

/// Waits for a backup that began after this call. The first new one may have begun before it.
fn await_backup(volume: &Volume) -> Result<()> {
    (0..2).try_for_each(|_| {
        let known = backups_of(volume)?;
        eventually(|| backups_of(volume)?.iter().any(|id| !known.contains(id)).then_some(()).context("no new backup"))
    })
}

fn sound_rows(allocation: &Allocation) -> Result<u64> {
    let verdict = allocation.shell(&format!("{SQLITE} 'pragma integrity_check'"))?;
    ensure!(verdict == "ok", "{verdict}");
    Ok(allocation.shell(&format!("{SQLITE} 'select count(*) from rows'"))?.parse()?)
}

#[test]
fn one_command_brings_back_the_database_of_a_destroyed_client() -> Result<()> {
    with_backups(|scene| {
        with_new_client(&[], |client| {
            plugins::await_healthy(CLIENTS.len() + 1)?;
            let volume = movable(scene.volume("db").of_kind("ext4"), client)?;
            let job = Job::using(&volume);
            let (first, before) = (job.start()?, settings(&volume)?);
            first.shell(&format!("{SQLITE} 'create table rows(noise)'"))?;
            first.shell(&format!("({WRITER} | {SQLITE}) >/dev/null 2>&1 &"))?;
            let rows = eventually(|| Some(sound_rows(&first)?).filter(|rows| *rows > 20).context("too few rows"))?;
            await_backup(&volume)?;
            ensure!(sound_rows(&first)? > rows, "the database was not being written to");
            LAB.call(&["destroy", client])?;
            await_text(
                r#""Status":"down""#,
                || Ok(api::<Value>(&format!("node/{}", client_id(client)?))?.to_string()),
            )?;

            let message = refusal(&format!("node recover {client} --yes"))?;
            ensure!(message.contains("stowage-local-rebind deploy/nomad/rebind.policy.hcl"), "{message}");
            allow_recovery()?;
            println!("{}", shell(&commands("lost-node.md#recover")?.replace(" two ", &format!(" {client} ")))?);

            let second = job.running_elsewhere(client)?;
            ensure!(sound_rows(&second)? >= rows, "rows from before the backup are missing");
            second.shell("grep ' /data .*noatime' /proc/mounts")?;
            ensure!(settings(&volume)? == before, "{before:?} became {:?}", settings(&volume)?);
            ensure!(volume.holders()? == [&second.client], "it is on {:?}", volume.holders()?);
            await_backup(&volume)?;
            let purge = format!("nomad operator api -X POST /v1/node/{}/purge", client_id(client)?);
            shell(&purge).and_then(|_| expect_no_trace_of_a_move())
        })
    })
}

#[test]
fn volumes_choose_their_schedule_and_come_back_from_a_snapshot_and_from_the_repository_alone() -> Result<()> {
    with_backups(|scene| {
        let quiet = scene.volume("quiet").with_parameter(r#"backupSchedule = "off""#).create()?;
        let rare = scene.volume("rare").with_parameter(r#"backupSchedule = "weekly""#).create()?;
        let volume = movable(scene.volume("database").of_kind("ext4"), "two")?;
        let (job, before) = (Job::using(&volume), settings(&volume)?);
        let first = job.start()?;
        first.append("first", &["first"])?;

        let output = scene.shell(&commands("backup.md#snapshots-that-are-backups")?)?;
        first.append("second", &["first", "second"])?;
        let copy = scene.volume("copy").of_kind("ext4").with_parameter(r#"backupSchedule = "off""#);
        let copy = from_snapshot(copy.with(&on_client("three")), &output)?;
        Job::using(&copy).start()?.append("other", &["first", "other"])?;

        await_backup(&volume)?;
        ensure!(backups_of(&quiet)?.is_empty() && backups_of(&rare)?.is_empty(), "a parameter was not followed");
        let rare = rare.with(r#"context { backupSchedule = "5s" }"#).create()?;
        await_backup(&rare)?;
        // Three, and the snapshot.
        eventually(|| (backups_of(&volume)?.len() == 4).then_some(()).context("old backups do not expire"))?;

        job.stop()?;
        [&volume, &rare].into_iter().try_for_each(|it| scene.delete(it))?;
        job.submit()?;
        allow_recovery()?;
        println!("{}", shell(&commands("rebuilding.md#from-backups")?)?);

        job.running()?.append("third", &["first", "second", "third"])?;
        job.running()?.shell("grep ' /data .*noatime' /proc/mounts")?;
        ensure!(settings(&volume)? == before, "{before:?} became {:?}", settings(&volume)?);
        // Its flags were not repeated in its context.
        let status = rare.status()?;
        ensure!(
            status["Context"]["backupSchedule"] == "5s" && status["MountOptions"]["MountFlags"].is_null(),
            "{status}"
        );
        Ok(())
    })
}
