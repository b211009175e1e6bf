//! The manual's examples for Kubernetes, read from its pages. Only the names of nodes, folders and tags are replaced.

use std::fs;

use tempfile::TempDir;

use super::harness::*;
use crate::examples::{Place, script};
use crate::lab::IMAGE;

const POD: &str = "db-0";
const CLAIM: &str = "data-db-0";

/// The lab's hosts run no sshd.
const SSH: &str = r#"ssh() { tests/lab/kubernetes --inside command_on "${1#root@}" "${@:2}"; }"#;

/// A new user, who has installed stowage as the manual says.
struct Reader {
    home: TempDir,
    /// The manual's words, and the lab's.
    names: Vec<(&'static str, String)>,
    shop: Scene,
}

impl Reader {
    fn shell(&self, script: &str) -> Result<String> {
        let script = self.names.iter().fold(script.to_owned(), |script, (word, name)| script.replace(word, name));
        let script = format!("HOME={}; PATH=~/.local/bin:$PATH; {SSH}\n{script}", self.home.path().display());
        LAB.call(&["run", "timeout", "10m", "bash", "-eo", "pipefail", "-c", &script])
    }

    fn follow(&self, link: &str) -> Result<String> {
        self.shell(&script(link, Place::Kubernetes)?).context(link.to_owned())
    }

    /// Adds the node `worker-3`, and has the first claim made there.
    fn start_on_a_guest(&mut self) -> Result<Guest> {
        let guest = Guest::join(None)?;
        self.names.push(("worker-3", guest.0.clone()));
        tag(&guest.0, "lab.test/workload:1", "busybox:1.37")?;
        release::await_plugin_on(&guest.0)?;
        kubectl(&format!("cordon {}", NODES.join(" ")))?;
        let outcome = self.follow("kubernetes.md#a-first-claim");
        kubectl(&format!("uncordon {}", NODES.join(" ")))?;
        outcome.map(|_| guest)
    }

    /// Waits until the database runs, and returns its node.
    fn expect_database(&self, note: &str) -> Result<String> {
        eventually(|| self.shop.expect_note(POD, note))?;
        self.shop.field(&format!("pod/{POD}"), ".spec.nodeName")
    }

    fn expect_claim(&self, claim: &str, note: &str) -> Result<()> {
        self.shop.start(Pod::new("reader", claim))?;
        self.shop.expect_note("reader", note)?;
        self.shop.kubectl("delete pod reader").map(drop)
    }

