//! Finding the drivers, and what they find out about their orchestrator and their peers.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::process::Signal;

use super::{Report, checkup, doctor, shared_folder, start_kubelet};
use crate::commands::{Outcome, stowage};
use crate::harness::*;
use crate::peers::cluster::{ADDRESSES, SECRET, controller, member, three};

/// A driver that sees no other process, in a mount namespace that `script` has prepared. `$0` is `folder`.
fn in_container(driver: DriverBuilder, script: &str, folder: &Path) -> DriverBuilder {
    let unshare =
        ["unshare", "--mount", "--propagation", "unchanged", "--pid", "--fork", "--kill-child", "--mount-proc"];
    driver.wrapper(unshare).wrapper(["sh", "-c", &format!(r#"{script} && exec "$@""#)]).wrapper([folder])
}

/// The socket of some other driver. It has been spoken to if it has a connection to accept.
fn strangers_socket(folder: &Path) -> Result<UnixListener> {
    fs::create_dir_all(folder)?;
    let listener = UnixListener::bind(folder.join("csi.sock"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

#[test]
fn a_driver_that_is_dead_or_stopped_fails_and_the_machine_is_still_checked() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        driver.probe()?;
        let socket = driver.socket().to_owned();
        let report = || Report::of(doctor(sandbox)?.env("CSI_ENDPOINT", &socket));

        driver.signal(Signal::STOP)?;
        report()?.expect("driver.answers", "failure", &["silent", "restart"]);

        driver.kill()?;
        let report = report()?;
        report.expect("driver.answers", "failure", &["no driver answers", "stowage serve"]);
        report.expect_ok(&["kernel.syscalls", "pool.mounted"]);
        Ok(())
    })
}

#[test]
fn from_a_kubernetes_host_the_driver_is_found_and_its_propagation_is_proven() -> Result<()> {
    sandbox(|sandbox| {
        let directory = shared_folder(sandbox, "kubelet")?;
        fs::create_dir(directory.join("pods"))?;
        let _kubelet = start_kubelet(sandbox, &["--root-dir".as_ref(), directory.as_ref()])?;
        let stranger = strangers_socket(&directory.join("plugins/disk.example.com"))?;
        let folder = directory.join("plugins/local.stowage.csi");
        let driver = sandbox.driver().flags(["--kubernetes", "--mode=node"]).env("STOWAGE_KUBELET_DIR", &directory);

        let shared_with_nobody = r#"mount --make-private "$0" && mount --make-shared "$0""#;
        for (script, status) in
            [("true", "ok"), (r#"mount --make-slave "$0""#, "failure"), (shared_with_nobody, "failure")]
        {
            let mut driver = in_container(driver.clone(), script, &directory).start()?;
            wait_until("the driver serves the kubelet", || Ok(directory.join("plugins_registry").exists()))?;
            driver.probe()?;
            let mounts = mounts_seen_by(driver.pid(), &directory)?;

            let report = Report::of(&mut doctor(sandbox)?)?;

            assert_eq!(
                report.expect("driver.answers", "ok", &["node-a"]).subject.as_deref(),
                folder.join("csi.sock").to_str()
            );
            assert_eq!(report.statuses("mounts.propagation"), [status], "{script}: {report:#?}");
            report.expect("kubelet.registration", "failure", &["has not registered", "its log"]);
            assert_eq!(
                (cmd!("ls", "-A", folder)?, mounts_seen_by(driver.pid(), &directory)?),
                ("csi.sock".into(), mounts)
            );
            driver.terminate()?;
            fs::remove_dir_all(directory.join("plugins_registry"))?;
        }
        assert!(stranger.accept().is_err());
        Ok(())
    })
}

#[test]
fn from_a_nomad_host_the_driver_is_found_and_its_propagation_is_proven() -> Result<()> {
    sandbox(|sandbox| {
        let csi = shared_folder(sandbox, "nomad")?.join("client/csi");
        let stranger = strangers_socket(&csi.join("plugins/other"))?;
        for folder in ["nomad/client/csi/plugins/5f1d", "nomad/client/csi/monolith/local", "task/csi", "task/staging"] {
            sandbox.folder(folder)?;
        }
        sandbox.disk("host", "ext4", 64 * MIB)?;
        let driver = sandbox.driver().pool(sandbox.path("host/pool")).socket(csi.join("plugins/5f1d/csi.sock"));
        let driver = driver.env("NOMAD_ALLOC_DIR", "/alloc").env("NOMAD_ALLOC_ID", "5f1d");
        let mounts = r#"cd "$0" && mount --bind nomad/client/csi/plugins/5f1d task/csi"#;
        let staging = "mount --bind nomad/client/csi/monolith/local task/staging";

        for (script, status, fragment) in [
            (format!("{mounts} && {staging}"), "ok", "task/staging"),
            (format!("{mounts} && {staging} --make-private"), "failure", "--make-rshared"),
            (mounts.to_owned(), "failure", "csi_plugin"),
        ] {
            let mut driver = in_container(driver.clone(), &script, sandbox.root()).start()?;
            driver.probe()?;

            let report = Report::of(doctor(sandbox)?.env_remove("STOWAGE_POOL").args(["--backend", "linstor"]))?;

            report.expect("mounts.propagation", status, &[fragment]);
            assert!(is_bare(&csi.join("monolith/local"))?);
            driver.terminate()?;
        }
        assert!(stranger.accept().is_err());
        Ok(())
    })
}

#[test]
fn a_controller_names_a_dead_peer_and_one_that_is_forgotten_but_up_and_skips_the_nodes_checks() -> Result<()> {
    sandbox(|sandbox| {
        let [_a, _b, mut c] = three(sandbox)?;
        let controller = controller(sandbox)?.wrapper(["setpriv", "--bounding-set", "-all"]).start()?;
        let report = checkup(sandbox, &controller)?;
        report.expect("peers.answer", "ok", &[": 3"]);
        report.expect_ok(&["peers.forgotten"]);
        assert!(report.items.iter().all(|one| one.fix.is_none() || one.node.is_some()), "{report:#?}");
        assert_eq!(report.failures(), [""; 0]);
        report.expect("process.privileges", "skipped", &["controller"]);

        c.kill()?;
        let report = checkup(sandbox, &controller)?;
        let dead = report.expect("peers.answer", "failure", &["cannot be reached", "stowage node forget"]);
        assert_eq!(dead.subject.as_deref(), Some("node-c"));
        assert_eq!(report.failures(), ["peers.answer"], "each node has said it again");
        assert!(!format!("{report:?}").contains(SECRET));

        stowage(&controller, ["node", "forget", "node-c", "--yes"]).text()?;
        assert_eq!(checkup(sandbox, &controller)?.failures(), [""; 0]);

        c.restart()?;
        wait_until("the node is heard again", || Ok(!checkup(sandbox, &controller)?.failures().is_empty()))?;
        checkup(sandbox, &controller)?.expect("peers.forgotten", "failure", &["stowage node forget node-c --undo"]);
        Ok(())
    })
}

#[test]
fn a_controller_has_every_node_checked_and_names_those_with_a_fault() -> Result<()> {
    sandbox(|sandbox| {
        let ours = Repository::with_cheap_key(sandbox)?;
        let node =
            |name, address| Result::<_>::Ok(member(sandbox, name)?.flags(["--mode=node", "--peer-listen", address]));
        let sound = ours.on(node("node-a", ADDRESSES[0])?).start()?;
        let damaged = ours.on(node("node-b", ADDRESSES[1])?).start()?;
        let _unset = node("node-c", ADDRESSES[2])?.start()?;
        let controller = ours.on(controller(sandbox)?).start()?;
        fs::remove_file(
            damaged.image(&controller.create_with(NewVolume::new("data", Kind::Ext4).requisite(&["node-b"]))?),
        )?;

        let report = checkup(sandbox, &controller)?;

        let failures = report.items.iter().filter(|one| one.status == "failure");
        let failures: Vec<_> = failures.map(|one| (one.node.as_deref(), one.id.as_str())).collect();
        assert_eq!(failures, [(Some("node-b"), "pool.damage"), (Some("node-c"), "backup.repository")]);
        let pools = report.items.iter().filter(|one| one.id == "pool.mounted" && one.status == "ok");
        assert_eq!(pools.filter_map(|one| one.node.as_deref()).collect::<Vec<_>>(), ["node-a", "node-b", "node-c"]);
        let text = doctor(sandbox)?.env_remove("STOWAGE_POOL").arg("--endpoint").arg(controller.socket()).output()?;
        let text = String::from_utf8(text.stdout)?;
        assert!(text.split("\n\n").any(|it| it.starts_with("Node node-b: ") && it.contains("pool.damage")), "{text}");

        for (driver, flags) in [(&controller, &["--this-node"][..]), (&sound, &[])] {
            let mut command = doctor(sandbox)?;
            let report =
                Report::of(command.env_remove("STOWAGE_POOL").arg("--endpoint").arg(driver.socket()).args(flags))?;
            assert!(report.items.iter().all(|one| one.node.is_none()), "{report:#?}");
        }
        Ok(())
    })
}
