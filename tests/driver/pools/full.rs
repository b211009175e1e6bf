//! Every call on a pool that is out of bytes or of inodes. A call that hangs fails by the client's timeout.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::{Pieces, take_all_bytes};
use crate::harness::proto::GetCapacityRequest;
use crate::harness::*;

#[derive(Clone, Copy, PartialEq)]
enum Lack {
    Bytes,
    Inodes,
}

macro_rules! matrix {
    ($($backend:ident on $($filesystem:ident),+;)+) => {$(
        mod $backend {$(
            mod $filesystem {
                use super::super::*;

                #[test]
                fn out_of_bytes() -> Result<()> {
                    sandbox(|sandbox| survive(sandbox, stringify!($backend), stringify!($filesystem), Lack::Bytes))
                }

                #[test]
                fn out_of_inodes() -> Result<()> {
                    sandbox(|sandbox| survive(sandbox, stringify!($backend), stringify!($filesystem), Lack::Inodes))
                }
            }
        )+}
    )+};
}
matrix! {
    local on ext4, xfs, btrfs;
    shared on ext4, xfs, btrfs;
}

/// A directory volume's workload that takes all that it can get.
struct Hog {
    volume: Volume,
    folder: PathBuf,
    lack: Lack,
    filesystem: &'static str,
    files: usize,
}

impl Hog {
    fn fill(&mut self) -> Result<()> {
        // Btrfs has no count of inodes. It runs out of room for them, once all other room is given to data.
        let is_btrfs = self.filesystem == "btrfs";
        if self.lack == Lack::Bytes || is_btrfs {
            take_all_bytes(&self.folder.join("filler"))?;
        }
        while self.lack == Lack::Inodes {
            self.files += 1;
            let inline = &[1; 2000][..if is_btrfs { 2000 } else { 0 }];
            match File::create(self.folder.join(self.files.to_string())).and_then(|mut file| file.write_all(inline)) {
                Err(error) if error.kind() == ErrorKind::StorageFull => break,
                other => other?,
            }
        }
        Ok(())
    }
}

struct Tenant {
    volume: Volume,
    /// The pieces that were fsynced.
    written: Vec<u64>,
    target: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Inspect,
    Create,
    Clone,
    Snapshot,
    Expand,
    Remount,
}

impl Tenant {
    fn call(&mut self, driver: &Driver, call: Call) -> Result<()> {
        let (volume, kind) = (&self.volume, self.volume.kind);
        let name = format!("{call:?} {kind:?}");
        let delete = |made: Volume| driver.delete(&made);
        match call {
            Call::Inspect => {
                driver.probe()?;
                driver.call(GetCapacityRequest::default())?;
                driver.list_snapshots()?;
                ensure!(driver.list()?.contains(&volume.id), "it is not listed");
                driver.get(volume)?;
                self.target.iter().try_for_each(|target| driver.stats(volume, target).map(drop))?;
            }
            Call::Create => unless_full(driver.create(&name, kind))?.map_or(Ok(()), delete)?,
            Call::Clone => {
                let size = driver.get(volume)?.volume.context("no volume")?.capacity_bytes;
                let clone = NewVolume::new(&name, kind).cloning(volume).size(size);
                unless_full(driver.create_with(clone))?.map_or(Ok(()), delete)?;
            }
            Call::Snapshot => {
                unless_full(driver.snapshot(&name, volume))?.map_or(Ok(()), |made| driver.delete_snapshot(&made))?;
            }
            Call::Expand => drop(unless_full(driver.expand(volume, kind.small_size() + 4 * MIB))?),
            Call::Remount => {
                driver.unmount(volume)?;
                self.target = unless_full(driver.mount(volume))?;
                ensure!(self.target.is_some() || !kind.fs_type().is_empty(), "only a filesystem may need room");
                self.target.iter().try_for_each(|target| Pieces(target).expect(&self.written))?;
            }
        }
        Ok(())
    }
}

/// `None` for a refusal that names the lack of room.
fn unless_full<T>(reply: Reply<T>) -> Reply<Option<T>> {
    match reply {
        Err(status) if status.code() == Code::ResourceExhausted => Ok(None),
        other => other.map(Some),
    }
}

fn expect_reported_full(driver: &Driver, volume: &Volume, target: &Path) -> Result<()> {
    let stats = driver.stats(volume, target)?;
    let condition = stats.volume_condition.context("no condition")?;
    ensure!(condition.abnormal && condition.message.contains("the pool is"), "{:?}: {condition:?}", volume.kind);
    ensure!(stats.usage.iter().any(|usage| usage.total > 0), "{:?} reports no usage", volume.kind);
    Ok(())
}

