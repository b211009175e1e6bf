//! A volume that one node serves to another, against a plain NFS mount of the same server. All nodes are in the guest.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::Advice;
use rustix::process::Pid;

use crate::harness::{Context, Kind, MIB, Result, Sandbox, Usage, cmd};
use crate::report::{Row, Target};
use crate::site::{Backend, Site, for_many, servers};
use crate::turns::{Samples, in_turns, timed};
use crate::{Options, hosts};

const ROUNDS: usize = 3;
const LARGE_MIB: usize = 32;
const SMALL_FILES: usize = 100;
/// The last part of the address that the server gets for the plain mount.
const SERVER: usize = 99;

/// What each direction of the client's cable is like. The first is as fast as the one core that does all the work.
const LINKS: [(&str, &str); 2] = [("no limit", ""), ("1 Gbit/s, 0.2 ms", "rate 1gbit delay 0.1ms")];

type Work = fn(&Path) -> Result<()>;

pub fn speed(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let site = Site::new(sandbox, Backend::Local)?;
    let volume = site.controller().create_with(for_many("data", Kind::Ext4).requisite(&["node-a"]).size(256 * MIB))?;
    let idle = Usage::of(site.nodes[0].pid())?;
    let (ours, server) = (site.mount(1, &volume)?, *servers()?.first().context("no server")?);
    let plain = sandbox.folder("node-b/plain")?;
    hosts::plug_in(server, "server", SERVER)?;
    site.hosts[1].shell(&format!("mount -t nfs -o vers=4.2 192.0.2.{SERVER}:/ {}", plain.display()))?;

    let mut rows = Vec::new();
    let works: [(&str, Work); 3] =
        [("Sequential writes", write), ("Sequential reads", read), ("Small files", small_files)];
    for (link, shape) in LINKS {
        if !shape.is_empty() {
            let netem = |cable| format!("tc qdisc replace dev {cable} root netem {shape}");
            cmd!("sh", "-c", netem(site.hosts[1].name))?;
            site.hosts[1].shell(&netem("eth0"))?;
        }
        for (name, work) in works {
            let [ours, plain] = in_turns(ROUNDS, [&mut || timed(|| work(&ours)), &mut || timed(|| work(&plain))])?;
            let row = Row::new(
                format!("{name}, {link}"),
                plain.ratio_to(&ours),
                "of a plain mount's speed",
                Target::AtLeast(0.8),
            );
            rows.push(row.detail(format!("{ours} against {plain}")));
        }
    }
    let (driver, ganesha) = (Usage::of(site.nodes[0].pid())?, Usage::of(Pid::from_raw(server).context("no server")?)?);
    let mib = |kib: u64| kib as f64 / 1024.0;
    let more = mib(driver.anonymous_kib) - mib(idle.anonymous_kib);
    let detail =
        format!("{:.1} MiB of it anonymous; the driver has {more:.1} MiB more of that", mib(ganesha.anonymous_kib));
    rows.push(Row::new("An export's server after that", mib(ganesha.resident_kib), "MiB", Target::None).detail(detail));
    cmd!("umount", plain)?;
    site.unmount_and_delete(&volume).map(|()| rows)
}

/// Each stall lasts from the kill until a write has been confirmed, and a new file opened.
pub fn stalls(sandbox: &Sandbox, _: &Options) -> Result<Vec<Row>> {
    let mut site = Site::new(sandbox, Backend::Linstor)?;
    let volume = site.controller().create_with(for_many("data", Kind::Ext4).parameter("autoPlace", "3"))?;
    let [_, target, _] = site.mount_everywhere(&volume)?;
    let file = File::create(target.join("open"))?;
    let go_on =
        || Result::<()>::Ok(file.write_all_at(b"x", 0).and(file.sync_all()).and(fs::write(target.join("new"), ""))?);
    let mut rows = Vec::new();
    let mut note = |name, samples: Vec<f64>| {
        let all = format!("{samples:.1?}");
        rows.push(Row::new(name, Samples(samples).median(), "s", Target::None).detail(all));
    };
    for (name, index) in [("A restart of the writer's driver", 1), ("A restart of the server's driver", 0)] {
        let restart = |_| timed(|| site.nodes[index].restart().and_then(|()| go_on()));
        note(name, (0..ROUNDS).map(restart).collect::<Result<_>>()?);
    }
    note("The death of the serving node", vec![timed(|| site.power_off(0).and_then(|()| go_on()))?]);
    drop(file);
    site.power_on(0)?;
    (0..3).try_for_each(|index| site.unmount(index, &volume)).map(|()| rows)
}

fn write(folder: &Path) -> Result<()> {
    let (mut file, piece) = (File::create(folder.join("large"))?, vec![1; 1 << 20]);
    (0..LARGE_MIB).try_for_each(|_| file.write_all(&piece))?;
    Ok(file.sync_all()?)
}

fn read(folder: &Path) -> Result<()> {
    let file = File::open(folder.join("large"))?;
    rustix::fs::fadvise(&file, 0, None, Advice::DontNeed)?;
    Ok(io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut io::sink()).map(drop)?)
}

fn small_files(folder: &Path) -> Result<()> {
    let paths = || (0..SMALL_FILES).map(|number| folder.join(number.to_string()));
    paths().try_for_each(|path| fs::write(path, [1; 4096]))?;
    Ok(paths().try_for_each(fs::remove_file)?)
}
