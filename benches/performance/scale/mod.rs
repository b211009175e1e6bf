//! A directory volume's lifecycle, the driver's start and its memory, as the pool grows to 10,000 volumes.

mod plot;

use std::collections::BTreeMap;
use std::fs;

use crate::Options;
use crate::containers::{self, Caller, Hostpath};
use crate::harness::*;
use crate::lifecycle::{self, at_once};
use crate::report::{self, Row, Target};
use crate::turns::{Samples, each_in_turns, in_turns, timed};

const ROUNDS: usize = 100;
const STARTS: usize = 30;
const FILLING_CALLERS: usize = 8;
/// Half at staging paths and half at targets.
const LIVE_MOUNTS: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pool {
    Empty,
    Thousand,
    Crowded,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    /// With six empty calls.
    Floor,
    Stowage,
    Hostpath,
}

type Times = BTreeMap<(Pool, Way), Samples>;

impl Pool {
    const ALL: [Self; 3] = [Self::Empty, Self::Thousand, Self::Crowded];

    fn volumes(self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Thousand => 1000,
            Self::Crowded => 10_000,
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Empty => "empty pool",
            Self::Thousand => "1,000 volumes",
            Self::Crowded => "10,000 volumes, 1,000 mounts",
        }
    }

    fn node(self) -> String {
        format!("stowage-{}", self.volumes())
    }

    fn fill(self, client: &Client) -> Result<Vec<Volume>> {
        at_once(
            FILLING_CALLERS,
            self.volumes(),
            |number| Ok(client.create(&format!("idle-{number}"), Kind::Directory)?),
        )
    }
}

pub fn run(sandbox: &Sandbox, options: &Options) -> Result<Vec<Row>> {
    let volumes = Pool::Crowded.fill(&*sandbox.node(&Pool::Crowded.node()).start()?)?;
    let start = start_to_first_answer(sandbox)?;

    let mut drivers = BTreeMap::new();
    for pool in Pool::ALL {
        drivers.insert(pool, containers::stowage(sandbox, &pool.node(), Caller::Visible)?);
    }
    let mut peers = BTreeMap::new();
    if let Some(program) = &options.peer {
        // It rewrites a file of all its volumes at each call, so filling it further takes too long.
        for pool in [Pool::Empty, Pool::Thousand] {
            let peer = containers::hostpath(sandbox, &format!("hostpath-{}", pool.volumes()), program)?;
            pool.fill(&peer.client)?;
            peers.insert(pool, peer);
        }
    }
    Pool::Thousand.fill(&drivers[&Pool::Thousand])?;
    let crowded = &drivers[&Pool::Crowded];
    at_once(FILLING_CALLERS, LIVE_MOUNTS / 2, |number| Ok(crowded.mount(&volumes[number])?))?;
    ensure!(crowded.mounts()?.len() == LIVE_MOUNTS, "each volume should have two mounts");
    cmd!("sync", "--file-system", sandbox.root())?;

    let times = lifecycles(&drivers, &peers)?;
    fs::write(report::folder()?.join("lifecycle.svg"), plot::draw(&times)?)?;
    let memory = memory(&drivers[&Pool::Thousand], peers.get(&Pool::Thousand))?;
    drop((drivers, peers));
    Ok(lifecycle_rows(&times).into_iter().chain(hidden_caller(sandbox)?).chain([start, memory]).collect())
}

fn lifecycles(drivers: &BTreeMap<Pool, Driver>, peers: &BTreeMap<Pool, Hostpath>) -> Result<Times> {
    let ours = drivers.keys().flat_map(|&pool| [(pool, Way::Floor), (pool, Way::Stowage)]);
    let theirs = peers.keys().map(|&pool| (pool, Way::Hostpath));
    each_in_turns(ROUNDS, ours.chain(theirs), |(pool, way)| match way {
        Way::Floor => floor_and_calls(&drivers[&pool]),
        Way::Stowage => lifecycle::through(&drivers[&pool]),
        Way::Hostpath => lifecycle::through(&peers[&pool].client),
    })
}

