//! `fio` in a default volume against a directory of the same pool, and what the page cache holds of the image.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use crate::harness::{self, Context, GIB, Kind, MIB, Result, Sandbox, cmd, ensure};
use crate::report::{Row, Target};
use crate::turns::in_turns;
use crate::{Options, default_volume};

const ROUNDS: usize = 5;
const FILE_BYTES: i64 = 512 * MIB;

/// A description, and fio's `rw`, `bs` and `iodepth`.
type Job = (&'static str, &'static str, &'static str, u32);

pub const JOBS: [Job; 6] = [
    ("4k random reads, one at a time", "randread", "4k", 1),
    ("4k random reads, 32 at a time", "randread", "4k", 32),
    ("4k random writes, one at a time", "randwrite", "4k", 1),
    ("4k random writes, 32 at a time", "randwrite", "4k", 32),
    ("1M sequential reads, 8 at a time", "read", "1M", 8),
    ("1M sequential writes, 8 at a time", "write", "1M", 8),
];

pub fn run(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    cmd!("fio", "--version").context("this benchmark needs fio; install the package fio")?;
    let driver = sandbox.driver().start()?;
    let volume = default_volume::create(&driver, "image", 2 * GIB)?;
    let inside = driver.mount(&volume)?.join("file");
    let beside = driver.mount(&driver.create("directory", Kind::Directory)?)?.join("file");
    let mut rows = compare(&inside, &beside, &JOBS, FILE_BYTES, "of the pool's speed", Target::AtLeast(0.85))?;

    let written = inside.with_file_name("written");
    io::copy(&mut File::open(&inside)?, &mut File::create(&written)?)?;
    File::open(&written)?.sync_all()?;
    let (once, twice) = (cached_mib(&inside)? + cached_mib(&written)?, cached_mib(&driver.image(&volume))?);
    ensure!(once > 0.0, "fincore sees no cached page at all, so the figure would prove nothing");
    let row = Row::new("Page cache of an image after buffered reads and writes", twice, "MiB", Target::AtMost(1.0));
    rows.push(row.detail(format!("the files in it have {once:.0} MiB")));
    Ok(rows)
}

/// Writes both files, and gives a row for each job.
pub fn compare<'a>(
    ours: &Path,
    baseline: &Path,
    jobs: impl IntoIterator<Item = &'a Job>,
    bytes: i64,
    unit: &str,
    target: Target,
) -> Result<Vec<Row>> {
    for file in [ours, baseline] {
        fio(file, bytes, &["--rw=write", "--bs=1M", "--end_fsync=1"])?;
    }
    let measure = |(work, pattern, block, depth): &Job| {
        let job = format!("--rw={pattern} --bs={block} --iodepth={depth} --time_based --runtime=1");
        let job: Vec<_> = job.split(' ').collect();
        let [ours, baseline] = in_turns(ROUNDS, [&mut || fio(ours, bytes, &job), &mut || fio(baseline, bytes, &job)])?;
        let row = Row::new(format!("fio: {work}"), ours.ratio_to(&baseline), unit, target);
        Ok(row.detail(format!("{:.0} against {:.0} a second", ours.median(), baseline.median())))
    };
    jobs.into_iter().map(measure).collect()
}

/// Operations a second, with direct I/O: through the page cache, both sides would measure memory.
fn fio(file: &Path, bytes: i64, job: &[&str]) -> Result<f64> {
    let mut fio = Command::new("fio");
    fio.args(["--name=job", "--ioengine=libaio", "--direct=1", "--output-format=json"]);
    let output = harness::run(fio.arg(format!("--size={bytes}")).args(job).arg("--filename").arg(file))?;
    let report: serde_json::Value = serde_json::from_str(&output)?;
    ["read", "write"].iter().map(|way| report["jobs"][0][way]["iops"].as_f64().context("fio gave no figure")).sum()
}

fn cached_mib(file: &Path) -> Result<f64> {
    Ok(cmd!("fincore", "--bytes", "--noheadings", "--output", "RES", file)?.trim().parse::<f64>()? / MIB as f64)
}
