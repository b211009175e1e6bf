//! A volume in one node's pool.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, kill_process};

use super::site::{Backend, Site, for_many, servers};
use super::writers::{HeldLock, Writer};
use crate::harness::*;

fn on_first_node(site: &Site) -> Result<Volume> {
    Ok(site.controller().create_with(for_many("data", Kind::Ext4).requisite(&["node-a"]))?)
}

fn problem(node: &Driver, volume: &Volume, target: &Path) -> Result<Option<String>> {
    Ok(node.stats(volume, target)?.volume_condition.filter(|it| it.abnormal).map(|it| it.message))
}

#[test]
fn three_nodes_share_it_within_its_size_and_it_is_grown_and_copied_meanwhile() -> Result<()> {
    sandbox(|sandbox| {
        let site = Site::new(sandbox, Backend::Local)?;
        let (volume, controller) = (on_first_node(&site)?, site.controller());
        assert_eq!((&volume.created.accessible_topology, servers()?.len()), (&vec![], 0));

        let [a, b, c] = site.mount_everywhere(&volume)?;
        write_payload(&b, "data")?;
        [&a, &c].into_iter().try_for_each(|target| expect_payload(target, "data"))?;
        assert_eq!(site.nodes[1].mount(&volume)?, b);
        let reader = site.nodes[1].publish_read_only(&volume, "reader")?;
        assert_eq!(fs::write(reader.join("new"), "").map_err(|it| it.kind()), Err(ErrorKind::ReadOnlyFilesystem));
        site.nodes[1].unpublish(&volume, &reader)?;
        let too_much =
            File::create(a.join("large")).and_then(|mut it| it.write_all(&vec![1; 33 << 20]).and(it.sync_all()));
        assert_eq!(too_much.map_err(|it| it.kind()), Err(ErrorKind::StorageFull));
        fs::remove_file(a.join("large"))?;

        controller.expand(&volume, 64 * MIB)?;
        site.nodes[2].node_expand(&volume, &c, 64 * MIB)?;
        let total = site.nodes[1].stats(&volume, &b)?.usage[0].total;
        assert!((48 * MIB..64 * MIB).contains(&total), "{total}");
        let snapshot = controller.snapshot("copy", &volume)?;
        controller
            .delete(&volume)
            .assert_fails(Code::FailedPrecondition, "in use on node node-a and node-b and node-c");
        site.unmount_and_delete(&volume)?;

        // The node that has a volume reads it with no server.
        let readers = for_many("copy", Kind::Ext4).mode(Mode::MultiNodeReaderOnly).size(64 * MIB);
        let copy = controller.create_with(readers.restoring(&snapshot))?;
        expect_payload(&site.mount(0, &copy)?, "data")?;
        assert_eq!(servers()?.len(), 0);
        expect_payload(&site.mount(1, &copy)?, "data")?;
        site.unmount_and_delete(&copy)?;
        sandbox.expect_loop_devices(0)
    })
}

#[test]
fn writers_and_locks_ride_out_kills_of_drivers_and_of_the_server() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Local)?;
        let volume = on_first_node(&site)?;
        let targets = site.mount_everywhere(&volume)?;
        let (lock, writers) = (HeldLock::take(&targets[1])?, Writer::start_all(&targets)?);
        Writer::expect_progress(&writers)?;

        for index in [1, 0] {
            site.replace_pod(index)?;
            Writer::expect_progress(&writers)?;
        }
        // Neither a node that keeps its address nor a server that has died needs a controller.
        site.controller.take();
        assert!(site.nodes[0].terminate()?.success());
        site.nodes[0].restart()?;
        wait_until("it serves again", || Ok(servers()?.len() == 1))?;
        kill_process(Pid::from_raw(servers()?[0]).context("no server")?, Signal::KILL)?;
        Writer::expect_progress(&writers)?;

        lock.expect_kept(&targets[2])?;
        Writer::finish(writers, None, &targets[2])?;
        (0..3).try_for_each(|index| site.unmount(index, &volume))?;
        sandbox.expect_loop_devices(0)
    })
}

