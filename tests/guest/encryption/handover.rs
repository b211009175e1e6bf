//! Mounted volumes that pass to and from the upstream driver.

use super::{PASSPHRASE, encrypted, is_open, upstream};
use crate::harness::*;
use crate::server::{CloudVolume, SIZE, on_server};

#[test]
fn a_filesystem_that_upstream_left_mounted_is_taken_over() -> Result<()> {
    on_server(|driver, _| {
        let secret = CloudVolume::attached(Kind::Ext4)?.with_passphrase(&format!("{PASSPHRASE}\n"));
        let old = driver.target(&secret.volume, "old");
        upstream::format(&secret)?;
        let mapping = upstream::open(&secret)?;
        cmd!("mkfs.ext4", "-F", "-m0", mapping)?;
        upstream::mount(&mapping, &old)?;
        write_payload(&old, "theirs")?;

        secret.publish(driver, "old")?;
        assert_eq!(mounts_at(&old)?.len(), 1);
        secret.disk.resize(2 * SIZE)?;
        driver.node_expand(&secret.volume, &old, 2 * SIZE)?;
        assert!(visible_size(&old)? > SIZE);
        secret.unpublish(driver, "old")?;

        assert!(!old.exists() && !is_open(&secret)?);
        expect_payload(&secret.publish(driver, "new")?, "theirs")
    })
}

#[test]
fn a_block_device_that_upstream_left_bound_is_taken_over() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Block)?;
        let old = driver.target(&secret.volume, "old");
        upstream::format(&secret)?;
        upstream::bind(&upstream::open(&secret)?, &old)?;

        secret.publish(driver, "old")?;
        assert_eq!(driver.stats(&secret.volume, &old)?.usage[0].total, visible_size(&old)?);
        secret.fill(driver, "ours")?;
        expect_payload(&old, "ours")?;
        secret.unpublish(driver, "old")?;

        assert!(!old.exists() && !is_open(&secret)?);
        Ok(())
    })
}

#[test]
fn upstream_takes_over_a_volume_that_stowage_left_mounted() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Ext4)?;
        let target = secret.publish(driver, "pod")?;
        write_payload(&target, "ours")?;
        driver.kill()?;

        cmd!("cryptsetup", "resize", secret.name())?;
        upstream::unpublish(&target)?;
        assert!(!is_open(&secret)?, "upstream did not find the mapping, and would use it after the next attach");

        upstream::mount(&upstream::open(&secret)?, &target)?;
        expect_payload(&target, "ours")
    })
}
