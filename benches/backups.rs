//! Times backups and restores against restic's. As root, with restic on PATH: `cargo bench --bench backups`.
//! `-- MIB FILES ROUNDS` changes the sizes.

#[path = "../tests/driver/harness/mod.rs"]
mod harness;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use harness::*;

/// The seconds that something took, and the most memory in MiB that it had.
#[derive(Clone, Copy)]
struct Cost(f64, f64);

fn main() -> Result<()> {
    let given: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let [mib, files, rounds] =
        [(0, 2048), (1, 100_000), (2, 3)].map(|(at, default)| *given.get(at).unwrap_or(&default));
    sandbox(|sandbox| {
        println!("{}\ndata          work            stowage            restic", cmd!("restic", "version")?);
        measure(sandbox, &format!("{mib} MiB"), &mixed_sizes(mib << 20), rounds)?;
        measure(sandbox, &format!("{files} files"), &vec![4096; files], rounds)
    })
}

/// As many files of each order of magnitude, from 1 KiB to 8 MiB.
fn mixed_sizes(mut left: usize) -> Vec<usize> {
    let (mut random, mut sizes) = (fastrand::Rng::with_seed(1), Vec::new());
    while left > 0 {
        let size = left.min((10.0 + 13.0 * random.f64()).exp2() as usize);
        sizes.push(size);
        left -= size;
    }
    sizes
}

/// Every second file is text of 16 letters, and the others are random.
fn write_file(target: &Path, number: usize, size: usize, random: &mut fastrand::Rng) -> Result<()> {
    let (folder, mut content) = (target.join((number / 1000).to_string()), vec![0; size]);
    random.fill(&mut content);
    content.iter_mut().filter(|_| number.is_multiple_of(2)).for_each(|byte| *byte = b'a' + *byte % 16);
    Ok(fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(number.to_string()), content))?)
}

fn measure(sandbox: &Sandbox, label: &str, sizes: &[usize], rounds: usize) -> Result<()> {
    let (total, mut random) = (sizes.iter().sum::<usize>(), fastrand::Rng::with_seed(2));
    let ours = Repository::folder(sandbox)?;
    let theirs = Repository::at(sandbox, &sandbox.path("theirs").to_string_lossy())?;
    let driver = ours.on(sandbox.node(&label.replace(' ', "-"))).start()?;
    let stowage = |line: &str| {
        let mut command = Command::new(std::env::var_os("STOWAGE").unwrap_or_else(|| STOWAGE.into()));
        command.args(line.split(' ')).env("STOWAGE_ENDPOINT", driver.socket());
        command
    };
    let new_volume = |name| driver.create_with(NewVolume::by_default(name).size(total as i64 * 5 / 4 + 2 * GIB));
    let volume = new_volume("data")?;
    let source = driver.mount(&volume)?;
    sizes.iter().enumerate().try_for_each(|(number, size)| write_file(&source, number, *size, &mut random))?;

    let (mut backups, mut restores) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        if round > 0 {
            run(&mut stowage("backup delete --volume data --yes")).and_then(|_| run(&mut stowage("backup prune")))?;
            fs::remove_dir_all(theirs.path())?;
        }
        run(theirs.restic().arg("init"))?;
        backups.push([
            cost(&mut stowage("backup create data"), Some(&driver))?,
            cost(theirs.restic().args(["backup", "."]).current_dir(&source), None)?,
        ]);
        let own = cost(&mut stowage("volume create copy --from-backup data"), Some(&driver))?;
        run(&mut stowage("volume delete copy --yes"))?;
        let empty = new_volume("empty")?;
        let target = driver.mount(&empty)?;
        let Cost(seconds, peak) = cost(theirs.restic().args(["restore", "latest", "--target"]).arg(&target), None)?;
        // Stowage's volume is durable when its command ends.
        let syncing = Instant::now();
        cmd!("sync", "-f", target)?;
        restores.push([own, Cost(seconds + syncing.elapsed().as_secs_f64(), peak)]);
        driver.unmount(&empty).and_then(|()| driver.delete(&empty))?;
    }
    for (work, costs) in [("first backup", backups), ("restore", restores)] {
        let [own, other] = [0, 1].map(|side| {
            let mut times: Vec<_> = costs.iter().map(|pair| pair[side].0).collect();
            times.sort_by(f64::total_cmp);
            let peak = costs.iter().map(|pair| pair[side].1).fold(0.0, f64::max);
            format!("{:5.1} s {peak:4.0} MiB", times[times.len() / 2])
        });
        println!("{label:13} {work:13} {own}   {other}");
    }

    for (work, share) in [("unchanged", 0), ("1% changed", total / 100)] {
        let mut left = share;
        while let Some(number) = Some(random.usize(..sizes.len())).filter(|_| left > 0) {
            write_file(&source, number, sizes[number].min(left), &mut random)?;
            left = left.saturating_sub(sizes[number]);
        }
        let start = Instant::now();
        let report: serde_json::Value = serde_json::from_str(&run(&mut stowage("backup create data --output json"))?)?;
        let uploaded = 100.0 * report["uploaded_bytes"].as_f64().context("no size")? / total as f64;
        println!("{label:13} {work:13} {:5.1} s, uploads {uploaded:.3}%", start.elapsed().as_secs_f64());
    }
    let Usage { resident_kib, anonymous_kib, .. } = Usage::of(driver.pid())?;
    println!("{label:13} afterwards the driver has {resident_kib} KiB, {anonymous_kib} of them anonymous");
    driver.unmount(&volume).and_then(|()| driver.delete(&volume))?;
    Ok(fs::remove_dir_all(ours.path()).and_then(|()| fs::remove_dir_all(theirs.path()))?)
}

/// With a driver, the memory is that of the driver and its workers together. Each run starts with empty caches.
fn cost(command: &mut Command, driver: Option<&Driver>) -> Result<Cost> {
    rustix::fs::sync();
    fs::write("/proc/sys/vm/drop_caches", "3")?;
    let (start, mut peak) = (Instant::now(), 0);
    let mut process = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
    let watched = driver.map_or(process.pid(), Driver::pid).as_raw_pid().to_string();
    loop {
        if let Some(status) = process.exit_status()? {
            ensure!(status.success(), "{command:?} ended with {status}");
            return Ok(Cost(start.elapsed().as_secs_f64(), peak as f64 / 1024.0));
        }
        let statuses =
            fs::read_dir("/proc")?.flatten().filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
        let field = |status: &str, name: &str| {
            Some(status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.to_owned())
        };
        let own = statuses
            .filter(|status| ["Pid:", "PPid:"].iter().any(|name| field(status, name).as_ref() == Some(&watched)));
        peak = peak.max(own.filter_map(|status| field(&status, "VmHWM:")?.parse::<u64>().ok()).sum());
        std::thread::sleep(Duration::from_millis(50));
    }
}
