//! Snapshots: how long a writer waits on a pool with reflinks, and how a copy without them compares with `cp`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use crate::Options;
use crate::harness::{Disk, Driver, GIB, Kind, MIB, NewVolume, Result, Sandbox, Volume, cmd, ensure};
use crate::report::{Row, Target};
use crate::turns::{Samples, in_turns, timed};

const ROUNDS: usize = 5;
const BLOCK: u64 = 4096;

/// A sparse ext4 image, which is the kind that gets a reflink, and what is in it when the snapshot starts.
struct Image {
    work: &'static str,
    size: i64,
    data: i64,
    /// Blocks that are written far apart, so that each is an extent of the image.
    scattered: u64,
    dirty: i64,
}

const LARGE: Image = Image { work: "", size: 10 * GIB, data: 0, scattered: 0, dirty: 0 };
const IMAGES: [Image; 5] = [
    Image { work: "100 MiB image", size: 100 * MIB, ..LARGE },
    Image { work: "10 GiB image with 4 GiB of data", data: 4 * GIB, ..LARGE },
    Image { work: "10 GiB image with 512 MiB of dirty pages", dirty: 512 * MIB, ..LARGE },
    Image { work: "10 GiB image in 10,000 extents", scattered: 10_000, ..LARGE },
    Image { work: "10 GiB image in 100,000 extents", scattered: 100_000, ..LARGE },
];

pub fn pauses(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let disk = direct_disk(sandbox, "xfs")?;
    let driver = sandbox.driver().pool(disk.path()).start()?;
    IMAGES.iter().map(|image| pause(&driver, image)).collect()
}

fn pause(driver: &Driver, image: &Image) -> Result<Row> {
    let volume = driver.create_with(NewVolume::new(image.work, Kind::Ext4).size(image.size))?;
    let target = driver.mount(&volume)?;
    fill(&target.join("data"), image.data)?;
    scatter(&target.join("scattered"), image.scattered)?;
    let log = File::create(target.join("log"))?;
    let prepare = || cmd!("sync", "--file-system", target).and_then(|_| fill(&target.join("dirty"), image.dirty));

    let mut snapshot = || {
        prepare()?;
        let (wait, snapshot) = longest_write(&log, || Ok(driver.snapshot("copy", &volume)?))?;
        driver.delete_snapshot(&snapshot)?;
        Ok(wait)
    };
    let mut by_hand = || {
        prepare()?;
        let script = r#"fsfreeze --freeze "$0"; cp --reflink=always "$1" "$2"; fsfreeze --unfreeze "$0""#;
        let copy = driver.pool().join("by-hand");
        let (wait, _) = longest_write(&log, || cmd!("sh", "-ec", script, target, driver.image(&volume), copy))?;
        fs::remove_file(copy)?;
        Ok(wait)
    };
    let [ours, plain] = in_turns(ROUNDS, [&mut snapshot, &mut by_hand])?;

    drop(log);
    driver.unmount(&volume)?;
    driver.delete(&volume)?;
    let worst = Samples(vec![ours.0.iter().copied().fold(0.0, f64::max)]);
    let work = format!("A writer's pause in a snapshot: {}", image.work);
    let detail = format!("{worst} at worst; {:.2} times the {plain} of fsfreeze and cp", ours.ratio_to(&plain));
    Ok(Row::new(work, ours.median() * 1000.0, "ms", Target::AtMost(100.0)).detail(detail))
}

/// Writes to `log` every millisecond during `work`, and returns the seconds that the slowest write took.
fn longest_write<T>(log: &File, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| -> Result<f64> {
            let mut longest = 0.0;
            while !done.load(Ordering::Relaxed) {
                longest = timed(|| Ok(log.write_all_at(&[1; BLOCK as usize], 0)?))?.max(longest);
                thread::sleep(Duration::from_millis(1));
            }
            Ok(longest)
        });
        let outcome = work();
        done.store(true, Ordering::Relaxed);
        Ok((writer.join().expect("the writer does not panic")?, outcome?))
    })
}

