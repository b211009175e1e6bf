//! The job that most figures time: create, stage, publish, unpublish, unstage and delete a volume.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::harness::*;
use crate::turns::timed;

/// The seconds that the six calls take for a directory. What an orchestrator does between them is left out.
pub fn through(client: &Client) -> Result<f64> {
    of(client, |name| NewVolume::new(name, Kind::Directory))
}

/// Like [`through`], for the volume that `request` asks for.
pub fn of(client: &Client, request: impl FnOnce(&str) -> NewVolume) -> Result<f64> {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    let request = request(&format!("timed-{}", SERIAL.fetch_add(1, Ordering::Relaxed)));
    let mut volume = Volume::with_id("", Kind::Directory);
    let mut seconds = timed(|| {
        volume = client.create_with(request)?;
        Ok(())
    })?;

    let target = client.target(&volume, "pod");
    let (stage, publish) = (client.stage_request(&volume), client.publish_request(&volume, &target));
    seconds += timed(|| {
        client.call(stage)?;
        Ok(client.call(publish)?)
    })?;
    ensure!(target.is_dir(), "{target:?} was not published");

    seconds += timed(|| {
        client.unmount(&volume)?;
        Ok(client.delete(&volume)?)
    })?;
    fs::remove_dir(client.staging(&volume))?;
    Ok(seconds)
}

/// The seconds that the same job takes with no driver: one bind mount, and the four fsyncs that make a volume with a
/// record appear and vanish durably. It works in the driver's own folders, so it meets the same crowd.
pub fn floor(driver: &Driver) -> Result<f64> {
    let (volumes, draft) = (driver.pool().join("volumes"), driver.pool().join("tmp/floor"));
    let (volume, target) = (volumes.join("floor"), driver.kubelet().join("pods/pod/floor"));
    let sync = |folder: &Path| File::open(folder)?.sync_all();
    timed(|| {
        fs::create_dir(&draft)?;
        fs::create_dir(draft.join("data"))?;
        let mut record = File::create_new(draft.join("record"))?;
        record.write_all(&[b' '; 256])?;
        record.sync_all()?;
        drop(record);
        sync(&draft)?;
        fs::rename(&draft, &volume)?;
        sync(&volumes)?;

        fs::create_dir(&target)?;
        mount_bind(volume.join("data"), &target)?;
        unmount(&target, UnmountFlags::empty())?;
        fs::remove_dir(&target)?;

        fs::rename(&volume, &draft)?;
        sync(&volumes)?;
        fs::remove_file(draft.join("record"))?;
        fs::remove_dir(draft.join("data"))?;
        Ok(fs::remove_dir(&draft)?)
    })
}

/// The seconds that six calls take when the driver has nothing to do.
pub fn empty_calls(client: &Client) -> Result<f64> {
    timed(|| Ok((0..6).try_for_each(|_| client.call(proto::GetPluginInfoRequest {}).map(drop))?))
}

/// Runs `job` for each number below `count`, from `callers` threads at once.
pub fn at_once<T: Send>(callers: usize, count: usize, job: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let job = &job;
    thread::scope(|scope| {
        let start = |first| scope.spawn(move || (first..count).step_by(callers).map(job).collect::<Vec<_>>());
        let threads: Vec<_> = (0..callers).map(start).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("callers do not panic")).collect()
    })
}
