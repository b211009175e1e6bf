//! LUKS on Hetzner volumes, and its exchange with the upstream driver.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::harness::*;
use crate::server::{CloudVolume, SIZE, any_device_has, on_server};

const PASSPHRASE: &str = "correct horse $battery";

fn encrypted(kind: Kind) -> Result<CloudVolume> {
    Ok(CloudVolume::attached(kind)?.with_passphrase(PASSPHRASE))
}

fn is_open(volume: &CloudVolume) -> Result<bool> {
    any_device_has("dm/name", |name| name == volume.name())
}

fn start_of(volume: &CloudVolume, bytes: i64) -> Result<Vec<u8>> {
    let mut start = vec![0; bytes as usize];
    File::open(volume.disk.path()?)?.read_exact(&mut start)?;
    Ok(start)
}

/// The commands of hetznercloud/csi-driver 2.22.
mod upstream {
    use super::*;

    fn cryptsetup(volume: &CloudVolume, arguments: &str) -> Result<()> {
        let passphrase = volume.passphrase.as_deref().unwrap_or_default();
        cmd!("sh", "-c", format!(r#"printf %s "$0" | cryptsetup {arguments}"#), passphrase).map(drop)
    }

    pub fn format(volume: &CloudVolume) -> Result<()> {
        cryptsetup(volume, &format!("luksFormat --type luks1 {}", volume.link().display()))
    }

    pub fn open(volume: &CloudVolume) -> Result<PathBuf> {
        cryptsetup(volume, &format!("luksOpen --allow-discards {} {}", volume.link().display(), volume.name()))?;
        Ok(Path::new("/dev/mapper").join(volume.name()))
    }

    pub fn mount(mapping: &Path, target: &Path) -> Result<()> {
        fs::create_dir_all(target)?;
        cmd!("mount", "-t", "ext4", "-o", "defaults", mapping, target).map(drop)
    }

    pub fn bind(mapping: &Path, target: &Path) -> Result<()> {
        fs::create_dir_all(target.with_file_name(""))?;
        File::create(target)?;
        cmd!("mount", "-o", "bind", mapping, target).map(drop)
    }

    /// It closes the mapping that the mount's source names.
    pub fn unpublish(target: &Path) -> Result<()> {
        let table = fs::read_to_string("/proc/mounts")?;
        let line = table.lines().find(|line| line.split(' ').nth(1) == target.to_str()).context("not mounted")?;
        let name = line.split(' ').next().and_then(|source| source.rsplit('/').next()).context("no source")?;
        cmd!("umount", target)?;
        if cmd!("cryptsetup", "status", name).is_ok() {
            cmd!("cryptsetup", "luksClose", name)?;
        }
        Ok(())
    }
}

#[test]
fn only_its_passphrase_reopens_a_volume() -> Result<()> {
    on_server(|driver, _| {
        let mut secret = encrypted(Kind::Ext4)?;
        secret.fill(driver, "kept")?;
        assert_eq!(start_of(&secret, 8)?, b"LUKS\xba\xbe\0\x01");
        let written = secret.disk.bytes_written()?;

        for (passphrase, advice) in
            [(Some("wrong"), "does not unlock"), (Some(""), "is encrypted"), (None, "is encrypted")]
        {
            secret.passphrase = passphrase.map(Into::into);
            secret.publish(driver, "pod").assert_fails(Code::FailedPrecondition, advice);
        }

        assert!(!is_open(&secret)?);
        assert_eq!(secret.disk.bytes_written()?, written);
        let secret = secret.with_passphrase(PASSPHRASE);
        expect_payload(&secret.publish(driver, "pod")?, "kept")
    })
}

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
fn a_passphrase_ends_at_its_first_newline() -> Result<()> {
    on_server(|driver, _| {
        let secret = CloudVolume::attached(Kind::Block)?.with_passphrase("\nsecond line");
        secret.publish(driver, "pod").assert_fails(Code::FailedPrecondition, "empty line");
        assert_eq!(secret.disk.bytes_written()?, 0);

        let secret = secret.with_passphrase(&format!("{PASSPHRASE}\n"));
        secret.fill(driver, "kept")?;

        let secret = secret.with_passphrase(PASSPHRASE);
        expect_payload(&secret.publish(driver, "pod")?, "kept")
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

#[test]
fn the_passphrase_is_in_no_log_error_command_line_or_environment() -> Result<()> {
    on_server(|driver, sandbox| {
        let record = sandbox.path("record");
        let script = format!(r#"{{ echo "$@"; env; }} >>{}; exec "$real" "$@""#, record.display());
        let _cryptsetup = driver.script_tool("cryptsetup", &script)?;
        let secret = encrypted(Kind::Block)?;
        secret.fill(driver, "kept")?;
        let secret = secret.with_passphrase(&format!("not the {PASSPHRASE}"));
        let error = secret.publish(driver, "pod").assert_fails(Code::FailedPrecondition, "passphrase");

        let (commands, log) = (fs::read_to_string(record)?, driver.log()?);
        assert!(commands.contains("luksFormat") && commands.contains("luksOpen") && log.contains("NodePublishVolume"));
        for text in [&commands, &log, error.message()] {
            assert!(!text.contains("horse"), "{text}");
        }
        Ok(())
    })
}