pub fn without_reflinks(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let disk = direct_disk(sandbox, "ext4")?;
    let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;

    let tree = driver.create_with(NewVolume::new("tree", Kind::Directory).size(GIB))?;
    let data = driver.volume_folder(&tree).join("data");
    for folder in (0..100).map(|number| data.join(number.to_string())) {
        fs::create_dir(&folder)?;
        (0..1000).try_for_each(|number| fs::write(folder.join(number.to_string()), vec![1; 100 + number * 3]))?;
    }
    let files = against_cp("Copy of 100,000 small files", &driver, &tree, &data)?;

    let sparse = driver.create_with(NewVolume::new("sparse", Kind::Block).size(10 * GIB))?;
    let (image, piece) = (File::options().write(true).open(driver.image(&sparse))?, vec![1; MIB as usize]);
    (0..512).try_for_each(|number| image.write_all_at(&piece, number * 20 * MIB as u64))?;
    let image = against_cp("Copy of a 10 GiB image with 512 MiB of data", &driver, &sparse, &driver.image(&sparse))?;
    Ok(files.into_iter().chain(image).collect())
}

/// No copy is deleted, because ext4 is slow to make files among inodes that were freed a moment ago.
fn against_cp(work: &str, driver: &Driver, volume: &Volume, content: &Path) -> Result<[Row; 2]> {
    let sync = || cmd!("sync", "--file-system", content);
    let name = |round| format!("{}-{round}", volume.key());
    let (mut snapshots, mut bare) = (0, Samples::default());
    sync()?;
    let mut snapshot = || {
        snapshots += 1;
        timed(|| Ok(driver.snapshot(&name(snapshots), volume)?))
    };
    let mut cp = || {
        let copy = driver.pool().with_file_name(name(bare.0.len()));
        let copying = timed(|| cmd!("cp", "-a", "--sparse=always", content, copy))?;
        bare.0.push(copying);
        Ok(copying + timed(sync)?)
    };
    let [ours, synced] = in_turns(ROUNDS, [&mut snapshot, &mut cp])?;
    let row =
        |unit, cp| Row::new(work, ours.ratio_to(cp), unit, Target::AtMost(1.0)).detail(format!("{ours} against {cp}"));
    Ok([row("times cp", &bare), row("times cp and sync", &synced)])
}

/// With direct I/O, so that the page cache beneath it does not stand in for a disk.
fn direct_disk(sandbox: &Sandbox, filesystem: &str) -> Result<Disk> {
    let free = rustix::fs::statvfs(sandbox.root()).map(|space| space.f_bavail * space.f_frsize)?;
    ensure!(free > 15 * GIB as u64, "this needs 15 GiB free at {:?}; set TMPDIR to a larger disk", sandbox.root());
    let disk = sandbox.disk("disk", filesystem, 32 * GIB)?;
    cmd!("losetup", "--direct-io=on", cmd!("findmnt", "--noheadings", "--output", "SOURCE", disk.path())?)?;
    Ok(disk)
}

fn fill(path: &Path, bytes: i64) -> Result<()> {
    let (file, piece) = (File::options().write(true).create(true).truncate(false).open(path)?, vec![1; MIB as usize]);
    Ok((0..bytes / MIB).try_for_each(|number| file.write_all_at(&piece, (number * MIB) as u64))?)
}

/// Reserving the space first keeps the gaps, which the filesystem would otherwise close.
fn scatter(path: &Path, blocks: u64) -> Result<()> {
    const STRIDE: u64 = 20 * BLOCK;
    let file = File::create(path)?;
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, (blocks + 1) * STRIDE)?;
    Ok((0..blocks).try_for_each(|number| file.write_all_at(&[1; BLOCK as usize], number * STRIDE))?)
}