#[test]
fn the_network_sees_neither_a_port_nor_plaintext_and_the_peer_secret_alone_opens_nothing() -> Result<()> {
    const PLAINTEXT: &str = "nobody may read this";
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Local)?;
        let volume = on_first_node(&site)?;
        let target = site.mount(1, &volume)?;
        for host in &site.hosts {
            let listening = host.shell("cat /proc/net/tcp /proc/net/tcp6 | awk '$4 == \"0A\" { print $2 }'")?;
            assert!(listening.lines().all(|address| address.ends_with(":2652")), "more than 9810: {listening}");
        }
        let all = Some(rustix::net::eth::ALL);
        let mut tap =
            File::from(rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::NONBLOCK, all)?);
        let mut is_on_the_wire = || {
            let mut seen = Vec::new();
            tap.read_to_end(&mut seen).expect_err("a tap has no end");
            seen.windows(PLAINTEXT.len()).any(|window| window == PLAINTEXT.as_bytes())
        };

        fs::write(target.join("file"), PLAINTEXT)?;
        assert!(!is_on_the_wire());
        std::net::UdpSocket::bind("0.0.0.0:0")?.send_to(PLAINTEXT.as_bytes(), "192.0.2.2:9")?;
        wait_until("the tap shows what is there", || Ok(is_on_the_wire()))?;

        site.controller.take();
        site.nodes[1].kill()?;
        let forge = r#"sed -i 's/"ticket":"/&0/' "$0"/node-b/run/nfs/*/uplinks/*/record.json"#;
        cmd!("sh", "-c", forge, sandbox.root())?;
        site.nodes[1].restart()?;
        let is_refused = |problem: String| problem.contains("not to the node that asks");
        wait_until("it is refused", || Ok(problem(&site.nodes[1], &volume, &target)?.is_some_and(is_refused)))?;
        site.unmount(1, &volume)
    })
}

#[test]
fn with_the_server_gone_a_volume_is_unpublished_and_a_node_shuts_down() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Local)?;
        let volume = on_first_node(&site)?;
        let targets = [site.mount(1, &volume)?, site.mount(2, &volume)?];
        site.hosts[2].shell("mount -t tmpfs run /run; echo 'System is going down.' >/run/nologin")?;
        let files = [File::create(targets[0].join("b"))?, File::create(targets[1].join("c"))?];
        site.power_off(0)?;
        let [b, c] =
            files.map(|mut file| std::thread::spawn(move || file.write_all(b"late").and_then(|()| file.sync_all())));
        wait_until("the node says so", || Ok(problem(&site.nodes[1], &volume, &targets[0])?.is_some()))?;
        assert!(!b.is_finished() && !c.is_finished(), "a write did not wait for its server");

        site.unmount(1, &volume)?;
        assert!(site.nodes[2].terminate()?.success());

        for writer in [b, c] {
            wait_until("the writer is freed", || Ok(writer.is_finished()))?;
            writer.join().expect("no panic").expect_err("a write that no server has confirmed");
        }
        assert!(sandbox.mounts()?.iter().all(|mount| mount.filesystem != "nfs4"));
        rustix::fs::sync();
        Ok(())
    })
}

#[test]
fn it_moves_once_its_last_client_has_left_and_is_served_from_its_new_node() -> Result<()> {
    sandbox(|sandbox| {
        let site = Site::new(sandbox, Backend::Local)?;
        let mut volume = on_first_node(&site)?;
        write_payload(&site.mount(1, &volume)?, "data")?;
        let mut command = std::process::Command::new(STOWAGE);
        command.args(["volume", "move", "data", "--to", "node-c"]).env("STOWAGE_ENDPOINT", site.controller().socket());
        let mut moving = Process::spawn(&mut command)?;
        wait_until("the move waits", || Ok(site.controller().log()?.contains("phase=Stopping")))?;

        site.unmount(1, &volume)?;

        assert!(moving.wait()?.success());
        volume.id = format!("{}@node-c", volume.key());
        expect_payload(&site.mount(1, &volume)?, "data")?;
        site.unmount_and_delete(&volume)
    })
}

#[test]
fn an_encrypted_volume_is_served_with_the_secret_of_another_nodes_mount() -> Result<()> {
    const SECRET: &str = "a passphrase that only node-b is given";
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Backend::Local)?;
        let wish = for_many("data", Kind::Ext4).requisite(&["node-a"]).parameter("encrypted", "true");
        let (volume, node) = (site.controller().create_with(wish)?, &site.nodes[1]);
        node.stage(&volume).assert_fails(Code::FailedPrecondition, "");

        let secrets = [("encryption-passphrase".into(), SECRET.into())].into();
        node.call(proto::NodeStageVolumeRequest { secrets, ..node.stage_request(&volume) })?;

        let target = node.publish(&volume, "pod")?;
        write_payload(&target, "data")?;
        // As a reboot would, this leaves the server to ask for the secret again.
        site.nodes[0].kill()?;
        wait_until("the server ends", || Ok(servers()?.is_empty()))?;
        site.hosts[0].shell("umount $(awk '/exports/ { print $2 }' /proc/mounts); dmsetup remove_all")?;
        site.nodes[0].restart()?;
        write_payload(&target, "more")?;
        let search = r#"cat "$0"/*/driver.log "$0"/*/run/nfs/*/*/*/record.json | grep -cF "$1" || true"#;
        assert_eq!(cmd!("sh", "-c", search, sandbox.root(), SECRET)?, "0");
        site.unmount_and_delete(&volume)
    })
}

#[test]
fn csi_sanity_passes_with_a_multi_node_capability() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        csi_sanity_for_many_nodes(&driver, &driver)?;
        assert!(driver.log()?.contains("serving a volume over NFS") && servers()?.is_empty());
        driver.expect_nothing_attached(sandbox)
    })
}
