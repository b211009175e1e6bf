//! Kills a driver, or cuts its power, at random instants while one tenant for each kind of volume keeps it busy.

pub mod power;
mod tenant;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::RwLock;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use power::PowerSupply;
use rustix::process::Signal;
use tenant::Tenant;

use crate::harness::*;

const LONGEST_LIFE: Duration = Duration::from_millis(600);

#[derive(Debug, Default)]
pub struct Counts {
    /// Calls that were answered before a kill, by kind of call.
    pub acknowledged: BTreeMap<&'static str, usize>,
    pub interrupted: BTreeMap<&'static str, usize>,
    /// Volumes and snapshots that were read back.
    pub contents_checked: usize,
}

/// The seed fixes the tenants' choices and the time of each kill, though not how far the driver gets by then.
pub fn run(sandbox: &Sandbox, kills: usize, seed: u64) -> Result<Counts> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut workload = Workload::new(sandbox.driver().start()?, random.u64(..));
    workload.move_in()?;
    for kill in 1..=kills {
        let life = LONGEST_LIFE.mul_f64(random.f64());
        workload.interrupt(life, Signal::KILL).with_context(|| format!("kill {kill} of seed {seed}"))?;
    }
    workload.move_out()?;
    workload.expect_nothing_left(sandbox)?;
    Ok(workload.counts())
}

/// Marks an error that came up once the power was back.
#[derive(Debug, thiserror::Error)]
#[error("after the power came back")]
pub struct AfterCut;

/// Like [`run`], with power cuts for kills and the pool on a disk with this filesystem.
#[allow(dead_code, reason = "the soak cuts no power")]
pub fn run_with_power_cuts(
    sandbox: &Sandbox,
    settings: DriverBuilder,
    filesystem: &str,
    cuts: usize,
    seed: u64,
) -> Result<Counts> {
    run_with_power_cuts_within(LONGEST_LIFE, sandbox, settings, filesystem, cuts, seed)
}

/// For a slow machine, where the driver needs a longer life to get anywhere.
pub fn run_with_power_cuts_within(
    longest_life: Duration,
    sandbox: &Sandbox,
    settings: DriverBuilder,
    filesystem: &str,
    cuts: usize,
    seed: u64,
) -> Result<Counts> {
    let (power, mut random) = (PowerSupply::new(sandbox, filesystem)?, fastrand::Rng::with_seed(seed));
    let mut workload = Workload::new(settings.pool(power.pool()).start()?, random.u64(..));
    workload.move_in()?;
    // Otherwise a driver that never syncs would fail on the pool's marker alone.
    cmd!("sync", "--file-system", power.pool())?;
    for cut in 1..=cuts {
        let life = longest_life.mul_f64(random.f64());
        workload.cut_power(life, &power).with_context(|| format!("cut {cut} of seed {seed} on {filesystem}"))?;
    }
    workload.move_out()?;
    workload.expect_nothing_left(sandbox)?;
    Ok(workload.counts())
}

/// Whether the driver has been ended. A tenant holds it for reading while it writes to a volume.
#[derive(Default)]
struct Ended(RwLock<bool>);

impl Ended {
    fn is_set(&self) -> bool {
        *self.0.read().expect("tenants do not panic")
    }

    fn set(&self) {
        *self.0.write().expect("tenants do not panic") = true;
    }

    fn unless_set(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let ended = self.0.read().expect("tenants do not panic");
        if *ended { Ok(()) } else { write() }
    }
}

pub struct Workload {
    pub driver: Driver,
    tenants: Vec<Tenant>,
    /// What the driver listed before the tenants moved in.
    others: BTreeSet<String>,
    /// Every other kill takes the guardian too, which leaves the thawing to the restart.
    spares_guardian: bool,
}

impl Workload {
    pub fn new(driver: Driver, seed: u64) -> Self {
        Self::of(&Kind::ALL, driver, seed)
    }

    pub fn of(kinds: &[Kind], driver: Driver, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let tenants = kinds.iter().map(|&kind| Tenant::new(driver.client(), kind, random.fork())).collect();
        Self { driver, tenants, others: BTreeSet::new(), spares_guardian: false }
    }

    pub fn move_in(&mut self) -> Result<()> {
        self.others = self.listed()?;
        all_at_once(&mut self.tenants, Tenant::move_in, || Ok(()))
    }

