//! What the log says of each call, and what it never says.

use std::collections::BTreeMap;

use super::lines_about;
use crate::harness::proto::*;
use crate::harness::{Volume, *};

#[test]
fn each_call_is_one_log_line_with_its_code() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        driver.probe()?;
        let before = driver.log()?.len();

        driver.create("two\nlines", Kind::Directory)?;
        driver.get(&Volume::with_id("missing", Kind::Directory)).assert_fails(Code::NotFound, "missing");
        driver.delete(&Volume::with_id("two\nlines", Kind::Directory)).assert_fails(Code::InvalidArgument, "");

        let log = &driver.log()?[before..];
        assert_eq!(log.lines().count(), 3, "{log}");
        for (method, code) in
            [("CreateVolume", "Ok"), ("ControllerGetVolume", "NotFound"), ("DeleteVolume", "InvalidArgument")]
        {
            assert!(matches!(lines_about(log, method)[..], [line] if line.contains(&format!("code={code}"))), "{log}");
        }
        Ok(())
    })
}

#[test]
fn secrets_and_mount_flag_values_reach_no_log_and_no_error() -> Result<()> {
    const SECRET: &str = "hunter2";
    sandbox(|sandbox| {
        let driver = sandbox.driver().env("STOWAGE_LOG_LEVEL", "debug").start()?;
        let secrets = || BTreeMap::from([("password".to_owned(), SECRET.to_owned())]);
        let mut errors = Vec::new();

        for kind in [Kind::Directory, Kind::Ext4, Kind::Xfs] {
            let mut new = NewVolume::new(&format!("{kind:?}"), kind);
            new.request.secrets = secrets();
            let volume = driver.create_with(new.clone())?;
            errors.push(driver.create_with(new.clone().size(-1)).assert_fails(Code::InvalidArgument, ""));

            for flag in [format!("password={SECRET}"), format!("noatime,commit={SECRET}")] {
                let volume = volume.clone().mount_flags(&[&flag]);
                let target = driver.target(&volume, "pod");
                let stage = NodeStageVolumeRequest { secrets: secrets(), ..driver.stage_request(&volume) };
                let publish =
                    NodePublishVolumeRequest { secrets: secrets(), ..driver.publish_request(&volume, &target) };
                errors.extend(driver.create_with(new.clone().mount_flags(&[&flag])).err());
                errors.extend(driver.call(stage).err());
                errors.extend(driver.call(publish).err());
                driver.unmount(&volume)?;
            }
            driver.call(CreateSnapshotRequest { secrets: secrets(), ..snapshot_request(&volume.id, &volume) })?;
            driver.call(DeleteVolumeRequest { volume_id: volume.id, secrets: secrets() })?;
        }

        let said = format!("{errors:#?}\n{}", driver.log()?);
        assert!(said.contains("password"), "a refused flag is named: {said}");
        assert!(!said.contains(SECRET), "{said}");
        Ok(())
    })
}

#[test]
fn a_call_that_reaches_no_handler_is_one_log_line() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().flags(["--mode", "node"]).start()?;

        driver.list().assert_fails(Code::Unimplemented, "");
        driver.unstage(&Volume::with_id(&"x".repeat(2 << 20), Kind::Directory)).expect_err("it is too large");

        let log = driver.log()?;
        for method in ["ListVolumes", "NodeUnstageVolume"] {
            assert!(matches!(lines_about(&log, method)[..], [line] if line.contains("call refused")), "{log}");
        }
        Ok(())
    })
}
