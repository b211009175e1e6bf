//! The files in `deploy/nomad/examples`, changed as users change them.

use super::harness::*;

const VOLUME: &str = "deploy/nomad/examples/hello.volume.hcl";
const JOB: &str = "deploy/nomad/examples/hello.nomad.hcl";

#[test]
fn the_first_volume_grows_in_use_and_its_job_is_updated_unless_it_has_a_canary() -> Result<()> {
    alongside(|scene| {
        let volume = scene.volume("hello");
        // A mounted ext4 grows only with a capability that the lab may lack.
        let own = format!(r#"/^name/s/hello/{}/; /^type/a parameters {{ type = "directory" }}"#, volume.namespace);
        let create = |edit: &str| scene.shell(&format!("sed -e '{own}' -e '{edit}' {VOLUME} | nomad volume create -"));
        let run = |edit: &str| {
            let image = "s,busybox:1.37,lab.test/workload:1,";
            scene.shell(&format!("sed -e '{image}' -e '{edit}' {JOB} | nomad job run -detach -"))
        };
        let job = Job::using(&volume);
        create("")?;
        run("")?;
        let first = job.running()?;

        let refusal = create("s/1GiB/2GiB/; /^mount_options/d").err().context("Nomad needs the block no longer")?;
        ensure!(refusal.to_string().contains("can not update mount options while volume is in use"), "{refusal}");
        create("s/1GiB/2GiB/")?;
        ensure!(volume.status()?["Capacity"] == 2u64 << 30);

        let brief = r#"canary = 1\nmin_healthy_time = "1s"\nhealthy_deadline = "8s"\nprogress_deadline = "10s""#;
        run(&format!("s/hello from/hi from/; s/canary = 0/{brief}/"))?;
        let deployment = || scene.shell("nomad job deployments -latest hello; nomad job status hello");
        await_text("Failed due to progress deadline", deployment)?;
        println!("{}\n{}", deployment()?, job.events()?);
        ensure!(job.running()?.id == first.id, "the canary ran");

        run("s/hello from/hey from/")?;
        await_text("hey from", || job.running().and_then(|it| scene.shell(&format!("nomad alloc logs {}", it.id))))?;
        Ok(())
    })
}
