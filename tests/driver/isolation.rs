//! The sandbox keeps its promises. Every other test relies on them.

use std::fs::File;

use crate::harness::*;

#[test]
fn only_loopback_is_reachable() -> Result<()> {
    sandbox(|sandbox| {
        let address = sandbox.free_address();
        let _listener = std::net::TcpListener::bind(address)?;
        std::net::TcpStream::connect(address)?;
        assert_eq!(cmd!("ip", "route", "show")?, "");
        Ok(())
    })
}

/// The sandbox itself fails a test whose loop devices it cannot free.
#[test]
fn stacked_loop_devices_and_frozen_disks_are_found_and_freed() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 16 * MIB)?;
        let image = disk.path().join("image");
        File::create(&image)?.set_len(1 << 20)?;
        let lower = cmd!("losetup", "--find", "--show", image)?;
        cmd!("losetup", "--find", "--read-only", lower)?;
        let unmounted = sandbox.disk("unmounted", "ext4", 16 * MIB)?;
        cmd!("fsfreeze", "--freeze", disk.path())?;
        cmd!("fsfreeze", "--freeze", unmounted.path())?;
        unmounted.unmount()?;

        assert_eq!(sandbox.loop_devices()?.len(), 2);
        assert_eq!(mounts_at(disk.path())?[0].filesystem, "ext4");
        Ok(())
    })
}
