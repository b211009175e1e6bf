//! Volumes in an LVM thin pool.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::{back_up, doctor_says, expect_holds, stowage};
use crate::harness::proto::GetCapacityRequest;
use crate::harness::*;

/// A hundredth of these small pools, rounded up to an extent.
const HEADROOM: i64 = 4 * MIB;

fn capacity(driver: &Driver) -> Result<i64> {
    let parameters = [("pool".into(), "lvm".into())].into();
    Ok(driver.call(GetCapacityRequest { parameters, ..Default::default() })?.available_capacity)
}

#[test]
fn a_volume_is_copied_and_grown_while_mounted_and_leaves_only_what_others_made() -> Result<()> {
    sandbox(|sandbox| {
        let thin_pool = Variant::choose_thin(sandbox, 256 * MIB)?;
        thin_pool.lvm("lvcreate", &["--thin", "--virtualsize=32m", "--name=theirs", &thin_pool.path("thin")])?;
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;

        let snapshot = driver.snapshot("copy", &volume)?;
        write_payload(&target, "later")?;
        driver.expand(&volume, 64 * MIB)?;
        driver.node_expand(&volume, &target, 64 * MIB)?;
        let restored = driver.create_with(NewVolume::new("restored", Kind::Ext4).restoring(&snapshot))?;

        assert!(visible_size(&target)? > 48 * MIB);
        expect_payload(&target, "later")?;
        expect_holds(&driver, &restored, "data")?;
        assert_eq!(doctor_says(&driver, "lvm.unknown")?, "ok");
        driver.unmount(&volume)?;
        driver.delete_snapshot(&snapshot)?;
        [volume, restored].iter().try_for_each(|volume| driver.delete(volume))?;
        assert_eq!(thin_pool.volumes()?, ["theirs"]);
        assert_eq!(capacity(&driver)?, (256 - 32) * MIB - HEADROOM);
        driver.expect_nothing_attached(sandbox)
    })
}

#[test]
fn a_pool_that_has_granted_all_takes_every_write_and_refuses_more() -> Result<()> {
    sandbox(|sandbox| {
        Variant::choose_thin(sandbox, 64 * MIB + HEADROOM)?;
        let driver = sandbox.driver().start()?;
        let (files, folder) = driver.mounted("files", Kind::Ext4)?;
        let (raw, device) = driver.mounted("raw", Kind::Block)?;

        assert_eq!(capacity(&driver)?, 0);
        driver.create("third", Kind::Block).assert_fails(Code::ResourceExhausted, "");
        driver.expand(&raw, 36 * MIB).assert_fails(Code::ResourceExhausted, "");
        driver.snapshot("copy", &files).assert_fails(Code::ResourceExhausted, "");
        driver.use_once("elsewhere", Kind::Directory)?;

        let error = fs::write(folder.join("large"), vec![1; 40 << 20]).expect_err("more than the volume holds");
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        cmd!("sync", "--file-system", folder)?;
        let whole = File::options().write(true).open(&device)?;
        whole.write_all_at(&vec![2; 32 << 20], 0).and_then(|()| whole.sync_all())?;
        drop(whole);
        expect_payload(&folder, "files")?;

        driver.unmount(&raw)?;
        driver.delete(&raw)?;
        let next = driver.mount(&driver.create("next", Kind::Block)?)?;
        File::options().write(true).open(&next)?.write_all_at(&[0], 0)?;
        assert!(fs::read(next)?.iter().all(|&byte| byte == 0), "a new volume shows a deleted one's data");
        Ok(())
    })
}

#[test]
fn a_volume_moves_out_of_a_thin_pool_and_back_and_is_restored_from_its_backup() -> Result<()> {
    sandbox(|sandbox| {
        let thin_pool = Variant::choose_thin(sandbox, 256 * MIB)?;
        let driver = Repository::with_cheap_key(sandbox)?.on(sandbox.driver()).start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        let backup = back_up(&driver, &volume)?;
        driver.unmount(&volume)?;

        for (pool, logical_volumes) in [("default", 0), ("lvm", 1)] {
            stowage(&driver, &["volume", "move", "data", "--pool", pool])?;

            expect_holds(&driver, &volume, "data")?;
            wait_until("it has one copy", || Ok(thin_pool.volumes()?.len() == logical_volumes))?;
        }
        expect_holds(&driver, &driver.create_with(NewVolume::new("restored", Kind::Ext4).restoring(&backup))?, "data")
    })
}

#[test]
fn a_node_without_the_group_offers_no_such_pool() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().flags([ThinPool::flag(sandbox)]).start()?;

        assert_eq!(capacity(&driver)?, 0);
        let claim = NewVolume::by_default("data").parameter("pool", "lvm");
        driver.create_with(claim).assert_fails(Code::ResourceExhausted, "lvs");
        driver.use_once("elsewhere", Kind::Directory)
    })
}
