//! Stowage's image in place of Hetzner's and LINBIT's, under the sidecars of `scripts/install-upstream-sidecars`.

use super::harness::*;
use super::snapshots::take_snapshot;
use crate::lab::IMAGE;

const CLASS: &str = "sidecars";

/// A backend's stand-in, and the manifests beside this file that use it.
struct Deployment {
    backend: &'static str,
    manifests: String,
    /// The manifests name the stock kubelet directory, which only one of the lasting nodes has.
    second: Guest,
}

impl Deployment {
    fn start(backend: &'static str, sidecars: &[&str]) -> Result<Self> {
        release::uninstall()?;
        for name in ["provisioner", "attacher", "resizer", "node-driver-registrar"].iter().chain(sidecars) {
            LAB.call(&["pack", &format!("lab.test/csi-{name}:1"), &format!("target/tools/sidecars/csi-{name}")])?;
        }
        let second = Guest::join(None)?;
        kubectl(&format!("label nodes stock {} lab.test/kubelet=stock --overwrite", second.0))?;
        let read = |name| std::fs::read_to_string(format!("tests/clusters/kubernetes/sidecars/{name}.yaml"));
        let template = format!("{}---\n{}", read("common")?, read(backend)?);
        let manifests = template.replace("{image}", IMAGE).replace("{url}", &LAB.call(&[backend, "start"])?);
        let deployment = Self { backend, manifests, second };
        deployment.kubectl("apply")?;
        release::await_ready()?;
        Ok(deployment)
    }

    fn kubectl(&self, verb: &str) -> Result<String> {
        LAB.feed(&["run", "kubectl", verb, "--filename", "-"], &self.manifests)
    }

    fn state(&self) -> Result<Value> {
        Ok(LAB.call(&[self.backend, "ask", "state"])?.parse()?)
    }

    /// Leaves the pod `second` running with the claim `data`, and returns the note that it holds.
    fn write_move_and_grow(&self, scene: &Scene, gibibytes: u64) -> Result<String> {
        scene.claim(Claim::new("data", CLASS))?;
        scene.start(Pod::new("first", "data").on("stock"))?;
        let (note, volume, size) = (scene.write_note("first")?, scene.volume("data")?, format!("{gibibytes}Gi"));

        // While no pod has it, since growing a mounted ext4 takes a capability that the lab drops.
        scene.kubectl("delete pod first")?;
        scene.request_size("data", &size)?;
        await_text("FileSystemResizePending", || scene.field("pvc/data", ".status.conditions[*].type"))?;
        scene.start(Pod::new("second", "data").on(&self.second.0))?;

        scene.expect_note("second", &note)?;
        assert_eq!(volume.mounts_on("stock")?, [""; 0]);
        scene.await_size("data", &size)?;
        assert!(scene.data_mebibytes("second")? > gibibytes * 900);
        Ok(note)
    }

    /// `kind` is the stand-in's word for its volumes.
    fn expect_clearing_to_leave(&self, scene: &Scene, kind: &str, nothing: Value) -> Result<()> {
        assert_ne!(self.state()?[kind], nothing);
        scene.clear()?;
        assert_eq!(self.state()?[kind], nothing);
        assert_eq!(list("volumeattachments")?, [Value::Null; 0]);
        let restarts = kubectl("get pods --namespace stowage --output jsonpath={..restartCount}")?;
        ensure!(restarts.split(' ').all(|count| count == "0"), "containers have restarted: {restarts}");
        Ok(())
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        let steps = [
            kubectl("get pods --namespace stowage --output wide"),
            kubectl("logs --namespace stowage --selector sidecars --all-containers --prefix --tail 30"),
            self.kubectl("delete"),
            kubectl("label node stock lab.test/kubelet- csi.hetzner.cloud/location- linbit.com/hostname-"),
            LAB.call(&[self.backend, "stop"]),
        ];
        for step in steps {
            println!("{}", step.unwrap_or_else(|error| error.to_string()));
        }
    }
}

#[test]
fn in_hetzners_deployment_a_volume_moves_grows_and_is_deleted() -> Result<()> {
    alone(|scene| {
        let deployment = Deployment::start("hcloud", &[])?;

        deployment.write_move_and_grow(scene, 12)?;

        let volume = deployment.state()?["volumes"][0].take();
        let server = kubectl(&format!("get csinode {} --output jsonpath={{..nodeID}}", deployment.second.0))?;
        assert_eq!((volume["server"].to_string(), &volume["size"]), (server, &json!(12)));
        assert_eq!(volume["labels"]["pvc-name"], "data");
        deployment.expect_clearing_to_leave(scene, "volumes", json!([]))
    })
}

#[test]
fn in_the_piraeus_operators_deployment_a_volume_moves_grows_is_copied_and_is_deleted() -> Result<()> {
    alone(|scene| {
        LAB.call(&["snapshots"])?;
        let deployment = Deployment::start("linstor", &["snapshotter"])?;

        let old = deployment.write_move_and_grow(scene, 1)?;
        let snapshot = take_snapshot(scene, "kept", CLASS, "data")?;
        let new = scene.write_note("second")?;

        let clone = json!({"kind": "PersistentVolumeClaim", "name": "data"});
        for (name, source, note) in [("restored", snapshot, old), ("cloned", clone, new)] {
            scene.claim(Claim::new(name, CLASS).sized("1Gi").with("dataSource", source))?;
            scene.start(Pod::new(name, name).on("stock"))?;
            scene.expect_note(name, &note)?;
        }
        scene.kubectl("delete volumesnapshots --all --timeout 3m")?;
        deployment.expect_clearing_to_leave(scene, "resources", json!({}))
    })
}
