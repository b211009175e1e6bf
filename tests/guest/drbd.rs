//! The `linstor` backend's node on real DRBD. Version 8.4 never promotes by itself, so a secondary refuses as a
//! DRBD 9 device does when it cannot be promoted.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use crate::harness::proto::NodePublishVolumeRequest;
use crate::harness::*;
use crate::machine::ScsiDisk;

/// DRBD 8.4 answers only in the first network namespace.
fn drbdsetup(words: &str) -> Result<String> {
    run(Command::new("nsenter").args(["-n/first-network", "/bin/drbdsetup-84"]).args(words.split(' ')))
}

/// One side of a resource. Both are in this machine, and replicate over loopback.
struct Side {
    minor: u16,
    _disk: ScsiDisk,
}

impl Side {
    fn new() -> Result<Self> {
        static MINORS: AtomicU16 = AtomicU16::new(1);
        let (minor, disk) = (MINORS.fetch_add(1, Ordering::Relaxed), ScsiDisk::new(64 * MIB)?);
        let path = disk.attach()?.display().to_string();
        std::fs::create_dir_all("/var/lock")?;
        run(Command::new("drbdmeta").args(["--force", &minor.to_string(), "v08", &path, "internal", "create-md"]))?;
        drbdsetup(&format!("new-resource side{minor}"))?;
        drbdsetup(&format!("new-minor side{minor} {minor} 0"))?;
        drbdsetup(&format!("attach {minor} {path} {path} internal"))?;
        Ok(Self { minor, _disk: disk })
    }

    /// Both secondary and up to date.
    fn pair() -> Result<(Self, Self)> {
        let (one, other) = (Self::new()?, Self::new()?);
        for (own, peer) in [(one.minor, other.minor), (other.minor, one.minor)] {
            let (port, peer_port) = (7000 + own, 7000 + peer);
            drbdsetup(&format!(
                "connect side{own} 127.0.0.1:{port} 127.0.0.1:{peer_port} --protocol=C --connect-int=1"
            ))?;
        }
        wait_until("DRBD connects", || Ok(one.ask("cstate")?.trim() == "Connected"))?;
        drbdsetup(&format!("new-current-uuid {} --clear-bitmap", one.minor))?;
        wait_until("both are up to date", || Ok(other.ask("dstate")?.trim() == "UpToDate/UpToDate"))?;
        Ok((one, other))
    }

    fn ask(&self, command: &str) -> Result<String> {
        drbdsetup(&format!("{command} {}", self.minor))
    }

    fn device(&self) -> String {
        format!("/dev/drbd{}", self.minor)
    }

    /// One kernel cannot give two sides the same resource name, so each has an id of its own.
    fn volume(&self, kind: Kind) -> Volume {
        Volume::with_id(&format!("side{}", self.minor), kind)
    }

    fn publish(&self, driver: &Driver, volume: &Volume) -> Reply<PathBuf> {
        let prefixed = |key: &str, value: &str| (format!("linstor.csi.linbit.com/{key}"), value.to_owned());
        let target = driver.target(volume, &self.minor.to_string());
        let request = NodePublishVolumeRequest {
            volume_context: [prefixed("uses-volume-context", "true")].into(),
            publish_context: [prefixed("uses-publish-context", "true"), prefixed("device-path", &self.device())].into(),
            ..driver.publish_request(volume, &target)
        };
        driver.call(request).map(|_| target)
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let _ = drbdsetup(&format!("down side{}", self.minor));
    }
}

/// With the LINSTOR controller down, so that the node goes by the attachment.
fn on_satellite(body: impl FnOnce(&Driver, &Side, &Side) -> Result<()>) -> Result<()> {
    sandbox(|sandbox| {
        let (one, other) = Side::pair()?;
        let settings = sandbox.driver().flags(["--backend", "linstor", "--mode", "node"]);
        body(&settings.env("LS_CONTROLLERS", sandbox.free_address().to_string()).start()?, &one, &other)
    })
}

#[test]
fn a_node_that_cannot_become_primary_fails_with_the_reason_and_mounts_nothing() -> Result<()> {
    on_satellite(|driver, first, second| {
        let volume = first.volume(Kind::Ext4);
        first.ask("primary")?;
        let target = first.publish(driver, &volume)?;
        write_payload(&target, "replicated")?;

        assert!(second.ask("primary").is_err(), "DRBD allowed two primaries");
        for refused in [Kind::Ext4, Kind::Block].map(|kind| second.volume(kind)) {
            second.publish(driver, &refused).assert_fails(Code::FailedPrecondition, "cannot make this node primary");
        }
        assert_eq!(driver.mounts()?.len(), 1);

        driver.unpublish(&volume, &target)?;
        first.ask("secondary").context("the driver still holds the device open")?;
        second.ask("primary")?;
        let volume = second.volume(Kind::Ext4);
        let target = second.publish(driver, &volume)?;
        assert_eq!(mounts_at(&target)?[0].source, second.device());
        expect_payload(&target, "replicated")?;
        Ok(driver.unpublish(&volume, &target)?)
    })
}

#[test]
fn a_device_that_upstream_left_marked_read_only_mounts_writable() -> Result<()> {
    on_satellite(|driver, own, _| {
        let volume = own.volume(Kind::Ext4);
        own.ask("primary")?;
        run(Command::new("blockdev").args(["--setro", &own.device()]))?;

        let target = own.publish(driver, &volume)?;

        write_payload(&target, "written")?;
        Ok(driver.unpublish(&volume, &target)?)
    })
}

#[test]
fn a_device_of_another_resource_is_refused() -> Result<()> {
    on_satellite(|driver, own, other| {
        own.ask("primary")?;

        own.publish(driver, &other.volume(Kind::Block)).assert_fails(Code::Unavailable, "is still volume");

        assert_eq!(driver.mounts()?, []);
        Ok(())
    })
}
