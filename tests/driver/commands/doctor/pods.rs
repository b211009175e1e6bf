//! Pods of another driver, in a kubelet's directory that the test lays out. The cluster suite has real ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::{Report, doctor, shared_folder, start_kubelet};
use crate::harness::*;

const DRIVER: &str = "disk.example.com";

struct Pod {
    name: &'static str,
    folder: PathBuf,
    target: PathBuf,
}

fn write_record(mount_point: &Path, handle: &str, mode: &str) -> Result<()> {
    fs::create_dir_all(mount_point)?;
    let record = json!({"driverName": DRIVER, "volumeHandle": handle, "volumeLifecycleMode": mode});
    Ok(fs::write(mount_point.with_file_name("vol_data.json"), record.to_string())?)
}

fn mount_volume(point: &Path) -> Result<()> {
    cmd!("mount", "-t", "tmpfs", "volume", point).map(drop)
}

impl Pod {
    /// As the kubelet leaves it just before it calls the driver.
    fn new(sandbox: &Sandbox, name: &'static str) -> Result<Self> {
        let folder = sandbox.folder(format!("kubelet/pods/uid-of-{name}"))?;
        let target = folder.join(format!("volumes/kubernetes.io~csi/pvc-{name}/mount"));
        write_record(&target, name, "Persistent")?;
        sandbox.folder(format!("logs/shop_{name}_uid-of-{name}"))?;
        Ok(Self { name, folder, target })
    }

    /// Starts a container, which gets whatever is at the target and writes a mebibyte there.
    fn start(&self, sandbox: &Sandbox) -> Result<Process> {
        let root = sandbox.folder(format!("container-{}", self.name))?;
        let script = r#"mkdir -p "$1/containers/main" data && touch "$1/containers/main/1" termination-log
                        mount --bind "$1/containers/main/1" termination-log && mount --bind "$2" data
                        head -c 1M /dev/zero >data/file && touch ready && exec sleep infinity"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", script, "sh"]).args([&self.folder, &self.target]).current_dir(&root);
        let container = Process::spawn(&mut command)?;
        wait_until("the container runs", || Ok(root.join("ready").exists()))?;
        Ok(container)
    }
}

fn examine(sandbox: &Sandbox, flags: &[&Path]) -> Result<Report> {
    let mut command = doctor(sandbox)?;
    if !Path::new("/var/log/pods").exists() {
        std::os::unix::fs::symlink(sandbox.folder("logs")?, "/var/log/pods")?;
    }
    Report::of(command.args(flags))
}

#[test]
fn mounted_starting_finished_and_ephemeral_volumes_raise_no_alarm() -> Result<()> {
    sandbox(|sandbox| {
        shared_folder(sandbox, "kubelet")?;
        // As with MicroK8s, only the mounts show the directory.
        let _kubelet = start_kubelet(sandbox, &[])?;
        let pod = |name| Pod::new(sandbox, name);
        let (healthy, self_bound, finished) = (pod("healthy")?, pod("self-bound")?, pod("finished")?);
        pod("starting")?;
        cmd!("mount", "--bind", self_bound.target, self_bound.target)?;
        mount_volume(&finished.target)?;
        drop(finished.start(sandbox)?);
        cmd!("umount", finished.target)?;
        mount_volume(&healthy.target)?;
        let _containers = [healthy.start(sandbox)?, self_bound.start(sandbox)?];

        let report = examine(sandbox, &[])?;

        report.expect("pods.mounts", "ok", &["2 mounted, 2 of pods that are starting or finished"]);
        report.expect_ok(&["kubelet.directory", "mounts.propagation", "leaks.kubelet_mounts"]);

        let ephemeral = pod("ephemeral")?;
        write_record(&ephemeral.target, "inline", "Ephemeral")?;
        let _container = ephemeral.start(sandbox)?;
        assert_eq!(examine(sandbox, &[])?.statuses("pods.mounts"), ["skipped"]);
        Ok(())
    })
}