fn survive(sandbox: &Sandbox, backend: &str, filesystem: &'static str, lack: Lack) -> Result<()> {
    let disk = sandbox.disk("disk", filesystem, 512 * MIB)?;
    if filesystem == "xfs" {
        cmd!("xfs_growfs", "-m", "1", disk.path())?;
    }
    let mut driver = sandbox.driver().flags(["--backend", backend]).pool(disk.path()).start()?;
    let create_all = |role| Kind::ALL.iter().map(|&kind| driver.create(&format!("{role} {kind:?}"), kind)).collect();
    let (busy, idle): (Reply<Vec<_>>, Reply<Vec<_>>) = (create_all("busy"), create_all("idle"));
    let (mut tenants, idle) = (Vec::new(), idle?);
    for volume in &idle {
        write_payload(&driver.mount(volume)?, "idle")?;
        driver.unmount(volume)?;
    }
    let snapshot = driver.snapshot("snapshot", &idle[0])?;
    for volume in busy? {
        let target = driver.mount(&volume)?;
        let written = Pieces(&target).try_write(0..20);
        ensure!(written.len() == 20, "the pool is full too early");
        tenants.push(Tenant { volume, written, target: Some(target) });
    }
    let volume = driver.create("hog", Kind::Directory)?;
    let mut hog = Hog { folder: driver.mount(&volume)?, volume, lack, filesystem, files: 0 };

    hog.fill()?;
    for Tenant { volume, written, target } in &mut tenants {
        let target = target.as_ref().context("not mounted")?;
        written.extend(Pieces(target).try_write(20..40));
        ensure!(written.len() == 40 || !volume.kind.is_reserved(), "a reserved volume failed a write");
        // An image needs no more inodes of its pool, and a reserved one no more bytes.
        if lack == Lack::Bytes && !volume.kind.is_reserved() || volume.kind == Kind::Directory {
            hog.fill()?;
            expect_reported_full(&driver, volume, target)?;
        }
    }

    let kinds = [Call::Inspect, Call::Create, Call::Clone, Call::Snapshot, Call::Expand, Call::Remount];
    let mut calls: Vec<_> = (0..tenants.len()).flat_map(|tenant| kinds.map(|call| (tenant, call))).collect();
    fastrand::Rng::with_seed(format!("{backend}{filesystem}").bytes().map(u64::from).sum()).shuffle(&mut calls);
    for round in calls.chunks(calls.len() / 2) {
        hog.fill()?;
        driver.restart()?;
        for &(tenant, call) in round {
            let tenant = &mut tenants[tenant];
            tenant.call(&driver, call).with_context(|| format!("{call:?} of {:?}", tenant.volume.kind))?;
        }
    }

    // A volume that was unmounted in good time can be read, and any can be deleted.
    for volume in &idle {
        hog.fill()?;
        match unless_full(driver.mount(volume))? {
            Some(target) => expect_payload(&target, "idle")?,
            None => ensure!(filesystem == "btrfs" && !volume.kind.fs_type().is_empty(), "{volume:?} does not mount"),
        }
        driver.unmount(volume)?;
        driver.delete(volume).with_context(|| format!("delete of {:?}", volume.kind))?;
    }
    hog.fill()?;
    driver.delete_snapshot(&snapshot)?;

    hog.fill()?;
    driver.unmount(&hog.volume)?;
    driver.restart()?;
    for entry in fs::read_dir(driver.mount(&hog.volume)?)? {
        fs::remove_file(entry?.path())?;
    }
    cmd!("sync", "--file-system", disk.path())?;

    for Tenant { volume, written, .. } in &tenants {
        driver.unmount(volume)?;
        let target = driver.mount(volume)?;
        Pieces(&target).expect(written)?;
        Pieces(&target).write(40)?;
        let condition = driver.stats(volume, &target)?.volume_condition.context("no condition")?;
        ensure!(!condition.abnormal, "{:?}: {condition:?}", volume.kind);
        driver.unmount(volume)?;
        if !volume.kind.fs_type().is_empty() {
            check_filesystem(&driver.image(volume), volume.kind)?;
        }
        driver.delete(volume)?;
    }
    driver.unmount(&hog.volume)?;
    ensure!(driver.pool_entries("tmp")?.is_empty() && !driver.pool_entries(".reserve")?.is_empty());
    driver.expect_nothing_attached(sandbox)
}
