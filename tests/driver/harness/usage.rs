//! What a process holds and has used, from `/proc`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Pid;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub resident_kib: u64,
    /// The part of resident memory that no file backs.
    pub anonymous_kib: u64,
    pub threads: u64,
    pub descriptors: u64,
    /// Includes the children that it has waited for.
    pub processor_time: Duration,
}

impl Usage {
    pub fn of(pid: Pid) -> Result<Self> {
        let folder = PathBuf::from(format!("/proc/{}", pid.as_raw_nonzero()));
        let status = fs::read_to_string(folder.join("status"))?;
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            value.and_then(|value| value.parse().ok()).with_context(|| format!("{folder:?} has no {name}"))
        };
        let stat = fs::read_to_string(folder.join("stat"))?;
        let (_, after_name) = stat.rsplit_once(')').context("no name in stat")?;
        // utime, stime, cutime and cstime in proc_pid_stat(5).
        let ticks = after_name.split_whitespace().skip(11).take(4).map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        Ok(Self {
            resident_kib: field("VmRSS:")?,
            anonymous_kib: field("RssAnon:")?,
            threads: field("Threads:")?,
            descriptors: fs::read_dir(folder.join("fd"))?.count().try_into()?,
            processor_time: TICK * ticks,
        })
    }
}