    fn scale(&self, replicas: u32) -> Result<()> {
        self.shop.kubectl(&format!("scale statefulset db --replicas {replicas}")).map(drop)
    }
}

fn tag(node: &str, image: &str, name: &str) -> Result<()> {
    LAB.shell(node, &format!("ctr --namespace k8s.io images tag --force {image} docker.io/library/{name}")).map(drop)
}

fn as_a_new_user(scenario: impl FnOnce(&mut Reader) -> Result<()>) -> Result<()> {
    alone(|_| {
        kubectl("delete namespace shop --ignore-not-found --timeout 3m")?;
        release::uninstall()?;
        NODES.iter().try_for_each(|node| tag(node, "lab.test/workload:1", "busybox:1.37"))?;
        let names = vec![("worker-1", "stock".into())];
        let mut reader = Reader { home: tempfile::tempdir()?, names, shop: Scene { namespace: "shop".into() } };

        let status = reader.follow("kubernetes.md#install")?;
        ensure!(NODES.iter().all(|node| status.contains(node)), "{status}");
        scenario(&mut reader)?;

        reader.shop.clear()?;
        reader.follow("upgrade.md#uninstall")?;
        release::await_no_pods()
    })
}

fn run_without_root(reader: &Reader) -> Result<()> {
    reader.follow("claims.md#run-as-a-user-other-than-root")?;
    // Root made the file, and user 999 has added the second line.
    await_text("0:999 2", || reader.shop.shell(POD, "echo $(stat -c %u:%g /data/starts) $(wc -l </data/starts)"))?;

    reader.follow("claims.md#add-a-class")?;
    reader.shop.start_with_claim("owned", "database", "k0s")?;
    assert_eq!(reader.shop.shell("owned", "echo $(stat -c %u:%a /data) $(stat -fc %T /data)")?, "999:700 xfs");
    kubectl("delete storageclass database").map(drop)
}

fn snapshot_and_restore(reader: &Reader) -> Result<String> {
    LAB.call(&["snapshots"])?;
    reader.follow("snapshots.md#prepare-kubernetes")?;
    let note = reader.shop.write_note(POD)?;
    reader.follow("snapshots.md#take-a-snapshot")?;
    reader.shop.write_note(POD)?;

    reader.follow("snapshots.md#restore-in-place")?;
    reader.expect_database(&note)?;
    reader.follow("snapshots.md#restore-or-clone-into-a-new-volume")?;
    reader.expect_claim("restored", &note)?;

    reader.follow("snapshots.md#delete-a-snapshot")?;
    eventually(|| {
        let left = reader.shell("kubectl stowage snapshot list --output json | jq -c .items")?;
        ensure!(left == "[]", "left over: {left}");
        Ok(note.clone())
    })
}

/// The lab has one cluster, which stands for both.
fn export_and_import(reader: &mut Reader, note: &str) -> Result<()> {
    reader.names.extend([("--context old", "--context lab".into()), ("--context new", "--context lab".into())]);
    reader.names.push(("data.tar", "~/data.tar".into()));
    reader.follow("export.md#export-a-claim")?;
    reader.follow("export.md#move-to-another-cluster")?;
    reader.expect_claim("db-moved", note)
}

/// The lab lets no mounted ext4 grow, so the pod is stopped meanwhile.
fn grow(reader: &Reader) -> Result<()> {
    let volume = reader.shop.volume(CLAIM)?;
    reader.scale(0)?;
    eventually(|| (volume.loop_devices()? == 0).then_some(()).context("the volume is still staged"))?;
    reader.follow("claims.md#grow-a-claim")?;
    await_text("FileSystemResizePending", || reader.shop.field(&format!("pvc/{CLAIM}"), ".status.conditions"))?;
    reader.scale(1)?;
    reader.shop.await_size(CLAIM, "2Gi")
}

fn upgrade_and_roll_back(reader: &mut Reader) -> Result<()> {
    NODES.iter().try_for_each(|node| tag(node, &format!("docker.io/library/{IMAGE}"), "stowage:next"))?;
    reader.names.push(("=TAG", "=next".into()));
    let image = || Result::<Value>::Ok(release::plugin_on("k0s")?["spec"]["containers"][0]["image"].take());

    reader.follow("upgrade.md#kubernetes")?;
    assert_eq!(image()?, "stowage:next");
    reader.follow("upgrade.md#roll-back")?;
    assert_eq!(image()?, IMAGE);
    Ok(())
}

/// First gives the database a claim like one of local-path.
fn move_in(reader: &Reader) -> Result<()> {
    let (shop, name) = (&reader.shop, unique("old"));
    reader.scale(0)?;
    shop.kubectl(&format!("delete pvc {CLAIM}"))?;
    LAB.shell("stock", &format!("mkdir --mode 777 /opt/{name}; echo {name} >/opt/{name}/note"))?;
    shop.apply(&json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            "storageClassName": "local-path",
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": format!("/opt/{name}")},
        },
    }))?;
    shop.claim(Claim::new(CLAIM, "local-path").with("volumeName", json!(name)))?;

    reader.follow("moving-in.md#copy-a-claim")?;

    assert_eq!(reader.expect_database(&name)?, "stock");
    assert_eq!(shop.field(&format!("pvc/{CLAIM}"), ".spec.storageClassName")?, "stowage-local");
    kubectl(&format!("delete persistentvolume {name}")).map(drop)
}

#[test]
fn claims_snapshots_and_upgrades_work_as_written() -> Result<()> {
    ensure!(script("README.md#install", Place::Kubernetes)? == script("kubernetes.md#install", Place::Kubernetes)?);
    as_a_new_user(|reader| {
        reader.follow("kubernetes.md#a-first-claim")?;
        run_without_root(reader)?;
        upgrade_and_roll_back(reader)?;
        let note = snapshot_and_restore(reader)?;
        export_and_import(reader, &note)?;
        grow(reader)?;
        reader.expect_database(&note)?;
        move_in(reader)?;

        let volume = reader.shop.volume(CLAIM)?;
        reader.follow("claims.md#delete-a-claim")?;
        volume.await_gone()
    })
}

