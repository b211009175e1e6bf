//! Saves the files that a workload wrote to a target with no volume mounted on it.
//!
//! They cannot stay: the orchestrator waits for the target to go before it lets the workload terminate.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::MountPoint;
use crate::host::mount::{self, Location, MountTable};
use crate::host::{Context, files, tree};
use crate::volume::{Error, NodeBackend, Result, VolumeId};

pub fn move_to_safety(backend: &dyn NodeBackend, id: &VolumeId, target: &MountPoint) -> Result<()> {
    let (stray, is_folder, place) = target.enter(open)?;
    let rescue_path = backend.rescue_path(id, &place)?;
    let rescued = files::open_folder(rescue_path.parent().unwrap_or(&rescue_path))?;
    // The two are on one mount, and so in one namespace too.
    if mount::id_holding(stray.as_fd())? == mount::id_holding(rescued.as_fd())? {
        files::rename(target.path(), &rescue_path)?;
        files::sync_parent(&rescue_path)?;
    } else {
        copy(&stray, is_folder, &rescue_path).inspect_err(|_| drop(files::remove(&rescue_path)))?;
        files::sync_parent(&rescue_path)?;
        target.enter(files::remove)?;
    }
    tracing::warn!(
        volume = %id, from = %target, to = ?rescue_path,
        "files were written to the target while the volume was not mounted there; moved them to safety"
    );
    Ok(())
}

/// The stray file or folder, whether it is a folder, and where it lies.
fn open(target: &Path) -> Result<(File, bool, Location)> {
    let refuse = |problem| Err(Error::BadMountPoint { path: target.to_owned(), problem });
    let kind = fs::symlink_metadata(target).doing(|| format!("look at {target:?}"))?.file_type();
    if !kind.is_dir() && !kind.is_file() {
        return refuse("it is neither a folder nor a file, so no volume was published there; remove it yourself");
    }
    let stray = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(target);
    let stray = stray.doing(|| format!("open {target:?}"))?;
    let (place, table) = (Location::of(stray.as_fd())?, MountTable::own()?);
    if table.iter().any(|mount| table.covered_by(mount).is_some_and(|covered| place.contains(&covered))) {
        return refuse("something is mounted inside it; unmount that first");
    }
    Ok((stray, kind.is_dir(), place))
}

fn copy(stray: &File, is_folder: bool, rescue_path: &Path) -> Result<()> {
    if is_folder {
        files::make_private_folder(rescue_path)?;
        let unchanged = tree::copy(stray.as_fd(), files::open_folder(rescue_path)?.as_fd())?;
        let still_written = || Error::Busy("the files in the target".into());
        return (unchanged == tree::fingerprint(stray.as_fd())?).then_some(()).ok_or_else(still_written);
    }
    let copy = File::create_new(rescue_path).doing(|| format!("create {rescue_path:?}"))?;
    tree::copy_file(stray, &copy)?;
    Ok(copy.sync_all().doing(|| format!("sync {rescue_path:?}"))?)
}
