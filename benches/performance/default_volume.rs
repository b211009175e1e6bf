//! The volume that a request with no parameters gets: the time of its life, and the driver's memory with many.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::Options;
use crate::containers::{self, Caller};
use crate::harness::*;
use crate::lifecycle::{self, at_once};
use crate::report::{Row, Target};
use crate::turns::in_turns;

const ROUNDS: usize = 100;
const VOLUMES: usize = 1000;
const FILLING_CALLERS: usize = 8;

/// Fails unless it is a reserved image, so that no figure is of another kind by mistake.
pub fn create(driver: &Driver, name: &str, bytes: i64) -> Result<Volume> {
    let volume = driver.create_with(NewVolume::by_default(name).size(bytes))?;
    let image = fs::metadata(driver.image(&volume)).context("the default volume is not an image")?;
    ensure!(image.blocks() * 512 >= image.len(), "the default volume is not reserved");
    Ok(volume)
}

/// The seconds that the six calls take for 1 GiB. Stowage formats it on the way.
fn one_life(client: &Client) -> Result<f64> {
    lifecycle::of(client, |name| NewVolume::by_default(name).size(GIB))
}

pub fn life(sandbox: &Sandbox, options: &Options) -> Result<Vec<Row>> {
    let driver = containers::stowage(sandbox, "stowage", Caller::Visible)?;
    driver.delete(&create(&driver, "sample", GIB)?)?;
    let work = "Lifecycle of a default volume of 1 GiB";

    let [image, directory] = in_turns(ROUNDS, [&mut || one_life(&driver), &mut || lifecycle::through(&driver)])?;
    let mut rows = vec![Row::ratio(work, &image, &directory, "times stowage's directory", Target::None)];

    if let Some(program) = &options.peer {
        let peer = containers::hostpath(sandbox, "hostpath", program)?;
        let [ours, theirs] = in_turns(ROUNDS, [&mut || one_life(&driver), &mut || one_life(&peer.client)])?;
        rows.push(Row::ratio(work, &ours, &theirs, "times hostpath's directory", Target::AtMost(1.0)));
    }
    Ok(rows)
}

/// Of a process that has made its volumes, run lifecycles and listed the pool.
pub fn memory(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    // The disk's own file is sparse, so what is reserved on it takes no room on the machine.
    let disk = sandbox.disk("disk", "ext4", 32 * GIB)?;
    let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
    // The driver rounds one byte up to its smallest size.
    let volumes = at_once(FILLING_CALLERS, VOLUMES, |number| create(&driver, &format!("idle-{number}"), 1))?;
    (0..ROUNDS).try_for_each(|_| lifecycle::of(&driver, |name| NewVolume::by_default(name).size(1)).map(drop))?;
    ensure!(driver.list()?.len() == VOLUMES, "the list lacks volumes");

    let Usage { resident_kib, anonymous_kib, .. } = Usage::of(driver.pid())?;
    let [resident, anonymous] = [resident_kib, anonymous_kib].map(|kib| kib as f64 / 1024.0);
    let row = Row::new("Resident memory, 1,000 default volumes", resident, "MiB", Target::AtMost(15.0));
    let size = volumes[0].created.capacity_bytes / MIB;
    Ok(vec![row.detail(format!("{anonymous:.1} MiB of it anonymous; each volume has {size} MiB"))])
}