#[test]
fn a_node_is_drained_retired_and_forgotten_as_written() -> Result<()> {
    as_a_new_user(|reader| {
        // The lab's /srv is no network filesystem, so stowage must be told to use it.
        let pool = release::SHARED_POOL;
        LAB.shell("stock", &format!("mkdir -p {pool}; cd {pool}; test -e pool.json || touch start-afresh"))?;
        let guest = reader.start_on_a_guest()?;
        reader.follow("kubernetes.md#shared-volumes")?;
        reader.shop.start(Pod::new("web", "uploads").on("k0s"))?;
        let note = reader.shop.write_note(POD)?;

        reader.follow("moving.md#drain-a-node")?;
        await_text("Unschedulable", || reader.shop.field(&format!("pod/{POD}"), ".status.conditions"))?;
        reader.follow("moving.md#end-a-drain")?;
        assert_eq!(reader.expect_database(&note)?, guest.0);

        reader.follow("moving.md#retire-a-node")?;
        let node = reader.expect_database(&note)?;
        assert_ne!(node, guest.0);
        let target = if node == "k0s" { "microk8s" } else { "k0s" };
        reader.names.push(("worker-2", target.into()));
        reader.follow("moving.md#move-a-volume")?;
        assert_eq!(reader.expect_database(&note)?, target);

        LAB.call(&["destroy", &guest.0])?;
        reader.follow("shared.md#when-a-node-stops")?;
        let listed =
            |reader: &Reader| reader.shell("kubectl stowage --backend local node list | grep worker-3 || true");
        reader.follow("lost-node.md#forget")?;
        assert!(listed(reader)?.contains("forgotten"));
        reader.follow("lost-node.md#if-the-node-returns")?;
        assert!(!listed(reader)?.contains("forgotten"));
        reader.shell("kubectl stowage --backend local node forget worker-3 --yes").map(drop)
    })
}

fn back_up_and_restore(reader: &Reader) -> Result<String> {
    let (shop, note) = (&reader.shop, reader.shop.write_note(POD)?);
    reader.follow("backup.md#back-up-now")?;
    shop.write_note(POD)?;

    reader.follow("backup.md#get-single-files")?;
    assert_eq!(fs::read_to_string(reader.home.path().join("starts"))?.trim(), shop.shell(POD, "cat /data/starts")?);
    reader.follow("backup.md#restore")?;
    reader.expect_claim("db-again", &note)?;
    let copy = shop.volume("db-again")?;
    shop.kubectl("delete pvc db-again")?;
    copy.await_gone()?;
    reader.follow("backup.md#restore-in-place")?;
    reader.expect_database(&note)?;

    reader.follow("backup.md#schedules-and-retention")?;
    reader.follow("backup.md#snapshots-that-are-backups")?;
    await_text("true", || shop.field("volumesnapshot/before-upgrade", ".status.readyToUse"))?;
    shop.kubectl("delete volumesnapshot before-upgrade")?;
    reader.follow("backup.md#check-the-repository")?;
    Ok(note)
}

fn rebuild(reader: &Reader, note: &str) -> Result<()> {
    let shop = &reader.shop;
    shop.clear()?;
    reader.follow("rebuilding.md#from-backups")?;
    reader.expect_claim(CLAIM, note)?;

    let volume = shop.volume(CLAIM)?.name;
    kubectl(&format!(r#"patch pv {volume} --patch {{"spec":{{"persistentVolumeReclaimPolicy":"Retain"}}}}"#))?;
    shop.kubectl(&format!("delete pvc/{CLAIM} pv/{volume}"))?;
    reader.follow("rebuilding.md#from-the-pools")?;
    shop.claim(Claim::new(CLAIM, "stowage-local"))?;
    reader.expect_claim(CLAIM, note)
}

#[test]
fn backups_bring_back_a_file_a_volume_a_node_and_a_cluster_as_written() -> Result<()> {
    as_a_new_user(|reader| {
        let folder = unique("/srv/backups");
        LAB.shell("stock", &format!("mkdir {folder}"))?;
        reader.names.push(("/srv/backups", folder));
        LAB.call(&["snapshots"])?;
        kubectl("delete secret stowage-backup --namespace stowage --ignore-not-found")?;
        reader.follow("backup.md#turn-backups-on")?;
        let guest = reader.start_on_a_guest()?;
        let note = back_up_and_restore(reader)?;

        LAB.call(&["destroy", &guest.0])?;
        reader.follow("lost-node.md#recover")?;
        assert_ne!(reader.expect_database(&note)?, guest.0);
        drop(guest);
        rebuild(reader, &note)?;

        reader.follow("backup.md#delete-backups")?;
        assert!(!reader.shell("kubectl stowage backup list")?.contains(CLAIM));
        Ok(())
    })
}
