//! Volumes with `encrypted=true`.

use std::fs;
use std::path::Path;

use super::{back_up, expect_holds, stowage};
use crate::harness::proto::NodeStageVolumeRequest;
use crate::harness::*;

const PLAINTEXT: &str = "nobody may read this";
const OTHER_KEY: &str = "a key that it was not made with";

/// Reads all of a disk's image, and so also what was written to it and deleted.
fn expect_no_plaintext(image: &Path) -> Result<()> {
    rustix::fs::sync();
    let found = cmd!("sh", "-c", r#"tr -d '\0' <"$0" | grep -cF "$1" || true"#, image, PLAINTEXT)?;
    ensure!(found == "0", "{image:?} has plaintext");
    Ok(())
}

#[test]
fn it_is_copied_grown_moved_and_backed_up_and_no_pool_sees_its_plaintext() -> Result<()> {
    const BYTES: i64 = 12 * MIB;
    sandbox(|sandbox| {
        Variant::choose_encrypted(sandbox)?;
        let [first, second] = ["first", "second"].map(|name| sandbox.disk(name, "ext4", 160 * MIB));
        let (first, second) = (first?, second?);
        let extra = format!("--extra-pool=second={}", second.path().display());
        let settings = sandbox.driver().pool(first.path().join("pool")).flags([extra]);
        let driver = Repository::with_cheap_key(sandbox)?.on(settings).start()?;
        let new = |name| NewVolume::new(name, Kind::Reserved).size(BYTES);
        let volume = driver.create_with(new("data"))?;
        let target = driver.mount(&volume)?;
        write_payload(&target, PLAINTEXT)?;

        let (snapshot, backup) = (driver.snapshot("copy", &volume)?, back_up(&driver, &volume)?);
        let copies = [new("clone").cloning(&volume), new("copy").restoring(&snapshot), new("old").restoring(&backup)];
        for copy in copies {
            expect_holds(&driver, &driver.create_with(copy)?, PLAINTEXT)?;
        }
        driver.expand(&volume, 2 * BYTES)?;
        driver.node_expand(&volume, &target, 2 * BYTES)?;
        assert!(visible_size(&target)? > BYTES);
        driver.unmount(&volume)?;
        stowage(&driver, &["volume", "move", "data", "--pool", "second"])?;

        expect_holds(&driver, &volume, PLAINTEXT)?;
        let archive = sandbox.path("files.tar").display().to_string();
        stowage(&driver, &["volume", "export", "data", &archive, "--format", "files"])?;
        stowage(&driver, &["volume", "import", "again", &archive])?;
        driver.expect_nothing_attached(sandbox)?;
        assert!(!driver.log()?.contains(Variant::KEY));
        [&first, &second].iter().try_for_each(|disk| expect_no_plaintext(disk.image()?))?;
        fs::write(first.path().join("control"), PLAINTEXT)?;
        expect_no_plaintext(first.image()?).expect_err("the search finds what is there");
        Ok(())
    })
}

#[test]
fn a_logical_volume_is_encrypted_copied_and_grown_too() -> Result<()> {
    sandbox(|sandbox| {
        let key_file = sandbox.path("key");
        fs::write(&key_file, Variant::KEY)?;
        Variant::choose_thin(sandbox, 128 * MIB)?;
        let driver = sandbox.driver().env("STOWAGE_ENCRYPTION_KEY_FILE", key_file).start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Ext4).parameter("encrypted", "true"))?;
        let target = driver.mount(&volume)?;
        write_payload(&target, PLAINTEXT)?;

        let clone = driver.create_with(NewVolume::new("clone", Kind::Ext4).cloning(&volume))?;
        driver.expand(&volume, 64 * MIB)?;
        driver.node_expand(&volume, &target, 64 * MIB)?;

        assert!(visible_size(&target)? > 48 * MIB);
        expect_holds(&driver, &clone, PLAINTEXT)?;
        driver.unmount(&volume)?;
        driver.expect_nothing_attached(sandbox)?;
        expect_no_plaintext(&sandbox.path("lvm.scratch-disk"))
    })
}

#[test]
fn with_no_key_or_a_wrong_one_no_byte_changes() -> Result<()> {
    sandbox(|sandbox| {
        let key_file = Variant::choose_encrypted(sandbox)?;
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        let blank = driver.create("blank", Kind::Ext4)?;
        let before = fs::read(driver.image(&volume))?;

        fs::write(&key_file, OTHER_KEY)?;
        driver.stage(&volume).assert_fails(Code::FailedPrecondition, "does not unlock");
        fs::remove_file(&key_file)?;
        for volume in [&volume, &blank] {
            driver.stage(volume).assert_fails(Code::FailedPrecondition, "the key file");
        }

        assert!(fs::read(driver.image(&volume))? == before);
        assert_eq!(allocated_bytes(&driver.image(&blank))?, 0);
        driver.expect_nothing_attached(sandbox)?;
        fs::write(&key_file, format!("\u{feff}{}\r\n", Variant::KEY))?;
        expect_holds(&driver, &volume, "data")
    })
}

#[test]
fn a_new_key_above_the_old_takes_its_place_and_a_secret_goes_before_the_file() -> Result<()> {
    sandbox(|sandbox| {
        Variant::choose_encrypted(sandbox)?;
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;

        for secret in [format!("{OTHER_KEY}\n{}\n", Variant::KEY), OTHER_KEY.into()] {
            let secrets = [("encryption-passphrase".into(), secret)].into();
            driver.call(NodeStageVolumeRequest { secrets, ..driver.stage_request(&volume) })?;
            expect_payload(&driver.publish(&volume, "pod")?, "data")?;
            driver.unmount(&volume)?;
        }

        driver.stage(&volume).assert_fails(Code::FailedPrecondition, "does not unlock");
        assert!(cmd!("cryptsetup", "isLuks", "--type=luks2", driver.image(&volume)).is_ok());
        Ok(())
    })
}

#[test]
fn a_full_pool_fails_no_write_to_a_reserved_one() -> Result<()> {
    sandbox(|sandbox| {
        Variant::choose_encrypted(sandbox)?;
        let disk = sandbox.disk("disk", "ext4", 64 * MIB)?;
        let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
        let (volume, target) = driver.mounted("data", Kind::Reserved)?;
        cmd!("fstrim", target).expect_err("a reserved volume takes no discards");
        fs::write(disk.path().join("filler"), vec![1; 64 << 20]).expect_err("the disk is too small");

        fs::write(target.join("bulk"), vec![2; 16 << 20])?;
        driver.unmount(&volume)?;

        assert!(fs::read(driver.mount(&volume)?.join("bulk"))? == vec![2; 16 << 20]);
        Ok(())
    })
}
