//! Times moves between two nodes against rsync over ssh. As root, with rsync and sshd: `cargo bench --bench moves`.
//! `-- MIB FILES` changes the sizes.

#[path = "../tests/driver/harness/mod.rs"]
mod harness;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use harness::*;

const ADDRESSES: [&str; 2] = ["127.0.0.11:9810", "127.0.0.12:9810"];
const PAGE: usize = 8192;

struct Site<'a> {
    sandbox: &'a Sandbox,
    nodes: [Driver; 2],
    _sshd: Process,
}

fn main() -> Result<()> {
    let sizes: Vec<i64> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let (mib, files) = (sizes.first().copied().unwrap_or(5120), sizes.get(1).copied().unwrap_or(100_000));
    sandbox(|sandbox| {
        let site = Site::start(sandbox)?;
        println!("link      data              first copy  rsync -aS  and sync  down   of stop, copy, start");
        for link in ["loopback", "1gbit"] {
            if link != "loopback" {
                cmd!(
                    "tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", link, "burst", "1mb", "latency", "20ms"
                )?;
            }
            let image = NewVolume::by_default("image").size((mib + mib / 8 + 64) * MIB);
            site.measure(link, &format!("{mib} MiB image"), image, |target, share| write_pages(target, mib, share))?;
            let directory = NewVolume::new("files", Kind::Directory).size(GIB);
            site.measure(link, &format!("{files} files"), directory, |target, share| {
                write_files(target, files, share)
            })?;
        }
        for node in &site.nodes {
            let status = fs::read_to_string(format!("/proc/{}/status", node.pid().as_raw_pid()))?;
            let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?;
            println!("{}: at most {} resident", node.node_id(), peak.trim());
        }
        Ok(())
    })
}

impl<'a> Site<'a> {
    fn start(sandbox: &'a Sandbox) -> Result<Self> {
        let secret = sandbox.path("secret");
        fs::write(&secret, "the secret of the benchmark")?;
        let start = |name, address| {
            let flags = ["--peer-listen", address, "--peers", &ADDRESSES.join(",")];
            sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", &secret).flags(flags).start()
        };
        let nodes = [start("node-a", ADDRESSES[0])?, start("node-b", ADDRESSES[1])?];
        // The mounts are the sandbox's own.
        let script = r#"ssh-keygen -q -t ed25519 -N '' -f key
            mount -t tmpfs run /run; mkdir /run/sshd
            { grep -v ^sshd: /etc/passwd; echo sshd:x:999:65534::/run/sshd:/bin/false; } >passwd
            mount --bind passwd /etc/passwd
            exec "$(command -v sshd)" -D -f /dev/null -h "$PWD/key" -o ListenAddress=127.0.0.12 -o StrictModes=no \
                -o "AuthorizedKeysFile=$PWD/key.pub""#;
        let _sshd = Process::spawn(Command::new("sh").args(["-ec", script]).current_dir(sandbox.root()))?;
        wait_until("sshd listens", || Ok(std::net::TcpStream::connect("127.0.0.12:22").is_ok()))?;
        Ok(Self { sandbox, nodes, _sshd })
    }

    /// `write` fills the volume, or with a `share` of 100 changes a hundredth of it.
    fn measure(&self, link: &str, label: &str, new: NewVolume, write: impl Fn(&Path, i64) -> Result<()>) -> Result<()> {
        let ([a, b], name) = (&self.nodes, new.request.name.clone());
        let volume = a.create_with(new.requisite(&["node-a"]))?;
        let moved = Volume { id: format!("{}@node-b", volume.key()), ..volume.clone() };
        write(&a.mount(&volume)?, 1)?;
        let stop = time(|| Ok(a.unmount(&volume)?))?;
        let (rsync, rsync_and_sync) = self.rsync(&a.content(&volume))?;

        // An idle volume has one pass before it is sealed.
        self.begin(&name, b)?;
        let first_copy = time(|| wait_for_phase(a, &volume, "copying", false))?;
        wait_long(|| !a.pool().join("outgoing").join(volume.key()).exists())?;

        // The changes come after the last live pass, which is the worst case.
        let mut target = Default::default();
        let start = time(|| Ok(b.mount(&moved).map(|path| target = path)?))?;
        self.begin(&name, a)?;
        wait_for_phase(b, &volume, "stopping", true)?;
        write(&target, 100)?;
        let down = time(|| {
            b.unmount(&moved)?;
            wait_long(|| a.volume_folder(&volume).exists())?;
            Ok(a.mount(&volume).map(drop)?)
        })?;
        a.unmount(&volume)?;
        wait_long(|| !b.pool().join("outgoing").join(volume.key()).exists())?;
        a.delete(&volume)?;
        wait_long(|| self.nodes.iter().all(|node| node.pool_entries("tmp").is_ok_and(|left| left.is_empty())))?;

        let share = down / (stop + first_copy.min(rsync_and_sync) + start);
        println!(
            "{link:9} {label:17} {first_copy:8.1} s {rsync:8.1} s {rsync_and_sync:7.1} s {down:4.1} s  {share:.2}"
        );
        Ok(())
    }

    fn begin(&self, name: &str, to: &Driver) -> Result<()> {
        let words = ["volume", "move", name, "--no-wait", "--to", to.node_id()];
        run(Command::new(STOWAGE).args(words).env("STOWAGE_ENDPOINT", to.socket())).map(drop)
    }

    fn rsync(&self, content: &Path) -> Result<(f64, f64)> {
        let copy = self.sandbox.folder("rsync")?;
        let key = self.sandbox.path("key");
        let ssh =
            format!("ssh -q -F none -i {} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null", key.display());
        let program = format!("--rsync-path={}", cmd!("sh", "-c", "command -v rsync")?);
        let remote = format!("root@127.0.0.12:{}", copy.display());
        cmd!("sync", "-f", copy)?;
        let rsync = time(|| cmd!("rsync", "-aS", "-e", ssh, program, content, remote).map(drop))?;
        let sync = time(|| cmd!("sync", "-f", copy).map(drop))?;
        fs::remove_dir_all(copy)?;
        cmd!("sync", "-f", content)?;
        Ok((rsync, rsync + sync))
    }
}

fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn wait_long(mut is_done: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_done() {
        ensure!(start.elapsed().as_secs() < 1800, "the move is stuck");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn wait_for_phase(source: &Driver, volume: &Volume, phase: &str, is_wanted: bool) -> Result<()> {
    let (note, line) = (source.pool().join("outgoing").join(volume.key()), format!(r#""phase": "{phase}""#));
    wait_long(|| fs::read_to_string(&note).is_ok_and(|text| text.contains(&line)) == is_wanted)
}

fn write_pages(target: &Path, mib: i64, share: i64) -> Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(target.join("table"))?;
    let (mut random, mut page) = (fastrand::Rng::with_seed(share as u64), [0; PAGE]);
    for number in (0..mib * MIB / PAGE as i64).step_by(share as usize) {
        random.fill(&mut page);
        file.write_all_at(&page, number as u64 * PAGE as u64)?;
    }
    Ok(file.sync_all()?)
}

fn write_files(target: &Path, count: i64, share: i64) -> Result<()> {
    let (mut random, mut content) = (fastrand::Rng::with_seed(share as u64), [0; 4096]);
    for number in (0..count).step_by(share as usize) {
        let folder = target.join((number / 1000).to_string());
        random.fill(&mut content);
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(number.to_string()), content))?;
    }
    cmd!("sync", "-f", target).map(drop)
}
