//! One folder of a million files: the driver's peak memory in all that walks it, and the time that each step takes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::Options;
use crate::harness::proto::volume_capability::AccessType;
use crate::harness::{Context, Driver, GIB, Kind, NewVolume, Reply, Result, STOWAGE, Sandbox, cmd, ensure};
use crate::report::{Row, Target};
use crate::turns::timed;

const FILES: u64 = 1_000_000;
const MAX_RESIDENT_MIB: f64 = 40.0;
const TIME_LIMIT: Duration = Duration::from_secs(1800);

pub fn run(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    // The pool has room for the inodes of the folder and of one copy.
    let (image, pool) = (sandbox.path("pool.scratch-disk"), sandbox.folder("pool")?);
    fs::File::create_new(&image)?.set_len(8 * GIB as u64)?;
    cmd!("mkfs.ext4", "-q", "-N", (FILES * 5 / 2).to_string(), image)?;
    cmd!("mount", "-o", "loop", image, pool)?;
    // Only this backend gives a volume to a group itself. It copies and deletes as the local one does.
    let driver = sandbox.driver().flags(["--backend", "shared"]).pool(&pool).start()?;
    let mut volume = driver.create("data", Kind::Directory)?;
    let content = driver.content(&volume);
    // The names are as long as a UUID.
    (0..FILES).try_for_each(|number| fs::write(content.join(format!("{number:036}")), ""))?;
    let archive = sandbox.path("data.tar").display().to_string();
    let stowage = |words: &[&str]| {
        crate::harness::run(
            Command::new(STOWAGE).args(words).env("STOWAGE_ENDPOINT", driver.socket()).stdin(Stdio::null()),
        )
    };

    let mut rows = vec![peak("measure", &driver, || stowage(&["volume", "show", "data"]))?];
    rows.push(peak("export", &driver, || stowage(&["volume", "export", "data", &archive]))?);
    let clone = NewVolume::new("clone", Kind::Directory).cloning(&volume);
    rows.push(peak("clone", &driver, || patiently(|| driver.create_with(clone.clone())))?);
    let clone = driver.create_with(clone)?;
    rows.push(peak("delete", &driver, || {
        patiently(|| driver.delete(&clone))?;
        let start = Instant::now();
        while rustix::fs::statvfs(&pool).map(|stats| stats.f_files - stats.f_ffree)? > FILES + 100 {
            ensure!(start.elapsed() < TIME_LIMIT, "the files of a deleted volume are still there");
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    })?);
    if let Some(AccessType::Mount(mount)) = &mut volume.capability.access_type {
        mount.volume_mount_group = "2000".into();
    }
    rows.push(peak("give to a group", &driver, || patiently(|| driver.mount(&volume)))?);
    ensure!(content.metadata()?.gid() == 2000, "the volume was not given to the group");
    rows.push(peak("import", &driver, || stowage(&["volume", "import", "imported", &archive, "--type", "directory"]))?);
    Ok(rows)
}

fn peak<T>(work: &str, driver: &Driver, act: impl FnOnce() -> Result<T>) -> Result<Row> {
    let process = format!("/proc/{}", driver.pid().as_raw_nonzero());
    // This resets the peak. See proc_pid_clear_refs(5).
    fs::write(format!("{process}/clear_refs"), "5")?;
    let before = status_mib(&process, "VmRSS:")?;
    let seconds = timed(act)?;
    let work = format!("One folder of 1,000,000 files: {work}");
    let row = Row::new(work, status_mib(&process, "VmHWM:")?, "MiB", Target::AtMost(MAX_RESIDENT_MIB));
    Ok(row.detail(format!("{before:.1} MiB before; {seconds:.1} s")))
}

fn status_mib(process: &str, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("{process}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kib.with_context(|| format!("{process} has no {field}"))?.parse::<f64>()? / 1024.0)
}

/// Repeats a call that outlasts its deadline, as an orchestrator does.
fn patiently<T>(call: impl Fn() -> Reply<T>) -> Result<T> {
    use tonic::Code::{Aborted, Cancelled, DeadlineExceeded};
    let start = Instant::now();
    loop {
        match call() {
            Err(status)
                if matches!(status.code(), Aborted | Cancelled | DeadlineExceeded) && start.elapsed() < TIME_LIMIT =>
            {
                thread::sleep(Duration::from_millis(100));
            }
            outcome => return Ok(outcome?),
        }
    }
}
