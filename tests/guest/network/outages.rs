//! The server restarts, or a node loses it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use super::server::GRACE;
use super::site::{Share, Site, stowage, test_on};
use crate::harness::*;

/// Writes the numbers from zero up, each with an fsync. It is a process, since the test could start no program while it
/// had a file open on a stopped server.
struct Writer {
    process: Process,
    /// It has a byte for each number that is synced.
    tally: PathBuf,
}

impl Writer {
    fn start(target: &Path, tally: PathBuf) -> Result<Self> {
        let script = r#"n=0; until [ -e "$2.stop" ]; do
            printf '%07d\n' $n | dd of="$1/numbers" bs=8 seek=$n conv=notrunc,fsync status=none
            printf . >>"$2"; n=$((n + 1)); sleep 0.1
        done"#;
        fs::write(&tally, "")?;
        Ok(Self {
            process: Process::spawn(Command::new("sh").args(["-ec", script, "sh"]).args([target, &tally]))?,
            tally,
        })
    }

    fn expect_progress(&self) -> Result<()> {
        let before = self.tally.metadata()?.len();
        wait_until("it writes", || Ok(self.tally.metadata()?.len() > before + 2))
    }

    /// Returns what the file must hold.
    fn finish(mut self) -> Result<String> {
        fs::write(self.tally.with_added_extension("stop"), "")?;
        ensure!(self.process.wait()?.success(), "a write failed");
        Ok((0..self.tally.metadata()?.len()).map(|number| format!("{number:07}\n")).collect())
    }
}

/// Soon after an outage, a node may give up its record of a mount only some time after the unmount.
fn hand_over(volume: &Volume, from: &Driver, to: &Driver) -> Result<PathBuf> {
    from.unmount(volume)?;
    wait_until("the volume is free", || Ok(to.stage(volume).is_ok()))?;
    Ok(to.mount(volume)?)
}

test_on!(writers_ride_out_a_restart_of_the_server: Nfs42, Nfs3);
fn writers_ride_out_a_restart_of_the_server(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let mut writers = Vec::new();
    for (name, kind) in [("directory", Kind::Directory), ("image", Kind::Ext4)] {
        let (volume, target) = a.mounted(name, kind)?;
        let writer = Writer::start(&target, site.sandbox.path(name))?;
        writer.expect_progress()?;
        writers.push((volume, writer));
    }

    site.server.stop()?;
    let probe = b.probe();
    site.server.start()?;

    probe.assert_fails(Code::FailedPrecondition, "does not answer");
    writers.iter().try_for_each(|(_, writer)| writer.expect_progress())?;
    for node in [&a, &b] {
        wait_until("the node serves again", || Ok(node.create(node.node_id(), Kind::Directory).is_ok()))?;
    }
    for (volume, writer) in writers {
        let numbers = writer.finish()?;
        b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        assert_eq!(fs::read_to_string(hand_over(&volume, &a, &b)?.join("numbers"))?, numbers);
        b.unmount(&volume)?;
    }
    Ok(())
}

test_on!(a_node_that_is_cut_off_past_the_grace_period_keeps_its_volumes: Nfs42, Nfs3, Smb);
fn a_node_that_is_cut_off_past_the_grace_period_keeps_its_volumes(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let kinds = [Kind::Directory, Kind::Ext4];
    let kinds = if site.share == Share::Smb { &kinds[..1] } else { &kinds };
    let volumes: Vec<_> = kinds.iter().map(|&kind| a.mounted(&format!("{kind:?}"), kind)).collect::<Result<_>>()?;

    // Any server holds up an open while it waits for the silent node to give up what it has cached.
    b.retry_on("does not answer");
    site.set_link(&a, false)?;
    thread::sleep(GRACE * 3 / 2);

    for (volume, _) in &volumes {
        b.stage(volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        b.delete(volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    }
    site.set_link(&a, true)?;
    wait_until("the node is back", || Ok(a.probe().is_ok()))?;
    for (volume, target) in &volumes {
        let later = fs::create_dir(target.join("later")).map_err(Into::into);
        let written = later.and_then(|()| write_payload(&target.join("later"), "later"));
        // NFS 4 refuses an image's writes once the node has lost its lock.
        if written.is_err() {
            assert!(volume.kind == Kind::Ext4 && site.share == Share::Nfs42, "{written:?}");
            let condition = a.stats(volume, target)?.volume_condition.unwrap_or_default();
            assert!(condition.abnormal && condition.message.contains("lost its lock"), "{condition:?}");
        }
        let target = hand_over(volume, &a, &b)?;
        expect_payload(&target, &format!("{:?}", volume.kind))?;
        if written.is_ok() {
            expect_payload(&target.join("later"), "later")?;
        }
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
