//! The hcloud backend against the stand-in: in jobs written for Hetzner's own driver, and in stowage's.

use super::backups;
use super::harness::*;
use super::namespaces::expect_kept_from_others;

const PLUGIN: &str = "csi.hetzner.cloud";
const REBIND: &str = "deploy/nomad/rebind.policy.hcl";

/// The stand-in, at its URL.
struct Cloud(String);

impl Cloud {
    /// The variables that keep a plugin from asking Hetzner.
    fn overrides(&self) -> String {
        format!(r#"HCLOUD_ENDPOINT = "{0}/v1", STOWAGE_HCLOUD_METADATA_URL = "{0}/hetzner/v1/metadata""#, self.0)
    }

    /// Runs a job of the kind that users of Hetzner's driver have, with only the image changed.
    fn run_upstream_job(&self, role: &str, command: Option<&str>) -> Result<()> {
        let (image, overrides) = (plugins::IMAGE, self.overrides());
        let (kind, privileged) = if role == "controller" { ("service", false) } else { ("system", true) };
        let command = command.map(|command| format!(r#"command = "{command}""#)).unwrap_or_default();
        let token = if role == "node" { String::new() } else { format!(r#"HCLOUD_TOKEN = "{}""#, token()) };
        // Nomad skips a detach while its only controller is being moved off the drained client.
        let stay = "constraint {\nattribute = node.unique.name\nvalue = \"one\"\n}";
        let placement = if role == "controller" { stay } else { "" };
        let specification = format!(
            r#"job "stowage-hcloud-{role}" {{
                 type = "{kind}"
                 {placement}
                 group "plugin" {{
                   task "hcloud" {{
                     driver = "docker"
                     config {{
                       image      = "{image}"
                       privileged = {privileged}
                       {command}
                     }}
                     env = {{ CSI_ENDPOINT = "unix://csi/csi.sock", ENABLE_METRICS = "true", {overrides}, {token} }}
                     csi_plugin {{
                       id        = "{PLUGIN}"
                       type      = "{role}"
                       mount_dir = "/csi"
                     }}
                   }}
                 }}
               }}"#
        );
        feed("nomad job run -detach -", &specification).map(drop)
    }

    fn run_own_jobs(&self, names: &[&str], variables: &str) -> Result<()> {
        feed("nomad var put -force -out=none nomad/jobs/stowage-hcloud token=-", &format!("{}\n", token()))?;
        let variables = format!("{variables} -var image={} -var 'env={{ {} }}'", plugins::IMAGE, self.overrides());
        names
            .iter()
            .try_for_each(|name| plugins::apply_policy(&format!("stowage-{}", name.trim_end_matches("-controller"))))?;
        let run = |name| shell(&format!("nomad job run -detach {variables} deploy/nomad/{name}.nomad.hcl")).map(drop);
        names.iter().try_for_each(run)
    }

    fn volumes(&self) -> Result<Vec<Value>> {
        let state: Value = serde_json::from_str(&LAB.call(&["hcloud", "ask", "state"])?)?;
        state["volumes"].as_array().cloned().with_context(|| format!("no volumes are in {state}"))
    }
}

/// The stand-in's default.
fn token() -> String {
    "t".repeat(64)
}

fn stop_plugins() -> Result<()> {
    for job in api::<Vec<Value>>("jobs?prefix=stowage-hcloud")? {
        shell(&format!("nomad job stop -purge -detach {}", job["ID"]))?;
    }
    eventually(|| {
        for client in CLIENTS {
            let left = LAB.shell(client, "pgrep --full '^/usr/bin/stowage($| .*hcloud)' || true")?;
            ensure!(left.is_empty(), "the plugin still runs on {client}");
        }
        Ok(())
    })
}

fn data_follows_its_task(scene: &Scene, cloud: &Cloud) -> Result<()> {
    let volume = scene.volume("data").of_kind("ext4").in_hcloud().create()?;
    let job = Job::using(&volume).preferring("three");
    let first = job.start()?;
    ensure!(first.client == "three", "{first:?}");
    let mount = first.shell("grep ' /data ' /proc/mounts")?;
    ensure!(mount.contains(" ext4 ") && mount.contains("discard"), "{mount}");
    first.append("before", &["before"])?;
    let volumes = cloud.volumes()?;
    ensure!(matches!(&volumes[..], [only] if only["size"] == 10 && only["server"] == 3), "{volumes:?}");

    while_drained("three", || job.running_elsewhere("three")?.append("after", &["before", "after"]))?;

    job.stop()?;
    eventually(|| {
        ensure!(cloud.volumes()?.iter().all(|one| one["server"].is_null()), "it is still attached");
        Ok(())
    })?;
    expect_kept_from_others(&volume, |_| Ok(()))?;
    plugins::print_peak_memory()
}

fn serves_a_volume_that_moves(controllers: usize, install: impl FnOnce(&Cloud) -> Result<()>) -> Result<()> {
    with_cloud(controllers, install, data_follows_its_task)
}

fn with_cloud(
    controllers: usize,
    install: impl FnOnce(&Cloud) -> Result<()>,
    scenario: impl FnOnce(&Scene, &Cloud) -> Result<()>,
) -> Result<()> {
    alone(|_| {
        let cloud = Cloud(LAB.call(&["hcloud", "start"])?);
        let outcome = install(&cloud).and_then(|()| {
            plugins::await_plugin(PLUGIN, controllers, CLIENTS.len())?;
            Scene::play(|scene| scenario(scene, &cloud))?;
            let left = cloud.volumes()?;
            ensure!(left.is_empty(), "the cloud still has {left:?}");
            Ok(())
        });
        let stopped = stop_plugins();
        LAB.call(&["hcloud", "stop"])?;
        outcome.and(stopped)
    })
}

#[test]
fn upstreams_monolith_job_serves_a_volume_that_moves() -> Result<()> {
    serves_a_volume_that_moves(CLIENTS.len(), |cloud| cloud.run_upstream_job("monolith", None))
}

#[test]
fn upstreams_split_jobs_serve_a_volume_that_moves() -> Result<()> {
    serves_a_volume_that_moves(1, |cloud| {
        cloud.run_upstream_job("controller", Some("bin/hcloud-csi-driver-controller"))?;
        cloud.run_upstream_job("node", Some("/bin/hcloud-csi-driver-node"))
    })
}

#[test]
fn stowages_monolith_job_serves_a_volume_that_moves() -> Result<()> {
    serves_a_volume_that_moves(CLIENTS.len(), |cloud| cloud.run_own_jobs(&["hcloud"], ""))
}

#[test]
fn stowages_split_jobs_serve_a_volume_that_moves() -> Result<()> {
    serves_a_volume_that_moves(2, |cloud| cloud.run_own_jobs(&["hcloud-controller", "hcloud-node"], ""))
}

fn restores_a_backup(controllers: usize, names: &[&str]) -> Result<()> {
    let install =
        |cloud: &Cloud| cloud.run_own_jobs(names, &backups::prepare(&["stowage-hcloud", "stowage-hcloud-node"])?);
    with_cloud(controllers, install, |scene, _| {
        let [volume, copy] = ["data", "copy"].map(|id| scene.volume(id).of_kind("ext4").in_hcloud());
        backups::expect_disk_restores(scene, &volume.create()?, copy)
    })
}

#[test]
fn a_restore_in_place_that_could_drop_a_passphrase_is_refused() -> Result<()> {
    let install = |cloud: &Cloud| cloud.run_own_jobs(&["hcloud"], &backups::prepare(&["stowage-hcloud"])?);
    with_cloud(CLIENTS.len(), install, |scene, _| {
        let volume = scene.volume("data").of_kind("ext4").in_hcloud();
        // Nomad keeps a file's context only from the second time on.
        let volume = volume.create()?.with(r#"context { mount_flags = "discard defaults noatime" }"#).create()?;
        let old = volume.external_id()?;
        scene.shell("nomad volume snapshot create -parameter backup=true data once")?;
        let policy = "stowage-hcloud-rebind";
        shell(&format!("nomad acl policy apply -namespace default -job stowage-hcloud {policy} {REBIND}"))?;
        let stowage = plugins::exec("stowage-hcloud", "one")?;
        let restore = format!("{stowage} volume restore {old} --from-backup {old} --yes");

        let refusal = shell(&restore).err().context("it was restored")?;
        ensure!(refusal.to_string().contains("Nomad hides a volume's secrets"), "{refusal}");
        ensure!(volume.external_id()? == old);

        shell(&format!("{restore} --no-passphrase"))?;
        ensure!(volume.external_id()? != old);
        shell(&format!("{stowage} volume delete {old} --yes; nomad acl policy delete {policy}")).map(drop)
    })
}

#[test]
fn stowages_monolith_job_restores_a_backup() -> Result<()> {
    restores_a_backup(CLIENTS.len(), &["hcloud"])
}

#[test]
fn stowages_split_jobs_restore_a_backup() -> Result<()> {
    restores_a_backup(2, &["hcloud-controller", "hcloud-node"])
}
