//! The `hcloud` backend, with `tests/standins/hcloud` as Hetzner's API and metadata service.

use super::backups::{repository, stowage};
use super::harness::*;
use super::snapshots::take_snapshot;

const DRIVER: &str = "csi.hetzner.cloud";
const CLASS: &str = "hcloud-volumes";
const REGION: &str = "topology.kubernetes.io/region";

/// The stand-in, and a release that uses it.
struct Cloud;

impl Cloud {
    /// `values` go under `hcloud`, beside the switch and the stand-in's two URLs.
    fn install(values: Value) -> Result<Self> {
        Self::install_beside(values, json!({}))
    }

    fn install_beside(mut values: Value, mut others: Value) -> Result<Self> {
        // Pods that are running would not see the servers' disks.
        release::uninstall()?;
        let (url, cloud) = (LAB.call(&["hcloud", "start"])?, Self);
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "stowage"}});
        LAB.feed(&["run", "kubectl", "apply", "--filename", "-"], &namespace.to_string())?;
        kubectl(&format!("create secret generic hcloud --namespace stowage --from-literal token={}", "t".repeat(64)))?;
        values["enabled"] = json!(true);
        values["env"] = json!({
            "HCLOUD_ENDPOINT": format!("{url}/v1"),
            "STOWAGE_HCLOUD_METADATA_URL": format!("{url}/hetzner/v1/metadata"),
        });
        others["hcloud"] = values;
        release::install(others)?;
        Ok(cloud)
    }

    fn state(&self) -> Result<Value> {
        Ok(LAB.call(&["hcloud", "ask", "state"])?.parse()?)
    }

    /// The project's only volume.
    fn volume(&self) -> Result<Value> {
        let mut volumes = self.state()?["volumes"].take();
        ensure!(volumes.as_array().map(Vec::len) == Some(1), "not one volume: {volumes}");
        Ok(volumes[0].take())
    }

    /// The volume is attached to the node's server, and its device has these bytes in the file `note`.
    fn expect_note_on_disk(&self, node: &str, note: &str) -> Result<()> {
        let volume = self.volume()?;
        ensure!(volume["server"] == server_of(node)?, "not attached to {node}: {volume}");
        let found = LAB.shell(node, &format!("debugfs -c -R 'cat note' {}", text(&volume, "/linux_device")))?;
        ensure!(found == note, "the device has {found:?}, not {note:?}");
        Ok(())
    }

    fn expect_clearing_to_empty_the_project(&self, scene: &Scene) -> Result<()> {
        scene.clear()?;
        assert_eq!(self.state()?["volumes"], json!([]));
        assert_eq!(list("volumeattachments")?, [Value::Null; 0]);
        Ok(())
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        let steps = [
            kubectl("logs --namespace stowage --selector app.kubernetes.io/name=stowage --all-containers --prefix"),
            release::uninstall().map(|()| String::new()),
            kubectl("delete secret hcloud --namespace stowage"),
            kubectl(&format!("label nodes --all {REGION}- {DRIVER}/location-")),
            LAB.call(&["hcloud", "stop"]),
        ];
        for step in steps {
            println!("{}", step.unwrap_or_else(|error| error.to_string()));
        }
    }
}

/// The id under which the kubelet has registered the driver.
fn server_of(node: &str) -> Result<u64> {
    let id = kubectl(&format!("get csinode {node} --output jsonpath={{.spec.drivers[?(@.name=='{DRIVER}')].nodeID}}"))?;
    id.parse().with_context(|| format!("{node} has registered {id:?}"))
}

/// Also flushes the journal, so that the device can be read without replaying it.
fn write_through(scene: &Scene, pod: &str) -> Result<String> {
    let note = scene.write_note(pod)?;
    let node = scene.field(&format!("pod/{pod}"), ".spec.nodeName")?;
    let uid = scene.field(&format!("pod/{pod}"), ".metadata.uid")?;
    LAB.shell(
        &node,
        &format!("at=$(findmnt -rno TARGET | grep '/{uid}/.*/mount$'); fsfreeze -f $at; fsfreeze -u $at"),
    )?;
    Ok(note)
}