#[test]
fn a_pod_on_a_bare_folder_is_named_with_its_volume_its_driver_and_what_it_has_written() -> Result<()> {
    sandbox(|sandbox| {
        let directory = shared_folder(sandbox, "kubelet")?;
        let _kubelet = start_kubelet(sandbox, &[format!("--root-dir={}", directory.display()).as_ref()])?;
        let pod = |name| Pod::new(sandbox, name);
        let (bare, covered, lost, crashed) = (pod("bare")?, pod("covered")?, pod("lost")?, pod("crashed")?);
        mount_volume(&lost.target)?;
        fs::write(directory.join("pods/stray-file"), "")?;
        let _containers = [bare.start(sandbox)?, covered.start(sandbox)?, lost.start(sandbox)?];
        mount_volume(&covered.target)?;
        cmd!("umount", lost.target)?;
        drop(crashed.start(sandbox)?);
        fs::remove_dir(sandbox.path("logs/shop_crashed_uid-of-crashed"))?;
        let hosts = "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\nfe00::2\tip6-allrouters\n10.0.0.7\tdb-0\n";
        fs::write(crashed.folder.join("etc-hosts"), hosts)?;

        let report = examine(sandbox, &[])?;

        assert_eq!(report.failures(), ["pods.mounts"; 4]);
        let expect = |fragments: &[&str]| report.expect("pods.mounts", "failure", fragments);
        let finding =
            expect(&["pod shop/bare writes", "pvc-bare", DRIVER, "1.0 MiB", "kubectl delete pod -n shop bare"]);
        assert_eq!(finding.subject.as_deref(), bare.target.to_str());
        expect(&["pod shop/covered writes", "started before", "1.0 MiB"]);
        expect(&["pod shop/lost runs", "the next container", "0 B"]);
        expect(&["pod db-0 (uid uid-of-crashed) has files", "1.0 MiB"]);
        Ok(())
    })
}

#[test]
fn with_no_kubelet_in_sight_an_empty_folder_is_not_called_ok() -> Result<()> {
    sandbox(|sandbox| {
        let directory = sandbox.folder("kubelet")?;
        let given = ["--kubelet-dir".as_ref(), directory.as_path()];
        examine(sandbox, &given)?.expect("kubelet.directory", "failure", &["has no pods", "--root-dir"]);
        let pod = Pod::new(sandbox, "unseen")?;
        fs::create_dir_all(pod.folder.join("containers/main"))?;

        let report = examine(sandbox, &given)?;

        assert_eq!(report.statuses("pods.mounts"), ["warning"]);
        report.expect("pods.mounts", "warning", &["cannot tell", "shop/unseen", "hostPID"]);
        report.expect("mounts.propagation", "failure", &["not shared", "mount --make-rshared"]);
        Ok(())
    })
}

#[test]
fn mounts_that_the_kubelet_will_not_take_away_are_listed() -> Result<()> {
    sandbox(|sandbox| {
        let directory = shared_folder(sandbox, "kubelet")?;
        let (stacked, orphan) = (Pod::new(sandbox, "stacked")?, Pod::new(sandbox, "orphan")?);
        let staging = |handle| directory.join(format!("plugins/kubernetes.io/csi/{DRIVER}/{handle}/globalmount"));
        for handle in ["stacked", "unused"] {
            write_record(&staging(handle), handle, "")?;
            mount_volume(&staging(handle))?;
        }
        [&stacked, &stacked, &stacked, &orphan].into_iter().try_for_each(|pod| mount_volume(&pod.target))?;
        fs::remove_file(orphan.target.with_file_name("vol_data.json"))?;

        let report = examine(sandbox, &["--kubelet-dir".as_ref(), &directory])?;

        assert_eq!(report.statuses("leaks.kubelet_mounts"), ["warning"; 3]);
        for fragments in [["pvc-stacked", "3 times"], ["pvc-orphan", "no vol_data.json"], ["volume unused", "umount"]] {
            report.expect("leaks.kubelet_mounts", "warning", &fragments);
        }
        Ok(())
    })
}
