//! The LINSTOR job and its example volume, against the stand-in.

use super::backups;
use super::harness::*;

const PLUGIN: &str = "linstor.csi.linbit.com";

fn resources() -> Result<Value> {
    Ok(LAB.call(&["linstor", "ask", "state"])?.parse::<Value>()?["resources"].take())
}

fn data_follows_its_task(scene: &Scene) -> Result<()> {
    scene.shell("nomad volume create deploy/nomad/examples/replicated.volume.hcl")?;
    let job = Job::using(&scene.volume("replicated")).preferring("three");
    job.start()?.append("before", &["before"])?;
    let resource = resources()?["replicated"].take();
    ensure!(CLIENTS.iter().all(|client| resource["replicas"][client]["diskless"] == false), "{resource}");
    ensure!(resource["primaries"] == serde_json::json!(["three"]), "{resource}");

    Scene::play(|other| {
        let refusal = other.shell("nomad volume create deploy/nomad/examples/replicated.volume.hcl").err();
        ensure!(refusal.as_ref().is_some_and(|error| error.to_string().contains("in namespace")), "{refusal:?}");
        Ok(())
    })?;

    while_drained("three", || job.running_elsewhere("three")?.append("after", &["before", "after"]))
}

/// `variables` gives further ones for the job.
fn with_linstor(variables: fn() -> Result<String>, scenario: fn(&Scene) -> Result<()>) -> Result<()> {
    alone(|_| {
        let url = LAB.call(&["linstor", "start-guarded"])?;
        let serve = || {
            shell(
                "cd $LAB/linstor-keys
                 nomad var put -force -out=none nomad/jobs/stowage-linstor \
                     ca=@ca.crt certificate=@tls.crt key=@tls.key token=@token",
            )?;
            plugins::apply_policy("stowage-linstor")?;
            let variables = format!("{} -var image={} -var controllers={url}", variables()?, plugins::IMAGE);
            shell(&format!("nomad job run -detach {variables} deploy/nomad/linstor.nomad.hcl"))?;
            plugins::await_plugin(PLUGIN, CLIENTS.len(), CLIENTS.len())?;
            Scene::play(scenario)?;
            let left = resources()?;
            ensure!(left == serde_json::json!({}), "LINSTOR still has {left}");
            Ok(())
        };
        let outcome = serve();
        let stopped = shell("nomad job stop -purge stowage-linstor");
        LAB.call(&["linstor", "stop"])?;
        outcome.and(stopped.map(drop))
    })
}

#[test]
fn the_job_serves_a_replicated_volume_that_moves() -> Result<()> {
    with_linstor(|| Ok(String::new()), data_follows_its_task)
}

#[test]
fn the_job_restores_a_backup() -> Result<()> {
    let variables = || backups::prepare(&["stowage-linstor"]);
    with_linstor(variables, |scene| {
        let [volume, copy] = ["data", "copy"].map(|id| scene.volume(id).of_kind("ext4").in_linstor());
        backups::expect_disk_restores(scene, &volume.create()?, copy)
    })
}
