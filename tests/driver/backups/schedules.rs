//! Backups that run themselves.

use super::*;
use crate::commands::doctor::checkup;
use crate::monitoring::scrape::watched;
use crate::peers::cluster::{ADDRESSES, member};

fn of<'a>(backups: &'a [Value], name: &str) -> Vec<&'a Value> {
    backups.iter().filter(|backup| backup["volume_name"] == name).collect()
}

/// The log is much cheaper to watch than the repository.
fn wait_for_log(driver: &Driver, fragment: &str, count: usize) -> Result<()> {
    wait_until(&format!("the log has {fragment:?} {count} times"), || {
        Ok(driver.log()?.matches(fragment).count() >= count)
    })
}

#[test]
fn old_backups_expire_but_not_those_by_hand_nor_those_of_a_deleted_volume() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Directory).parameter("backupKeep", "2 last"))?;
        driver.create_with(NewVolume::new("scratch", Kind::Directory).parameter("backupSchedule", "off"))?;
        let bad = NewVolume::new("bad", Kind::Directory).parameter("backupSchedule", "nightyl");
        driver.create_with(bad).assert_fails(Code::InvalidArgument, "nightly, hourly");
        let by_hand = back_up(&driver, "data")?;
        let settings = driver.settings();
        drop(driver);

        let driver = settings.clone().flags(["--backup-schedule", "1s"]).start()?;

        wait_for_log(&driver, "backed up a volume", 6)?;
        wait_for_log(&driver, "checked and pruned", 1)?;
        driver.delete(&volume)?;
        drop(driver);
        let left = listed(&*settings.start()?)?;
        assert_eq!((id_of(&left[0]), of(&left, "scratch").len()), (&*by_hand, 0));
        // The last one may not have had its turn to push out another.
        assert!(matches!(left.len(), 3 | 4), "{left:#?}");
        repository.expect_sound()
    })
}

#[test]
fn torn_backups_never_push_out_the_last_good_one() -> Result<()> {
    sandbox(|sandbox| {
        let flags = ["--backup-schedule", "1s", "--backup-keep", "1"];
        let driver = Repository::with_cheap_key(sandbox)?.on(sandbox.driver()).flags(flags).start()?;
        let (_, target) = driver.mounted("data", Kind::Directory)?;
        wait_for_log(&driver, "torn=false", 1)?;

        let busy = ["-n-10", "bash", "-c", "while echo >>busy; do sleep 0.005; done"];
        let _writer = Process::spawn(Command::new("nice").args(busy).current_dir(target))?;
        wait_for_log(&driver, "torn=true", 3)?;

        let torn: Vec<_> = listed(&driver)?.iter().map(|backup| backup["torn"] == true).collect();
        assert!(matches!(torn[..], [false, true] | [false, true, true]), "{torn:?}");
        Ok(())
    })
}

/// The checked-in pool's volumes were made long ago, and so have missed many nights.
#[test]
fn missed_nights_are_made_up_once_by_one_of_two_controllers() -> Result<()> {
    sandbox(|sandbox| {
        let (repository, pool) = (Repository::with_cheap_key(sandbox)?, sandbox.folder("pool")?);
        crate::format1::unpack_pool(&pool)?;
        let node = repository.on(member(sandbox, "node-a")?).pool(&pool);
        let _node = node.flags(["--mode", "node", "--peer-listen", ADDRESSES[0]]).start()?;
        let controller = |name| {
            let settings = repository.on(member(sandbox, name)?).env("STOWAGE_BACKUP_SCHEDULE", "nightly");
            watched(sandbox, settings.flags(["--mode", "controller", "--peers", ADDRESSES[0]]))
        };

        let both = [controller("one")?, controller("two")?];

        let mut counts = Vec::new();
        wait_until("all three are backed up", || {
            counts = both
                .iter()
                .map(|(it, _)| Ok(it.log()?.matches("backed up a volume").count()))
                .collect::<Result<_>>()?;
            Ok(counts.iter().sum::<usize>() >= 3)
        })?;
        for ((_, port), count) in both.iter().zip(counts) {
            assert_eq!(port.scrape()?.all("stowage_backup_last_good_timestamp_seconds").count(), count);
            assert!(matches!(count, 0 | 3));
        }
        let all = listed(&both[0].0)?;
        assert_eq!(["Directory", "Ext4", "Block"].map(|name| of(&all, name).len()), [1; 3]);
        assert_eq!(checkup(sandbox, &both[1].0)?.statuses("backup.volumes"), ["ok"; 3]);
        Ok(())
    })
}

#[test]
fn a_failure_shows_in_the_metrics_and_in_doctor_until_a_backup_succeeds() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("repository", "tmpfs", 4 * MIB)?;
        let settings = Repository::with_cheap_key(sandbox)?.on(sandbox.driver()).flags(["--backup-schedule", "1s"]);
        let (driver, port) = watched(sandbox, settings)?;
        let volume = filled(&driver, "data", Kind::Directory, BULK)?;
        let labels = [("volume", &*volume.id)];

        let scrape = port.scrape_until(|scrape| scrape.value("stowage_backup_failed", &labels) == Some(1))?;

        assert!(!scrape.has("stowage_backup_last_good_timestamp_seconds"));
        port.scrape_until(|scrape| scrape.value("stowage_backup_overdue", &labels) == Some(1))?;
        checkup(sandbox, &driver)?.expect("backup.volumes", "failure", &["data has no good backup", "No space left"]);

        cmd!("mount", "-o", "remount,size=64M", disk.path())?;

        let scrape = port.scrape_until(|scrape| scrape.value("stowage_backup_failed", &labels) == Some(0))?;
        assert!(scrape.value("stowage_backup_last_good_timestamp_seconds", &labels) > Some(0));
        Ok(())
    })
}
