//! A driver with one mounted volume that holds the writer's data.

use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Signal;

use super::devices::Mapping;
use super::writer::{fill, round_in};
use crate::harness::proto::Snapshot;
use crate::harness::*;

/// Reserved, as the default volume is.
pub fn reserved(name: &str, kind: Kind) -> NewVolume {
    NewVolume::new(name, kind).parameter("preallocate", "true")
}

/// Stops the driver as soon as `is_reached` holds. Returns false, with the driver running, if `call` ends first.
pub fn stop_when<T>(driver: &Driver, call: &Pending<T>, is_reached: impl Fn() -> bool) -> Result<bool> {
    while !call.is_finished() {
        if is_reached() {
            driver.pause()?;
            if is_reached() {
                return Ok(true);
            }
            driver.signal(Signal::CONT)?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(false)
}

pub struct Scene<'a> {
    pub sandbox: &'a Sandbox,
    pub driver: Driver,
    pub source: Volume,
    pub target: PathBuf,
    is_reserved: bool,
}

impl<'a> Scene<'a> {
    /// The pool is on the guest's scratch disk, which has ext4.
    pub fn new(sandbox: &'a Sandbox, kind: Kind) -> Result<Self> {
        Self::with(sandbox, sandbox.driver(), reserved("source", kind))
    }

    pub fn sparse(sandbox: &'a Sandbox, kind: Kind) -> Result<Self> {
        Self::with(sandbox, sandbox.driver(), NewVolume::new("source", kind).parameter("preallocate", "false"))
    }

    pub fn with(sandbox: &'a Sandbox, settings: DriverBuilder, volume: NewVolume) -> Result<Self> {
        let is_reserved = volume.request.parameters["preallocate"] == "true";
        let driver = settings.start()?;
        let source = driver.create_with(volume)?;
        let target = driver.mount(&source)?;
        fill(&target)?;
        Ok(Self { sandbox, driver, source, target, is_reserved })
    }

    pub fn mapping(&self) -> Result<Mapping> {
        Mapping::behind(&self.target)?.context("the volume has no mapping")
    }

    /// Sends a request for a copy, and stops the driver while it reads the returned snapshot.
    pub fn stop_in_copy<R: Rpc>(&self, request: R) -> Result<(Pending<R::Response>, Mapping)> {
        let before = Mapping::all()?;
        let view = || Mapping::all().ok()?.into_iter().find(|found| !before.contains(found) && found.has_been_read());
        let call = self.driver.spawn(request);
        if !stop_when(&self.driver, &call, || view().is_some())? {
            bail!("the copy was not seen to read a passing snapshot, and ended with {:?}", call.wait().map(drop));
        }
        Ok((call, view().context("the passing snapshot is gone")?))
    }

    /// The same, but the driver runs on, and only the copy waits until the snapshot is resumed.
    pub fn hold<R: Rpc>(&self, request: R) -> Result<(Pending<R::Response>, Mapping)> {
        let (call, view) = self.stop_in_copy(request)?;
        view.suspend()?;
        self.driver.signal(Signal::CONT)?;
        Ok((call, view))
    }

    /// The writer's round in a copy, which is then deleted.
    pub fn round_in_volume(&self, copy: &Volume) -> Result<u64> {
        let round = round_in(&self.driver.mount(copy)?)?;
        self.driver.unmount(copy)?;
        self.driver.delete(copy)?;
        Ok(round)
    }

    /// The same, for a snapshot.
    pub fn round_in_snapshot(&self, snapshot: &Snapshot) -> Result<u64> {
        let restored = reserved("restored", self.source.kind).size(snapshot.size_bytes).restoring(snapshot);
        let round = self.round_in_volume(&self.driver.create_with(restored)?)?;
        self.driver.delete_snapshot(snapshot)?;
        Ok(round)
    }

    /// Fails unless the source has its usual mapping, and nothing else is left of a copy.
    pub fn expect_no_view(&self) -> Result<()> {
        let mapping = self.mapping()?;
        wait_until("only the source has a mapping", || Ok(Mapping::all()? == [mapping.clone()]))
            .with_context(|| format!("found {:?}", Mapping::all()))?;
        // Only a linear mapping passes on discards.
        let usual = if self.is_reserved { "snapshot-origin" } else { "linear" };
        wait_until(&format!("the source's mapping is {usual}"), || Ok(mapping.target_type()? == usual))?;
        self.sandbox.expect_loop_devices(1)?;
        self.expect_empty(&["tmp", "frozen"])
    }

    /// Unmounts and deletes the source, and fails if anything is left.
    pub fn finish(self) -> Result<()> {
        self.driver.unmount(&self.source)?;
        self.driver.expect_nothing_attached(self.sandbox)?;
        assert_eq!(Mapping::all()?, []);
        if self.source.kind.has_files() {
            check_filesystem(&self.driver.image(&self.source), self.source.kind)?;
        }
        self.driver.delete(&self.source)?;
        self.expect_empty(&["volumes", "snapshots", "tmp", "frozen"])
    }

    fn expect_empty(&self, folders: &[&str]) -> Result<()> {
        folders.iter().try_for_each(|folder| {
            wait_until(&format!("{folder} is empty"), || Ok(self.driver.pool_entries(folder)?.is_empty()))
        })
    }
}
