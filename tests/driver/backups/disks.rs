//! Backups of `hcloud` and `linstor` volumes, with the controller and the nodes apart, as the chart runs them.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::{back_up, in_background, listed, restored, stored_files, typed};
use crate::commands::Outcome;
use crate::commands::transfer::volume_of;
use crate::harness::proto::*;
use crate::harness::{Volume, *};
use crate::hcloud::cloud::{self, Cloud, FIRST, SECOND, TOKEN, in_cloud};
use crate::linstor::cluster::{self, Cluster, in_cluster};

const PEERS: [&str; 2] = ["127.0.0.11:9810", "127.0.0.12:9810"];

enum Backend<'a> {
    Hcloud(&'a Cloud<'a>),
    Linstor(&'a Cluster<'a>),
}

struct Site<'a> {
    sandbox: &'a Sandbox,
    backend: Backend<'a>,
    repository: Repository,
    controller: Driver,
    nodes: [Driver; 2],
}

/// Turns `fn name(Site) -> Result<()>` into a test for each backend.
macro_rules! test_on_both {
    ($name:ident) => {
        mod $name {
            use super::*;

            #[test]
            fn hcloud() -> Result<()> {
                in_cloud(|cloud| super::$name(Site::hcloud(cloud)?))
            }

            #[test]
            fn linstor() -> Result<()> {
                in_cluster(|cluster| super::$name(Site::linstor(cluster, ["n1", "n2"])?))
            }
        }
    };
}

