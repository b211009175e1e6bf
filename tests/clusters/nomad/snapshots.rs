//! Snapshots that take long. Nomad never repeats a mount, so one that waits for a snapshot fails its allocation.

use std::thread;

use super::harness::*;

const CLIENT: &str = "one";
const TRACE: &str = "/var/tmp/slowed-writes";

/// Runs `scenario` while each piece that the local plugin copies takes half a second. Its tools are not slowed.
fn with_slow_copies<T>(scenario: impl FnOnce() -> Result<T>) -> Result<T> {
    let attach = format!(
        "plugin=$(pgrep --oldest --full 'stowage serve --backend[=]local')
         strace -qq -f --detach-on=execve -e signal=none -e trace=pwrite64 -e inject=pwrite64:delay_enter=500ms \\
             -o {TRACE} -p $plugin </dev/null >/dev/null 2>&1 &
         while grep -qs '^TracerPid:.0$' /proc/$plugin/task/*/status; do kill -0 $!; sleep 0.1; done
         echo $!"
    );
    let tracer = LAB.shell(CLIENT, &attach).context("cannot trace the plugin; install strace")?;
    let outcome = scenario();
    // It ends with the plugin.
    LAB.shell(CLIENT, &format!("kill {tracer} || test ! -e /proc/{tracer}; rm {TRACE}")).and(outcome)
}

#[test]
fn a_job_starts_during_a_snapshot_of_its_volume() -> Result<()> {
    alone(|scene| {
        let sized = |id| scene.volume(id).of_kind("default").with(r#"capacity_min = "256MiB""#);
        let volume = sized("data").with(&on_client(CLIENT)).create()?;
        let job = Job::using(&volume);
        let sum = job.start()?.shell("head -c 100000000 /dev/urandom | tee /data/file | sha256sum")?;
        job.stop()?;
        eventually(|| {
            ensure!(!volume.is_attached()?, "the volume is still staged");
            Ok(())
        })?;
        let namespace = &volume.namespace;
        let create = format!("NOMAD_NAMESPACE={namespace} nomad volume snapshot create data {namespace}");

        let snapshot = thread::scope(|scope| {
            let copying = with_slow_copies(|| {
                let copying = scope.spawn(|| shell(&format!("{create} | grep -o 'snap-[^ ]*'")));
                eventually(|| LAB.shell(CLIENT, &format!("test -s {TRACE}")))?;
                ensure!(job.start()?.shell("sha256sum </data/file")? == sum, "the job reads other data");
                ensure!(!copying.is_finished(), "the snapshot ended before the job started");
                Ok(copying)
            })?;
            copying.join().expect("the snapshot's thread does not panic")
        })?;

        plugins::await_healthy(CLIENTS.len())?;
        let restored = sized("restored").with(&format!(r#"snapshot_id = "{snapshot}""#)).create()?;
        scene.shell(&format!("nomad volume snapshot delete local.stowage.csi {snapshot}"))?;
        ensure!(Job::using(&restored).start()?.shell("sha256sum </data/file")? == sum, "the snapshot has other data");
        Ok(())
    })
}

#[test]
fn a_snapshot_whose_plugin_is_stopped_fails_as_the_manual_says_and_works_when_repeated() -> Result<()> {
    alone(|scene| {
        let sized = |id| scene.volume(id).of_kind("default").with(r#"capacity_min = "256MiB""#);
        let volume = sized("data").with(&on_client(CLIENT)).create()?;
        let job = Job::using(&volume);
        let sum = job.start()?.shell("head -c 150000000 /dev/urandom | tee /data/file | sha256sum")?;
        job.stop()?;
        let namespace = &volume.namespace;
        let create = format!("NOMAD_NAMESPACE={namespace} nomad volume snapshot create data {namespace}");
        eventually(|| (!volume.is_attached()?).then_some(()).context("the volume is still staged"))?;

        let outcome = thread::scope(|scope| {
            with_slow_copies(|| {
                let copying = scope.spawn(|| shell(&create));
                eventually(|| LAB.shell(CLIENT, &format!("test -s {TRACE}")))?;
                shell(&format!("nomad alloc restart {}", plugins::allocation_on("stowage-local", CLIENT)?))?;
                Ok(copying.join().expect("the snapshot's thread does not panic"))
            })
        })?;

        let message = format!("{:#}", outcome.err().context("the snapshot outran the stop")?);
        println!("{message}");
        ensure!(message.contains("code = Unavailable"), "{message}");
        let snapshot = eventually(|| shell(&format!("{create} | grep -o 'snap-[^ ]*'")))?;
        let restored = sized("restored").with(&format!(r#"snapshot_id = "{snapshot}""#)).create()?;
        // Until Nomad has heard from the restarted plugin, it may find that the plugin has no snapshots.
        eventually(|| scene.shell(&format!("nomad volume snapshot delete local.stowage.csi {snapshot}")))?;
        ensure!(Job::using(&restored).start()?.shell("sha256sum </data/file")? == sum, "the snapshot has other data");
        Ok(())
    })
}
