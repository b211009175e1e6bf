//! The mapping, from the first publish to the last unpublish.

use super::{encrypted, is_open, start_of};
use crate::harness::*;
use crate::server::{SIZE, on_server};

#[test]
fn refused_format_options_leave_no_mapping_open() -> Result<()> {
    on_server(|driver, _| {
        let mut secret = encrypted(Kind::Ext4)?;
        secret.volume.created.volume_context.insert("fsFormatOptions".into(), "no dash".into());

        secret.publish(driver, "pod").assert_fails(Code::InvalidArgument, "fsFormatOptions");

        assert!(!is_open(&secret)?);
        Ok(())
    })
}

#[test]
fn a_block_volume_reaches_the_disk_encrypted() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Block)?;
        secret.fill(driver, "plain")?;

        let data = start_of(&secret, 2 * MIB + 512)?.split_off(2 * MIB as usize);
        assert!(data != [0; 512] && !data.starts_with(b"plain"));
        let target = secret.publish_read_only(driver, "pod")?;
        expect_payload(&target, "plain")?;
        assert!(write_payload(&target, "changed").is_err());
        secret.unpublish(driver, "pod")?;
        assert!(!is_open(&secret)?);
        Ok(())
    })
}

#[test]
fn the_mapping_closes_with_the_last_of_two_targets() -> Result<()> {
    on_server(|driver, _| {
        for kind in [Kind::Ext4, Kind::Block] {
            let secret = encrypted(kind)?;
            write_payload(&secret.publish(driver, "first")?, "shared")?;
            let second = secret.publish(driver, "second")?;
            driver.restart()?;

            secret.unpublish(driver, "first")?;
            assert!(is_open(&secret)?);
            expect_payload(&second, "shared")?;

            secret.unpublish(driver, "second")?;
            assert!(!is_open(&secret)?);
        }
        Ok(())
    })
}

#[test]
fn a_volume_grows_with_no_passphrase() -> Result<()> {
    on_server(|driver, _| {
        for kind in [Kind::Ext4, Kind::Block] {
            let secret = encrypted(kind)?;
            let target = secret.publish(driver, "pod")?;
            write_payload(&target, "kept")?;

            secret.disk.resize(2 * SIZE)?;
            let reply = driver.node_expand(&secret.volume, &target, 2 * SIZE)?;

            assert_eq!(reply.capacity_bytes, 2 * SIZE);
            assert!(visible_size(&target)? > 2 * SIZE / 10 * 9);
            expect_payload(&target, "kept")?;
        }
        Ok(())
    })
}

#[test]
fn a_volume_detached_while_open_is_closed_and_opens_again() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Ext4)?;
        write_payload(&secret.publish(driver, "pod")?, "kept")?;

        secret.detach()?;
        secret.unpublish(driver, "pod")?;

        assert!(!is_open(&secret)?);
        secret.attach()?;
        expect_payload(&secret.publish(driver, "pod")?, "kept")
    })
}