#[test]
fn a_volume_follows_its_pod_grows_and_is_deleted() -> Result<()> {
    alone(|scene| {
        let cloud = Cloud::install(json!({}))?;
        scene.claim(Claim::new("data", CLASS).sized("1Gi"))?;
        scene.start(Pod::new("first", "data").on("k0s"))?;
        assert_eq!(scene.field("pvc/data", ".status.capacity.storage")?, "10Gi");
        let note = write_through(scene, "first")?;
        cloud.expect_note_on_disk("k0s", &note)?;

        scene.kubectl("delete pod first")?;
        // While no pod has it, since growing a mounted ext4 takes a capability that the lab drops.
        scene.request_size("data", "12Gi")?;
        await_text("12Gi", || scene.field(&format!("pv/{}", scene.volume("data")?.name), ".spec.capacity.storage"))?;
        scene.start(Pod::new("second", "data").on("microk8s"))?;

        scene.expect_note("second", &note)?;
        cloud.expect_note_on_disk("microk8s", &note)?;
        assert_eq!(scene.volume("data")?.mounts_on("k0s")?, [""; 0]);
        scene.await_size("data", "12Gi")?;
        assert_eq!(cloud.volume()?["size"], 12);
        assert!(scene.data_mebibytes("second")? > 11 * 1024);
        cloud.expect_clearing_to_empty_the_project(scene)
    })
}

#[test]
fn a_snapshot_of_a_running_volume_is_a_backup_and_restores_beside_it_and_in_place() -> Result<()> {
    alone(|scene| {
        LAB.call(&["snapshots"])?;
        let cloud = Cloud::install_beside(json!({}), json!({"local": {"enabled": false}, "backup": repository()?}))?;
        scene.start_with_claim("data", CLASS, "k0s")?;
        let old = scene.write_note("data")?;

        let snapshot = take_snapshot(scene, "kept", "stowage-hcloud-backup", "data")?;
        let new = scene.write_note("data")?;
        scene.claim(Claim::new("copy", CLASS).sized("10Gi").with("dataSource", snapshot))?;
        scene.start(Pod::new("copy", "copy").on("microk8s"))?;

        scene.expect_note("copy", &old)?;
        scene.expect_note("data", &new)?;

        // In place, the claim gets a new disk, and the old one stays until it is deleted.
        let replaced = scene.field(&format!("pv/{}", scene.volume("data")?.name), ".spec.csi.volumeHandle")?;
        scene.kubectl("delete pod data")?;
        let claim = format!("{}/data", scene.namespace);
        eventually(|| stowage("hcloud", &format!("volume restore {replaced} --from-backup {claim} --yes")))?;
        scene.start(Pod::new("data", "data").on("stock"))?;
        scene.expect_note("data", &old)?;
        stowage("hcloud", &format!("volume delete {replaced} --yes"))?;
        scene.kubectl("delete volumesnapshots --all --timeout 3m")?;
        cloud.expect_clearing_to_empty_the_project(scene)
    })
}

#[test]
fn xfs_grows_under_its_pod() -> Result<()> {
    alone(|scene| {
        let class = json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}});
        let cloud = Cloud::install(json!({"storageClasses": {CLASS: class}}))?;
        scene.start_with_claim("data", CLASS, "k0s")?;
        let note = scene.write_note("data")?;

        scene.expand("data", "12Gi")?;

        assert!(scene.data_mebibytes("data")? > 11 * 1024);
        scene.expect_note("data", &note)?;
        cloud.expect_clearing_to_empty_the_project(scene)
    })
}

#[test]
fn a_volume_of_upstream_2_0_0_is_used_and_a_node_in_another_region_still_serves() -> Result<()> {
    alone(|scene| {
        kubectl(&format!("label node stock {REGION}=eu-central --overwrite"))?;
        let cloud = Cloud::install(json!({}))?;
        let (name, note) = (unique("pvc"), unique("old"));
        let wish = json!({"name": name, "release": "2.0.0", "filesystem": "ext4", "files": {"note": note}});
        let old: Value = LAB.call(&["hcloud", "ask", "volumes", &wish.to_string()])?.parse()?;
        let in_region = json!({"key": REGION, "operator": "In", "values": [old["topology"][REGION]]});
        scene.apply(&json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER}},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "10Gi"},
                "csi": {"driver": DRIVER, "fsType": "ext4", "volumeHandle": old["id"].to_string()},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_region]}]}},
                "persistentVolumeReclaimPolicy": "Delete",
                "storageClassName": CLASS,
            },
        }))?;

        scene.claim(Claim::new("old", CLASS).with("volumeName", json!(name)))?;
        scene.start(Pod::new("old", "old").on("k0s"))?;
        scene.start_with_claim("new", CLASS, "stock")?;

        scene.expect_note("old", &note)?;
        scene.write_note("new")?;
        assert_eq!(
            list("nodes --selector kubernetes.io/hostname=stock")?[0]["metadata"]["labels"][REGION],
            "eu-central"
        );
        cloud.expect_clearing_to_empty_the_project(scene)
    })
}
