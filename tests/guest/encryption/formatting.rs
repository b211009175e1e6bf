//! An interrupted format is redone, and data is never formatted over.

use super::{PASSPHRASE, encrypted, is_open, upstream};
use crate::harness::*;
use crate::server::{CloudVolume, SIZE, on_server};

#[test]
fn a_plaintext_volume_is_not_encrypted_over() -> Result<()> {
    on_server(|driver, _| {
        for kind in [Kind::Ext4, Kind::Block] {
            let plain = CloudVolume::attached(kind)?;
            plain.fill(driver, "kept")?;
            let written = plain.disk.bytes_written()?;

            let plain = plain.with_passphrase(PASSPHRASE);
            plain.publish(driver, "pod").assert_fails(Code::FailedPrecondition, "unencrypted data");

            assert_eq!(plain.disk.bytes_written()?, written);
        }
        Ok(())
    })
}

#[test]
fn a_format_killed_before_it_stored_its_key_is_redone() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Ext4)?;
        let endless = r#"exec /bin/cryptsetup "$@" --pbkdf-force-iterations 2000000000"#;
        let cryptsetup = driver.script_tool("cryptsetup", endless)?;
        let _call = driver.spawn(secret.request(driver, "pod"));
        wait_until("the header is written", || Ok(cmd!("cryptsetup", "isLuks", secret.link()).is_ok()))?;

        driver.restart()?;
        wait_until("cryptsetup has died", || Ok(cryptsetup.running()? == 0))?;
        drop(cryptsetup);

        secret.fill(driver, "kept")?;
        expect_payload(&secret.publish(driver, "pod")?, "kept")
    })
}

#[test]
fn a_header_whose_keys_were_erased_is_not_formatted_again() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Block)?;
        secret.fill(driver, "kept")?;
        cmd!("cryptsetup", "luksErase", "--batch-mode", secret.link())?;
        let written = secret.disk.bytes_written()?;

        secret.publish(driver, "pod").assert_fails(Code::FailedPrecondition, "holds no key");

        assert_eq!(secret.disk.bytes_written()?, written);
        Ok(())
    })
}

#[test]
fn a_filesystem_whose_format_was_killed_under_the_mapping_is_redone() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Ext4)?;
        let all_but_the_superblock =
            r#""$real" "$@"; for device; do :; done; dd if=/dev/zero of="$device" bs=4k count=1 conv=fsync; hold"#;
        let mkfs = driver.script_tool("mkfs.ext4", all_but_the_superblock)?;
        let _call = driver.spawn(secret.request(driver, "pod"));
        mkfs.wait_until_held()?;

        driver.restart()?;
        drop(mkfs);
        secret.unpublish(driver, "pod")?;
        assert!(!is_open(&secret)?);

        secret.fill(driver, "kept")?;
        expect_payload(&secret.publish(driver, "pod")?, "kept")
    })
}

#[test]
fn data_under_a_mapping_is_not_formatted_though_the_disk_has_outgrown_the_mapping() -> Result<()> {
    on_server(|driver, _| {
        let secret = encrypted(Kind::Ext4)?;
        upstream::format(&secret)?;
        write_payload(&upstream::open(&secret)?, "raw")?;
        secret.disk.resize(2 * SIZE)?;
        wait_until("the disk has grown", || Ok(visible_size(&secret.link())? == 2 * SIZE))?;

        secret.publish(driver, "pod").assert_fails(Code::FailedPrecondition, "holds data");

        expect_payload(&upstream::open(&secret)?, "raw")
    })
}