impl<'a> Site<'a> {
    fn hcloud(cloud: &'a Cloud<'a>) -> Result<Self> {
        let process =
            |name, server, mode| cloud.process(name, server, &format!(r#""$0" serve --backend hcloud --mode {mode}"#));
        let controller = process("controller", FIRST, "controller")?.env("HCLOUD_TOKEN", TOKEN);
        let nodes = [process("first", FIRST, "node")?, process("second", SECOND, "node")?];
        Self::start(cloud.sandbox, Backend::Hcloud(cloud), controller, nodes)
    }

    fn linstor(cluster: &'a Cluster<'a>, nodes: [&str; 2]) -> Result<Self> {
        let process = |name, mode| {
            cluster.process(name, &format!(r#""$0" serve --backend linstor --node-id {name} --mode {mode}"#))
        };
        let (controller, nodes) = (process("controller", "controller"), nodes.map(|name| process(name, "node")));
        Self::start(cluster.sandbox, Backend::Linstor(cluster), controller, nodes)
    }

    fn start(
        sandbox: &'a Sandbox,
        backend: Backend<'a>,
        controller: DriverBuilder,
        [first, second]: [DriverBuilder; 2],
    ) -> Result<Self> {
        let (repository, secret) = (Repository::with_cheap_key(sandbox)?, sandbox.path("peer.secret"));
        fs::write(&secret, "the secret that the peers share")?;
        let start = |settings, name, value: &str| {
            ready(repository.on(settings).env("STOWAGE_PEER_SECRET_FILE", &secret).env(name, value))
        };
        let nodes = [start(first, "STOWAGE_PEER_LISTEN", PEERS[0])?, start(second, "STOWAGE_PEER_LISTEN", PEERS[1])?];
        let controller = start(controller, "STOWAGE_PEERS", &PEERS.join(","))?;
        Ok(Self { sandbox, backend, repository, controller, nodes })
    }

    fn wish(&self, name: &str, kind: Kind) -> NewVolume {
        match self.backend {
            Backend::Hcloud(_) => cloud::wish(name, kind),
            Backend::Linstor(_) => cluster::wish(name, kind).size(64 * MIB),
        }
    }

    fn node_id(&self, node: usize) -> Reply<String> {
        Ok(self.nodes[node].call(NodeGetInfoRequest {})?.node_id)
    }

    /// Returns the request that would publish it there.
    fn attach(&self, volume: &Volume, node: usize) -> Reply<NodePublishVolumeRequest> {
        let request =
            ControllerPublishVolumeRequest { node_id: self.node_id(node)?, ..cloud::attach_request(volume, 0) };
        let (publish_context, driver) = (self.controller.call(request)?.publish_context, &self.nodes[node]);
        let request = driver.publish_request(volume, &driver.target(volume, "pod"));
        Ok(NodePublishVolumeRequest { publish_context, staging_target_path: String::new(), ..request })
    }

    fn detach(&self, volume: &Volume, node: usize) -> Reply<()> {
        let request =
            ControllerUnpublishVolumeRequest { node_id: self.node_id(node)?, ..cloud::detach_request(volume, 0) };
        self.controller.call(request).map(drop)
    }

    fn bring_up(&self, volume: &Volume, node: usize) -> Reply<PathBuf> {
        self.nodes[node].call(self.attach(volume, node)?).map(|_| self.nodes[node].target(volume, "pod"))
    }

    fn take_down(&self, volume: &Volume, node: usize) -> Reply<()> {
        self.nodes[node].unpublish(volume, &self.nodes[node].target(volume, "pod"))?;
        self.detach(volume, node)
    }

    fn expect_content(&self, volume: &Volume, label: &str) -> Result<()> {
        expect_payload(&self.bring_up(volume, 0)?, label)?;
        Ok(self.take_down(volume, 0)?)
    }

    /// An idle volume `data`, which takes long enough to read for a test to stop the read.
    fn bulky(&self) -> Result<Volume> {
        let volume = self.controller.create_with(self.wish("data", Kind::Ext4))?;
        let target = self.bring_up(&volume, 0)?;
        write_payload(&target, "data")?;
        fs::File::create(target.join("bulk"))?.set_len(GIB as u64 / 8)?;
        self.take_down(&volume, 0)?;
        Ok(volume)
    }

    /// Begins a backup of `data`, and stops the worker that has one of `files` open. Also returns it and its node.
    fn stopped_backup(&self, files: [&str; 2]) -> Result<(Process, Pid, usize)> {
        let (mut command, mut found) = (in_background(&self.controller, "backup create data")?, None);
        wait_until("a worker reads the volume", || {
            ensure!(command.exit_status()?.is_none(), "the backup has ended");
            found = (0..2).find_map(|node| Some((self.nodes[node].child_reading(files[node])?, node)));
            Ok(found.is_some())
        })?;
        let (worker, node) = found.context("no worker")?;
        kill_process(worker, Signal::STOP)?;
        Ok((command, worker, node))
    }

    /// Waits until the backend has no attachment and no holder on record, and no node has the volume open.
    fn expect_free(&self, volume: &Volume) -> Result<()> {
        let record = || match self.backend {
            Backend::Hcloud(cloud) => cloud.record(volume),
            Backend::Linstor(cluster) => cluster.resource(volume),
        };
        wait_until("the volume is free", || {
            let is_detached = match self.backend {
                Backend::Hcloud(cloud) => cloud.holder(volume)?.is_none() && self.sandbox.loop_devices()?.is_empty(),
                Backend::Linstor(cluster) => !cluster.layout(volume)?.contains("diskless"),
            };
            let status = self.controller.get(volume)?.status.unwrap_or_default();
            Ok(is_detached && status.published_node_ids.is_empty() && !record()?.to_string().contains("transfer-"))
        })
        .with_context(|| format!("{:?}", record()))?;
        self.nodes.iter().try_for_each(|node| node.mounts().map(|mounts| assert_eq!(mounts, [])))
    }

    /// A driver of the `local` backend, with the same repository.
    fn local(&self) -> Result<Driver> {
        self.repository.on(self.sandbox.node("local")).start()
    }
}

fn as_backup(name: &str, volume: &Volume) -> CreateSnapshotRequest {
    CreateSnapshotRequest { parameters: [("backup".into(), "true".into())].into(), ..snapshot_request(name, volume) }
}

fn filesystem_at(target: &Path) -> Result<String> {
    cmd!("findmnt", "--noheadings", "--output=FSTYPE", target)
}

test_on_both!(a_mounted_and_an_idle_disk_come_back_here_and_on_another_backend);
fn a_mounted_and_an_idle_disk_come_back_here_and_on_another_backend(site: Site) -> Result<()> {
    let (controller, local) = (&site.controller, site.local()?);
    let volume = controller.create_with(site.wish("data", Kind::Ext4))?;
    let target = site.bring_up(&volume, 1)?;
    write_payload(&target, "mounted")?;

    let mounted = controller.call(as_backup("nightly", &volume))?.snapshot.context("no snapshot")?;
    write_payload(&target, "idle")?;
    site.take_down(&volume, 1)?;
    let idle = back_up(controller, "data")?;

    site.expect_free(&volume)?;
    assert!(mounted.ready_to_use && controller.list_snapshots()?.contains(&mounted));
    let restore = || controller.create_with(site.wish("restored", Kind::Ext4).restoring(&mounted));
    let copy = restore()?;
    site.expect_free(&copy)?;
    assert_eq!(restore()?.id, copy.id);
    site.expect_content(&copy, "mounted")?;
    typed(controller, &format!("volume create restored --from-backup {idle}")).assert_exits(4, "exists already");

    let directory = restored(&local, "directory", &format!("{idle} --type directory"), Kind::Directory)?;
    expect_payload(&directory, "idle")?;
    write_payload(&directory, "directory")?;
    back_up(&local, "directory")?;
    let disk = typed(controller, "volume create disk --from-backup directory --size 320MiB --filesystem xfs").json()?;
    let target = site.bring_up(&volume_of(&disk, Kind::Xfs)?, 0)?;
    assert_eq!(filesystem_at(&target)?, "xfs");
    expect_payload(&target, "directory")?;
    controller.delete_snapshot(&mounted)?;
    assert_eq!(listed(controller)?.len(), 2);
    site.repository.expect_sound()?;

    let volumes = controller.list()?;
    for pack in stored_files(site.sandbox, "data")? {
        fs::remove_file(pack)?;
    }
    let ruined =
        site.wish("ruined", Kind::Ext4).restoring(&Snapshot { snapshot_id: format!("backup-{idle}"), ..mounted });
    assert!(controller.create_with(ruined).is_err_and(|error| error.message().contains("damaged")));
    assert_eq!(controller.list()?, volumes);
    Ok(())
}

/// The smallest Hetzner volume would take too long to read whole.
#[test]
fn a_raw_disk_becomes_an_image_and_an_image_a_raw_disk() -> Result<()> {
    in_cluster(|cluster| {
        let site = Site::linstor(cluster, ["n1", "n2"])?;
        let (controller, local) = (&site.controller, site.local()?);
        let volume = controller.create_with(cluster::wish("raw", Kind::Block))?;
        // LINSTOR does not count a device that is published and closed as in use. Its node alone sees its writes.
        for node in 0..2 {
            write_payload(&site.bring_up(&volume, node)?, &format!("on {node}"))?;
            wait_until("it is not in use", || {
                Ok(controller.get(&volume)?.status.unwrap_or_default().published_node_ids.is_empty())
            })?;
            let changes = cluster.changes()?.len();
            back_up(controller, "raw")?;
            assert_eq!(cluster.changes()?.len(), changes);
            assert_eq!(cluster.resource(&volume)?["two_writers"], false);
            site.take_down(&volume, node)?;
        }

        let image = restored(&local, "image", "raw", Kind::Block)?;
        expect_payload(&image, "on 1")?;
        write_payload(&image, "image")?;
        back_up(&local, "image")?;
        let disk = typed(controller, "volume create disk --from-backup image").json()?;
        site.expect_content(&volume_of(&disk, Kind::Block)?, "image")
    })
}

test_on_both!(a_backup_gives_way_to_the_orchestrator_and_takes_nothing_from_it);
fn a_backup_gives_way_to_the_orchestrator_and_takes_nothing_from_it(site: Site) -> Result<()> {
    let volume = site.bulky()?;
    let (mut command, worker, reader) = site.stopped_backup(["bulk"; 2])?;
    let other = 1 - reader;

    let request = site.attach(&volume, other)?;
    let _ = kill_process(worker, Signal::CONT);
    site.nodes[other].call(request.clone())?;
    let target = site.nodes[other].target(&volume, "pod");
    write_payload(&target, "taken over")?;

    assert!(command.wait()?.success());
    assert_eq!(typed(&site.controller, "backup get data payload").text()?, fs::read_to_string(target.join("payload"))?);
    write_payload(&target, "still mounted")?;

    // Between two pods the volume is attached, and not mounted. The next mount comes with no call to a controller.
    site.nodes[other].unpublish(&volume, &target)?;
    back_up(&site.controller, "data")?;
    site.nodes[other].call(request)?;
    expect_payload(&target, "still mounted")?;
    site.take_down(&volume, other)?;
    site.expect_free(&volume)
}

#[test]
fn a_backup_gives_up_the_last_slot_of_a_hetzner_server() -> Result<()> {
    in_cloud(|cloud| {
        let site = Site::hcloud(cloud)?;
        let (volume, other) = (site.bulky()?, site.controller.create_with(site.wish("other", Kind::Ext4))?);
        let (mut command, _, reader) = site.stopped_backup(["bulk"; 2])?;
        for number in 1..16 {
            cloud.seed(Kind::Block, json!({"name": format!("seed-{number}"), "server": ([FIRST, SECOND][reader])}))?;
        }

        site.attach(&other, reader)?;

        assert!(command.wait()?.success());
        assert_eq!(cloud.holder(&volume)?, None);
        Ok(())
    })
}

/// The volume is raw, since the stand-in does not make a node primary for a filesystem that it mounts read-only.
#[test]
fn a_backup_that_is_primary_gives_way_to_an_attach_and_to_a_mount_on_another_replica() -> Result<()> {
    in_cluster(|cluster| {
        let site = Site::linstor(cluster, ["n1", "n2"])?;
        let volume = site.controller.create_with(cluster::wish("data", Kind::Block).size(64 * MIB))?;
        write_payload(&site.bring_up(&volume, 0)?, "data")?;
        site.take_down(&volume, 0)?;
        let devices = [cluster.device(&volume, "n1")?, cluster.device(&volume, "n2")?];
        let devices = devices.each_ref().map(|path| path.to_str().unwrap_or_default());
        // An attachment to a node with a replica leaves no trace in LINSTOR.
        let earlier = [site.attach(&volume, 0)?, site.attach(&volume, 1)?];
        for is_attached_already in [true, false] {
            site.expect_free(&volume)?;
            let (mut command, _, reader) = site.stopped_backup(devices)?;
            assert_eq!(cluster.resource(&volume)?["primaries"], json!([site.node_id(reader)?]));
            let other = 1 - reader;

            let request = if is_attached_already { earlier[other].clone() } else { site.attach(&volume, other)? };
            wait_until("it is mounted", || Ok(site.nodes[other].call(request.clone()).is_ok()))?;

            assert!(command.wait()?.success());
            expect_payload(&site.nodes[other].target(&volume, "pod"), "data")?;
            site.take_down(&volume, other)?;
        }
        assert_eq!(cluster.state()?["two_writers"], json!([]));
        Ok(())
    })
}

fn a_killed_backup_leaves_nothing(mut site: Site) -> Result<()> {
    let volume = site.bulky()?;
    for kills_controller in [true, false] {
        let (mut command, worker, reader) = site.stopped_backup(["bulk"; 2])?;
        let victim = if kills_controller { &mut site.controller } else { &mut site.nodes[reader] };

        victim.kill()?;
        let _ = kill_process(worker, Signal::CONT);
        assert!(!command.wait()?.success());
        victim.restart()?;

        site.expect_free(&volume)?;
        assert_eq!(listed(&site.controller)?.len(), 0);
    }
    site.expect_content(&volume, "data")
}

#[test]
fn a_killed_backup_leaves_no_hetzner_volume_attached() -> Result<()> {
    in_cloud(|cloud| a_killed_backup_leaves_nothing(Site::hcloud(cloud)?))
}

#[test]
fn a_killed_backup_leaves_no_diskless_resource() -> Result<()> {
    sandbox(|sandbox| {
        // The nodes that take part have no replica, so a backup has to attach.
        let nodes = ["n1,gib=10", "n2,gib=10", "n3,gib=10", "a,pool=", "b,pool="].map(|node| format!("name={node}"));
        a_killed_backup_leaves_nothing(Site::linstor(&Cluster::of_nodes(sandbox, nodes, &[])?, ["a", "b"])?)
    })
}
