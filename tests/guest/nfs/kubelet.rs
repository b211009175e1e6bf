//! A node pod, which mounts in its kubelet's namespace and loses its own with each restart. The kubelet is only a process
//! of that name.

use std::fs;

use super::site::{Backend, Site, for_many};
use crate::harness::*;

const POD: &str = "5f1d6c0e-7a42-4b0c-9d55-0c1b6f3e8a27";

#[test]
fn mounts_and_exports_outlast_the_namespaces_of_a_node_pod() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Local)?;
        let mut kubelets = Vec::new();
        for (index, host) in site.hosts.iter().enumerate().take(2) {
            let (node, uid) = (&mut site.nodes[index], format!("{POD}{index}"));
            let volume = node.kubelet().join(format!("pods/{uid}/volumes/kubernetes.io~empty-dir/run"));
            host.shell(&format!("mount --mkdir -t tmpfs run {}", volume.display()))?;
            let script = "printf kubelet >/proc/self/comm; sleep 1000000; true";
            kubelets.push(Process::spawn(host.command().args(["sh", "-c", script]))?);
            // A node pod obeys only a controller once it has a key for one, and reads no contents before.
            let pod = node
                .settings()
                .wrapper(["unshare", "--mount", "--propagation=slave"])
                .flags(["--kubernetes"])
                .env("STOWAGE_POD_UID", uid);
            node.kill()?;
            *node = ready(pod.env("STOWAGE_CONTROLLER_KEY_FILE", sandbox.path("controller-key")))?;
        }
        fs::write(sandbox.path("controller-secret"), "what only the controller has")?;
        let controller = site.controller.take().context("no controller")?.settings();
        let controller = ready(controller.env("STOWAGE_CONTROLLER_SECRET_FILE", sandbox.path("controller-secret")))?;
        let log = controller.log()?;
        let key =
            log.split_once("keys=\"").and_then(|(_, rest)| rest.split('"').next()).context("no key in the log")?;
        fs::write(sandbox.path("controller-key"), key)?;
        site.controller = Some(controller);
        let volume = site.controller().create_with(for_many("data", Kind::Ext4).requisite(&["node-a"]))?;
        let target = site.mount(1, &volume)?;
        write_payload(&target, "before")?;

        (0..2).try_for_each(|index| site.replace_pod(index))?;

        write_payload(&target, "after")?;
        expect_payload(&site.mount(0, &volume)?, "after")?;
        site.controller().snapshot("copy", &volume)?;
        (0..2).try_for_each(|index| site.unmount(index, &volume))?;
        site.controller().delete(&volume)?;
        sandbox.expect_loop_devices(0)
    })
}