fn floor_and_calls(driver: &Driver) -> Result<f64> {
    Ok(lifecycle::floor(driver)? + lifecycle::empty_calls(driver)?)
}

fn lifecycle_rows(times: &Times) -> Vec<Row> {
    let ours = |pool| &times[&(pool, Way::Stowage)];
    let work = |pool: Pool| format!("Lifecycle, {}", pool.label());
    let against_peer = |pool, target| {
        let theirs = times.get(&(pool, Way::Hostpath))?;
        let row = Row::new(work(pool), theirs.ratio_to(ours(pool)), "times as fast as hostpath", target);
        Some(row.detail(format!("{} against {theirs}", ours(pool))))
    };
    let (empty, floor) = (ours(Pool::Empty), &times[&(Pool::Empty, Way::Floor)]);
    let rows = [
        Some(Row::ratio(work(Pool::Empty), empty, floor, "times the floor", Target::AtMost(1.5))),
        against_peer(Pool::Empty, Target::AtLeast(3.0)),
        against_peer(Pool::Thousand, Target::AtLeast(8.0)),
        Some(Row::ratio(work(Pool::Crowded), ours(Pool::Crowded), empty, "times an empty pool", Target::AtMost(1.3))),
    ];
    rows.into_iter().flatten().collect()
}

/// The driver proves a mount in another way when it cannot see its caller.
fn hidden_caller(sandbox: &Sandbox) -> Result<[Row; 2]> {
    let start = |pool: Pool| containers::stowage(sandbox, &pool.node(), Caller::Hidden);
    let (empty, crowded) = (start(Pool::Empty)?, start(Pool::Crowded)?);
    let [floor, empty, crowded] = in_turns(
        ROUNDS,
        [&mut || floor_and_calls(&empty), &mut || lifecycle::through(&empty), &mut || lifecycle::through(&crowded)],
    )?;
    let work = |pool: Pool| format!("Lifecycle, hidden caller, {}", pool.label());
    Ok([
        Row::ratio(work(Pool::Empty), &empty, &floor, "times the floor", Target::None),
        Row::ratio(work(Pool::Crowded), &crowded, &empty, "times an empty pool", Target::None),
    ])
}

/// Without containers, whose own start would hide the driver's.
fn start_to_first_answer(sandbox: &Sandbox) -> Result<Row> {
    let time = |driver: &mut Driver| {
        driver.kill()?;
        timed(|| {
            driver.restart()?;
            Ok(driver.probe()?)
        })
    };
    let (mut crowded, mut empty) =
        (sandbox.node(&Pool::Crowded.node()).start()?, sandbox.node(&Pool::Empty.node()).start()?);
    let [crowded, empty] = in_turns(STARTS, [&mut || time(&mut crowded), &mut || time(&mut empty)])?;
    let work = "Start to first answer, 10,000 volumes";
    Ok(Row::ratio(work, &crowded, &empty, "times an empty pool", Target::AtMost(2.0)))
}

/// Of processes that have made their volumes, run the lifecycles and listed the pool.
fn memory(driver: &Driver, peer: Option<&Hostpath>) -> Result<Row> {
    let mib = |kib: u64| kib as f64 / 1024.0;
    let usage = |client: &Client, pid| {
        ensure!(client.list()?.len() == Pool::Thousand.volumes(), "the list lacks volumes");
        Usage::of(pid)
    };
    let ours = usage(driver, driver.pid())?;
    let mut detail = format!("{:.1} MiB of it anonymous", mib(ours.anonymous_kib));
    if let Some(Hostpath { client, process }) = peer {
        detail += &format!("; hostpath has {:.1} MiB", mib(usage(client, process.pid())?.resident_kib));
    }
    Ok(Row::new("Resident memory, 1,000 directories", mib(ours.resident_kib), "MiB", Target::AtMost(15.0))
        .detail(detail))
}
