//! Kills a driver at random instants while one tenant for each kind of volume keeps it busy.

mod tenant;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, thread};

use tenant::Tenant;

use crate::harness::*;

const LONGEST_LIFE: Duration = Duration::from_millis(600);

#[derive(Debug, Default)]
pub struct Counts {
    /// Calls that were answered before a kill, by kind of call.
    pub acknowledged: BTreeMap<&'static str, usize>,
    pub interrupted: BTreeMap<&'static str, usize>,
    /// Volumes and snapshots that were read back after a restart.
    pub contents_checked: usize,
}

/// The seed fixes the tenants' choices and the time of each kill, though not how far the driver gets by then.
pub fn run(sandbox: &Sandbox, kills: usize, seed: u64) -> Result<Counts> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut driver = sandbox.driver().start()?;
    let mut tenants = Kind::ALL.map(|kind| Tenant::new(driver.client(), kind, random.fork()));
    all_at_once(&mut tenants, Tenant::move_in, || Ok(()))?;

    for kill in 1..=kills {
        let life = LONGEST_LIFE.mul_f64(random.f64());
        kill_and_recover(&mut driver, &mut tenants, life).with_context(|| format!("kill {kill} of seed {seed}"))?;
    }

    all_at_once(&mut tenants, Tenant::move_out, || Ok(()))?;
    driver.expect_nothing_attached(sandbox)?;
    for folder in ["volumes", "snapshots", "tmp", "frozen", "rescued"] {
        wait_until(&format!("{folder} is empty"), || Ok(driver.pool_entries(folder)?.is_empty()))?;
    }
    Ok(tenants.iter().fold(Counts::default(), |total, tenant| total.plus(&tenant.counts)))
}

fn kill_and_recover(driver: &mut Driver, tenants: &mut [Tenant], life: Duration) -> Result<()> {
    let killed = AtomicBool::new(false);
    let kill = || {
        thread::sleep(life);
        killed.store(true, Ordering::SeqCst);
        driver.kill()
    };
    all_at_once(tenants, |tenant| tenant.work_until(&killed), kill)?;

    driver.restart()?;
    driver.probe()?;
    all_at_once(tenants, Tenant::recover, || Ok(()))?;

    let mut listed = BTreeSet::from_iter(driver.list()?);
    listed.extend(driver.list_snapshots()?.into_iter().map(|snapshot| snapshot.snapshot_id));
    let expected: BTreeSet<_> = tenants.iter().flat_map(Tenant::ids).collect();
    ensure!(listed == expected, "the driver lists {listed:?}, but the tenants have {expected:?}");
    Ok(())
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
        write!(out, "volumes and snapshots read back after a restart: {}", self.contents_checked)
    }
}
