//! Many callers at once, and what one volume's slow work costs the others.

use std::fs;
use std::thread;

use crate::Options;
use crate::harness::*;
use crate::lifecycle::{self, at_once};
use crate::report::{Row, Target};
use crate::turns::{in_turns, timed};

const CALLERS: usize = 64;
const LIFECYCLES: usize = CALLERS * 20;
const ROUNDS: usize = 100;
const COPIES: usize = 9;
const COPIED_BYTES: usize = 256 << 20;
/// What still counts as no delay.
const UNDELAYED: Target = Target::AtMost(1.3);

pub fn run(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    Ok(vec![all_at_once(sandbox)?, beside_formats(sandbox)?, beside_a_copy(sandbox)?])
}

fn all_at_once(sandbox: &Sandbox) -> Result<Row> {
    let driver = sandbox.node("busy").start()?;
    let clients: Vec<_> = (0..CALLERS).map(|_| Client::new(driver.socket(), driver.kubelet())).collect();
    let mut errors = Vec::new();
    let seconds = timed(|| {
        errors = at_once(CALLERS, LIFECYCLES, |number| Ok(lifecycle::through(&clients[number % CALLERS]).err()))?;
        Ok(())
    })?;
    let failures = errors.iter().flatten().inspect(|error| eprintln!("{error:#}")).count();
    let row = Row::new(format!("{CALLERS} callers at once"), failures as f64, "errors", Target::AtMost(0.0));
    Ok(row.detail(format!("{LIFECYCLES} lifecycles, {:.0} a second", LIFECYCLES as f64 / seconds)))
}

/// All callers but one wait for a `mkfs` that does not end.
fn beside_formats(sandbox: &Sandbox) -> Result<Row> {
    let (stuck, idle) = (sandbox.node("stuck").start()?, sandbox.node("idle").start()?);
    let mkfs = stuck.hold_tool("mkfs.ext4")?;
    let stage = |number| Ok(stuck.spawn(stuck.stage_request(&stuck.create(&format!("slow-{number}"), Kind::Ext4)?)));
    let stages = (1..CALLERS).map(stage).collect::<Result<Vec<_>>>()?;
    wait_until("every format has begun", || Ok(mkfs.calls()? == stages.len()))?;

    let [beside, alone] = in_turns(ROUNDS, [&mut || lifecycle::through(&stuck), &mut || lifecycle::through(&idle)])?;

    ensure!(!stages.iter().any(Pending::is_finished), "a format ended before the measurement did");
    let work = format!("Lifecycle beside {} stuck formats", stages.len());
    mkfs.release()?;
    stages.into_iter().try_for_each(|stage| stage.wait().map(drop))?;
    Ok(Row::ratio(work, &beside, &alone, "times an idle driver", UNDELAYED))
}

/// Any copy competes for the disk. The baseline has `cp` make the same one, which leaves the delay that the driver adds.
fn beside_a_copy(sandbox: &Sandbox) -> Result<Row> {
    let driver = sandbox.node("copying").start()?;
    let source = driver.create("source", Kind::Directory)?;
    let (bulk, copy) = (driver.mount(&source)?.join("bulk"), sandbox.path("copy"));
    fs::write(&bulk, vec![1; COPIED_BYTES])?;
    cmd!("sync", bulk)?;

    let mut by_driver = || {
        let (seconds, snapshot) = mean_lifecycle_during(&driver, || Ok(driver.snapshot("copy", &source)?))?;
        driver.delete_snapshot(&snapshot)?;
        Ok(seconds)
    };
    let mut by_cp = || {
        let (seconds, _) = mean_lifecycle_during(&driver, || cmd!("cp", bulk, copy).and_then(|_| cmd!("sync", copy)))?;
        fs::remove_file(&copy)?;
        Ok(seconds)
    };
    let [by_driver, by_cp] = in_turns(COPIES, [&mut by_driver, &mut by_cp])?;
    let work = format!("Lifecycle beside a snapshot of {} MiB", COPIED_BYTES >> 20);
    Ok(Row::ratio(work, &by_driver, &by_cp, "times that beside `cp`", UNDELAYED))
}

/// A median would hide one long stall.
fn mean_lifecycle_during<T: Send>(client: &Client, work: impl FnOnce() -> Result<T> + Send) -> Result<(f64, T)> {
    thread::scope(|scope| {
        let work = scope.spawn(work);
        let mut times = vec![lifecycle::through(client)?];
        while !work.is_finished() {
            times.push(lifecycle::through(client)?);
        }
        Ok((times.iter().sum::<f64>() / times.len() as f64, work.join().expect("the work does not panic")?))
    })
}
