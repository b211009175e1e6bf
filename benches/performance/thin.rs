//! A volume in an LVM thin pool against the same filesystem on a bare disk. Both disks are the guest's.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::Options;
use crate::harness::{Driver, GIB, MIB, NewVolume, Result, Sandbox, ThinPool, Volume, cmd, wait_until};
use crate::io::{JOBS, compare};
use crate::machine::ScsiDisk;
use crate::pgbench::Server;
use crate::report::{Row, Target};
use crate::turns::{in_turns, timed};

const ROUNDS: usize = 5;
const UNIT: &str = "of the bare disk's rate";
const TARGET: Target = Target::AtLeast(0.9);
/// The emulator would take minutes to fill larger tables.
const SCALE: u32 = 2;

pub fn run(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let (pooled, bare) = (ScsiDisk::new(12 * GIB)?, ScsiDisk::new(GIB)?);
    let thin_pool = ThinPool::on(sandbox, &pooled.attach()?.to_string_lossy(), 11 * GIB)?;
    thin_pool.lvm("lvcreate", &["--thin", "--virtualsize=512m", "--name=by_hand", &thin_pool.path("thin")])?;
    let by_hand = formatted(sandbox, "by-hand", &Path::new("/dev").join(thin_pool.path("by_hand")))?;
    let beside = formatted(sandbox, "bare", &bare.attach()?)?;
    let driver = sandbox.driver().flags([ThinPool::flag(sandbox)]).start()?;
    let (volume, inside) = mounted(&driver, "speed", GIB)?;

    let random = JOBS.iter().filter(|(_, _, block, _)| *block == "4k");
    let mut rows = compare(&inside.join("file"), &beside.join("file"), random.clone(), 128 * MIB, UNIT, TARGET)?;
    let unit = "of the rate of a thin volume made by hand";
    rows.extend(compare(&inside.join("file"), &by_hand.join("file"), random, 128 * MIB, unit, TARGET)?);
    let servers = [("thin-server", &inside), ("bare-server", &beside)];
    let [thin, plain] = servers.map(|(home, folder)| Server::start(sandbox.path(home), folder, SCALE));
    rows.push(thin?.compare(&plain?, UNIT, TARGET)?);

    let (small, large) = (mounted(&driver, "small", 3 * GIB)?, mounted(&driver, "large", 3 * GIB)?);
    fill(&small.1, 64).and_then(|()| fill(&large.1, 2048))?;
    let [little, much] = in_turns(ROUNDS, [&mut || snapshot(&driver, &small.0), &mut || snapshot(&driver, &large.0)])?;
    rows.push(Row::ratio("A snapshot of 2 GiB", &much, &little, "times that of 64 MiB", Target::AtMost(1.2)));

    [volume, small.0, large.0].iter().try_for_each(|volume| driver.unmount(volume))?;
    Ok(rows)
}

fn formatted(sandbox: &Sandbox, name: &str, device: &Path) -> Result<PathBuf> {
    let folder = sandbox.folder(name)?;
    cmd!("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", device)?;
    cmd!("mount", device, folder).map(|_| folder)
}

fn mounted(driver: &Driver, name: &str, bytes: i64) -> Result<(Volume, PathBuf)> {
    let volume = driver.create_with(NewVolume::by_default(name).parameter("pool", "lvm").size(bytes))?;
    Ok((volume.clone(), driver.mount(&volume)?))
}

fn fill(target: &Path, mib: usize) -> Result<()> {
    let (mut file, piece) = (File::create(target.join("data"))?, vec![1; 1 << 20]);
    (0..mib).try_for_each(|_| file.write_all(&piece))?;
    Ok(file.sync_all()?)
}

fn snapshot(driver: &Driver, volume: &Volume) -> Result<f64> {
    let seconds = timed(|| Ok(driver.snapshot("snapshot", volume)?))?;
    driver.list_snapshots()?.iter().try_for_each(|snapshot| driver.delete_snapshot(snapshot))?;
    wait_until("the snapshot is gone", || Ok(driver.pool_entries("pools/lvm/tmp")?.is_empty()))?;
    Ok(seconds)
}