    /// Works for a while, in which every call must succeed, and reads everything back.
    #[allow(dead_code, reason = "only the soak leaves the driver alive")]
    pub fn work(&mut self, time: Duration) -> Result<()> {
        let (start, killed) = (Instant::now(), Ended::default());
        all_at_once(&mut self.tenants, |tenant| tenant.work_until(|| start.elapsed() > time, &killed), || Ok(()))?;
        self.check()
    }

    /// Works for `life`, ends the driver with `signal` in the midst of it, starts another, and reads everything back.
    pub fn interrupt(&mut self, life: Duration, signal: Signal) -> Result<()> {
        let spares_guardian = self.spares_guardian;
        self.spares_guardian = !spares_guardian;
        self.work_then(life, |driver| {
            if signal == Signal::KILL && !spares_guardian {
                return driver.kill_with_guardian();
            }
            driver.signal(signal)?;
            let status = driver.wait()?;
            ensure!(signal == Signal::KILL || status.success(), "the driver ended with {status}");
            Ok(())
        })?;
        self.start_again()
    }

    fn cut_power(&mut self, life: Duration, power: &PowerSupply) -> Result<()> {
        self.work_then(life, |driver| power.cut(driver))?;
        power.reboot(&self.driver)?;
        self.tenants.iter_mut().for_each(Tenant::forget_mounts);
        self.start_again().context(AfterCut)?;
        all_at_once(&mut self.tenants, Tenant::move_in, || Ok(()))
    }

    fn work_then(&mut self, life: Duration, end: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        let killed = Ended::default();
        let kill = || {
            thread::sleep(life);
            killed.set();
            end(&mut self.driver)
        };
        all_at_once(&mut self.tenants, |tenant| tenant.work_until(|| killed.is_set(), &killed), kill)
    }

    fn start_again(&mut self) -> Result<()> {
        self.driver.restart()?;
        self.driver.probe()?;
        self.check()
    }

    pub fn move_out(&mut self) -> Result<()> {
        all_at_once(&mut self.tenants, Tenant::move_out, || Ok(()))
    }

    pub fn expect_nothing_left(&self, sandbox: &Sandbox) -> Result<()> {
        self.driver.expect_nothing_attached(sandbox)?;
        for folder in ["volumes", "snapshots", "tmp", "frozen", "rescued"] {
            wait_until(&format!("{folder} is empty"), || Ok(self.driver.pool_entries(folder)?.is_empty()))?;
        }
        Ok(())
    }

    pub fn counts(&self) -> Counts {
        self.tenants.iter().fold(Counts::default(), |total, tenant| total.plus(&tenant.counts))
    }

    fn check(&mut self) -> Result<()> {
        all_at_once(&mut self.tenants, Tenant::recover, || Ok(()))?;
        let listed = self.listed()?;
        let expected: BTreeSet<_> = self.tenants.iter().flat_map(Tenant::ids).chain(self.others.clone()).collect();
        ensure!(listed == expected, "the driver lists {listed:?}, but should have {expected:?}");
        Ok(())
    }

    fn listed(&self) -> Result<BTreeSet<String>> {
        let snapshots = self.driver.list_snapshots()?.into_iter().map(|snapshot| snapshot.snapshot_id);
        Ok(self.driver.list()?.into_iter().chain(snapshots).collect())
    }
}

/// Runs `job` on a thread for each tenant, and `meanwhile` on this one.
fn all_at_once(
    tenants: &mut [Tenant],
    job: impl Fn(&mut Tenant) -> Result<()> + Sync,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let start = |tenant| scope.spawn(|| job(tenant));
        let threads: Vec<_> = tenants.iter_mut().map(start).collect();
        meanwhile()?;
        threads.into_iter().try_for_each(|thread| thread.join().expect("tenants do not panic"))
    })
}

impl Counts {
    fn plus(mut self, other: &Self) -> Self {
        for (total, more) in
            [(&mut self.acknowledged, &other.acknowledged), (&mut self.interrupted, &other.interrupted)]
        {
            more.iter().for_each(|(call, count)| *total.entry(call).or_default() += count);
        }
        self.contents_checked += other.contents_checked;
        self
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{:16} acknowledged  interrupted", "call")?;
        for call in self.acknowledged.keys().chain(self.interrupted.keys()).collect::<BTreeSet<_>>() {
            let count = |counts: &BTreeMap<_, usize>| counts.get(call).copied().unwrap_or_default();
            writeln!(out, "{call:16} {:12} {:12}", count(&self.acknowledged), count(&self.interrupted))?;
        }
        write!(out, "volumes and snapshots read back: {}", self.contents_checked)
    }
}
