//! Keeps a driver at mixed work, with restarts, and fails if what it holds grows.
//!
//! As root: `cargo bench --bench soak [-- MINUTES]`. The default is an hour.

#[path = "../tests/driver/harness/mod.rs"]
mod harness;
#[allow(dead_code, reason = "the soak sets its own schedule")]
#[path = "../tests/driver/crash/workload/mod.rs"]
mod workload;

use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::*;
use rustix::process::{Signal, getpid};
use workload::Workload;

/// Long enough for a leak within one process to show.
const LONG_LIFE_MINUTES: u32 = 10;
const FEWEST_SAMPLES_IN_A_LIFE: usize = 3;
const BURST: Duration = Duration::from_secs(1);
/// Directory volumes are cheap, so many calls fit in the share of the processor.
const BRIEF_VOLUMES_IN_A_BURST: usize = 50;
/// Longer than the driver keeps an idle thread.
const SHORTEST_REST: Duration = Duration::from_secs(12);
/// Of one core, for the driver, its tools and the callers together.
const PROCESSOR_SHARE: f64 = 0.08;
/// The allocator keeps some of what the busiest moment so far needed.
const MEMORY_SLACK_KIB: u64 = 512;

/// What is held at a quiet point, when only the lasting volumes exist.
struct Sample {
    usage: Usage,
    mounts: usize,
    loop_devices: usize,
}

fn main() -> Result<()> {
    sandbox(|sandbox| {
        let minutes = std::env::args().skip(1).find(|word| word != "--bench");
        let minutes: u32 = minutes.map_or(Ok(60), |word| word.parse()).context("give a whole number of minutes")?;
        soak(sandbox, minutes)
    })
}

fn soak(sandbox: &Sandbox, minutes: u32) -> Result<()> {
    let start = Instant::now();
    let mut workload = Workload::new(sandbox.driver().start()?, 1);
    let lasting = Kind::ALL.map(|kind| workload.driver.mounted(&format!("{kind:?}"), kind));
    let lasting = lasting.into_iter().collect::<Result<Vec<_>>>()?;
    let first = Sample::take(sandbox, &workload.driver)?;

    println!("life  seconds  resident KiB  anonymous KiB  threads  descriptors  mounts  loop devices");
    let life_count = minutes.div_ceil(LONG_LIFE_MINUTES).max(1);
    let (mut lives, mut brief_volumes) = (Vec::new(), 0);
    for life in 1..=life_count {
        restart_under_load(&mut workload)?;
        let end = Duration::from_secs(60) * minutes * life / life_count;
        let mut usages = Vec::new();
        while start.elapsed() < end || usages.len() < FEWEST_SAMPLES_IN_A_LIFE {
            workload.move_in()?;
            workload.work(BURST)?;
            workload.move_out()?;
            for _ in 0..BRIEF_VOLUMES_IN_A_BURST {
                brief_volumes += 1;
                workload.driver.use_once(&format!("brief-{brief_volumes}"), Kind::Directory)?;
            }
            for (volume, target) in &lasting {
                workload.driver.stats(volume, target)?;
                expect_payload(target, &format!("{:?}", volume.kind))?;
            }
            rest(&workload.driver, start)?;

            let Sample { usage, mounts, loop_devices } = Sample::take(sandbox, &workload.driver)?;
            let Usage { resident_kib, anonymous_kib, threads, descriptors, .. } = usage;
            let seconds = start.elapsed().as_secs();
            print!("{life:4} {seconds:8} {resident_kib:13} {anonymous_kib:14} ");
            println!("{threads:8} {descriptors:12} {mounts:7} {loop_devices:13}");
            ensure!(mounts == first.mounts, "there were {} mounts at first", first.mounts);
            ensure!(loop_devices == first.loop_devices, "there were {} loop devices at first", first.loop_devices);
            usages.push(usage);
        }
        lives.push(usages);
    }

    for (volume, _) in &lasting {
        workload.driver.unmount(volume)?;
        workload.driver.delete(volume)?;
    }
    workload.expect_nothing_left(sandbox)?;
    let share = processor_time(&workload.driver)?.div_duration_f64(start.elapsed());
    println!("{}\ndirectory volumes used once, besides: {brief_volumes}", workload.counts());
    println!("{:.0?} at {:.0}% of one core", start.elapsed(), share * 100.0);
    expect_flat(&lives)?;
    println!("nothing grew, nothing was lost and nothing was left");
    Ok(())
}

fn restart_under_load(workload: &mut Workload) -> Result<()> {
    workload.move_in()?;
    for signal in [Signal::TERM, Signal::KILL].repeat(2) {
        workload.interrupt(BURST / 2, signal)?;
    }
    workload.move_out()
}

/// Includes the drivers that have ended, since this process waited for them.
fn processor_time(driver: &Driver) -> Result<Duration> {
    Ok(Usage::of(getpid())?.processor_time + Usage::of(driver.pid())?.processor_time)
}

fn rest(driver: &Driver, start: Instant) -> Result<()> {
    let paid_for_at = processor_time(driver)?.div_f64(PROCESSOR_SHARE);
    sleep(paid_for_at.saturating_sub(start.elapsed()).max(SHORTEST_REST));
    Ok(())
}

/// The first third of a life warms it up. Its last third must hold no more than its second, nor than the first life's.
fn expect_flat(lives: &[Vec<Usage>]) -> Result<()> {
    let check = |what: &str, slack: u64, read: fn(&Usage) -> u64| {
        let median_of_third = |life: &[Usage], third: usize| {
            let mut values: Vec<_> =
                life[life.len() * third / 3..life.len() * (third + 1) / 3].iter().map(read).collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        for (number, life) in (1..).zip(lives) {
            let (middle, last) = (median_of_third(life, 1), median_of_third(life, 2));
            ensure!(last <= middle + slack, "{what} grew from {middle} to {last} within life {number}");
            let first = median_of_third(&lives[0], 2);
            ensure!(last <= first + 2 * slack, "{what} grew from {first} in the first life to {last} in life {number}");
        }
        Ok(())
    };
    check("descriptors", 0, |usage| usage.descriptors)?;
    check("threads", 0, |usage| usage.threads)?;
    // The rest of resident memory is the program's file, which cannot leak.
    check("anonymous KiB", MEMORY_SLACK_KIB, |usage| usage.anonymous_kib)
}

impl Sample {
    fn take(sandbox: &Sandbox, driver: &Driver) -> Result<Self> {
        let (mounts, loop_devices) = (sandbox.mounts()?.len(), sandbox.loop_devices()?.len());
        Ok(Self { usage: Usage::of(driver.pid())?, mounts, loop_devices })
    }
}
