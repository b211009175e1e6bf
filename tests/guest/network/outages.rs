//! The server restarts, or a node loses it.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use super::server::GRACE;
use super::site::{Site, stowage, test_on};
use crate::harness::*;

/// Appends the numbers from zero up, each with an fsync, and counts them.
fn count_into(target: &Path, count: &AtomicUsize, done: &AtomicBool) -> Result<()> {
    let mut file = File::create(target.join("numbers"))?;
    while !done.load(Relaxed) {
        file.write_all(format!("{}\n", count.load(Relaxed)).as_bytes())?;
        file.sync_all()?;
        count.fetch_add(1, Relaxed);
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

test_on!(writers_ride_out_a_restart_of_the_server: Nfs42, Nfs3);
fn writers_ride_out_a_restart_of_the_server(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let volumes = [a.mounted("directory", Kind::Directory)?, a.mounted("image", Kind::Ext4)?];
    let (counts, done) = (<[AtomicUsize; 2]>::default(), AtomicBool::new(false));
    let expect_progress = || {
        let before = counts.each_ref().map(|count| count.load(Relaxed));
        wait_until("both write", || {
            Ok(counts.iter().zip(before).all(|(count, before)| count.load(Relaxed) > before + 2))
        })
    };
    let restart = || {
        expect_progress()?;
        site.server.stop()?;
        b.probe().assert_fails(Code::FailedPrecondition, "does not answer");
        site.server.start()?;
        expect_progress()
    };

    thread::scope(|scope| {
        let writers = [0, 1].map(|index| {
            let (target, count, done) = (&volumes[index].1, &counts[index], &done);
            scope.spawn(move || count_into(target, count, done))
        });
        let restarted = restart();
        done.store(true, Relaxed);
        writers.into_iter().try_for_each(|writer| writer.join().expect("no panic")).and(restarted)
    })?;

    wait_until("both nodes serve again", || {
        Ok(a.create("a", Kind::Directory).is_ok() && b.create("b", Kind::Directory).is_ok())
    })?;
    for ((volume, _), count) in volumes.iter().zip(&counts) {
        b.stage(volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        a.unmount(volume)?;
        let numbers: String = (0..count.load(Relaxed)).map(|number| format!("{number}\n")).collect();
        assert_eq!(fs::read_to_string(b.mount(volume)?.join("numbers"))?, numbers);
        b.unmount(volume)?;
    }
    Ok(())
}

test_on!(a_node_that_is_cut_off_past_the_grace_period_keeps_its_volumes: Nfs42, Nfs3, Smb);
fn a_node_that_is_cut_off_past_the_grace_period_keeps_its_volumes(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let kinds = [Kind::Directory, Kind::Ext4];
    let kinds = if site.share == super::site::Share::Smb { &kinds[..1] } else { &kinds };
    let volumes: Vec<_> = kinds.iter().map(|&kind| a.mounted(&format!("{kind:?}"), kind)).collect::<Result<_>>()?;

    site.set_link(&a, false)?;
    thread::sleep(GRACE * 3 / 2);

    for (volume, _) in &volumes {
        b.stage(volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        b.delete(volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    }
    site.set_link(&a, true)?;
    wait_until("the node is back", || Ok(a.probe().is_ok()))?;
    for (volume, target) in &volumes {
        write_payload(target, "afterwards")?;
        a.unmount(volume)?;
        expect_payload(&b.mount(volume)?, "afterwards")?;
        b.unmount(volume)?;
    }
    Ok(())
}

test_on!(a_released_node_that_returns_cannot_write_the_image_and_reports_the_directory: Nfs42);
fn a_released_node_that_returns_cannot_write_the_image_and_reports_the_directory(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let (directory, old_directory) = a.mounted("directory", Kind::Directory)?;
    let (image, old_image) = a.mounted("image", Kind::Ext4)?;
    let release = || stowage(&b, &["node", "release", "node-a", "--yes"]);
    assert!(release().is_ok_and(|(worked, text)| !worked && text.contains("still answers")));
    site.set_link(&a, false)?;

    assert!(release().is_ok_and(|(worked, text)| worked && text.contains(&directory.id) && text.contains(&image.id)));

    expect_payload(&b.mount(&directory)?, "directory")?;
    wait_until("the server gives up the old lock", || Ok(b.stage(&image).is_ok()))?;
    expect_payload(&b.mount(&image)?, "image")?;
    write_payload(&b.target(&image, "pod"), "new holder")?;

    site.set_link(&a, true)?;
    write_payload(&old_image, "old holder").expect_err("the lock is lost");
    wait_until("the old holder reports the second writer", || {
        Ok(a.stats(&directory, &old_directory)?.volume_condition.is_some_and(|it| it.message.contains("node-b holds")))
    })?;
    a.publish(&directory, "another").assert_fails(Code::FailedPrecondition, "on node node-b");
    a.unmount(&image)?;
    b.unmount(&image)?;
    check_filesystem(&b.image(&image), Kind::Ext4)?;
    expect_payload(&b.mount(&image)?, "new holder")?;
    Ok(b.unmount(&image)?)
}
