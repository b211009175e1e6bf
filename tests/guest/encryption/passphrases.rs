//! What unlocks a volume, and where a passphrase never goes.

use std::fs;

use super::{PASSPHRASE, encrypted, is_open, start_of};
use crate::harness::*;
use crate::server::{CloudVolume, on_server};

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
fn a_volume_that_is_open_already_still_takes_its_passphrase() -> Result<()> {
    on_server(|driver, _| {
        for kind in [Kind::Ext4, Kind::Block] {
            let mut secret = encrypted(kind)?;
            let first = secret.publish(driver, "first")?;
            write_payload(&first, "private")?;

            for (passphrase, advice) in [(Some("wrong"), "does not unlock"), (None, "is encrypted")] {
                secret.passphrase = passphrase.map(Into::into);
                secret.publish(driver, "second").assert_fails(Code::FailedPrecondition, advice);
            }

            assert!(!driver.target(&secret.volume, "second").exists());
            expect_payload(&first, "private")?;
            expect_payload(&secret.with_passphrase(PASSPHRASE).publish(driver, "second")?, "private")?;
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
