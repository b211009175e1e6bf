//! The root folder that an NFS server runs in. It has the system's programs and one volume. A server with a copy of
//! the whole mount table would keep every other volume's device busy.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{MountFlags as Flags, MountPropagationFlags};
use rustix::thread::UnshareFlags;

use crate::host::mount::{self, Detached, MountFlags, MountTable};
use crate::host::{Context, Result};

pub const VOLUME: &str = "/volume";

const SYSTEM: [&str; 7] = ["bin", "etc", "lib", "lib64", "proc", "sbin", "usr"];
/// Where it is built. Any folder would do, and this one is sure to be there.
const SITE: &str = "/proc";

/// Moves the calling thread into a new one for good.
pub fn enter(volume: Detached) -> Result<()> {
    let action = || "make a root folder for the NFS server".to_owned();
    // SAFETY: this unshares the mounts, the root and the working directory, and no descriptors.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.doing(action)?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).doing(action)?;
    let (mut links, mut folders) = (Vec::new(), Vec::new());
    for name in SYSTEM {
        let path = Path::new("/").join(name);
        match fs::read_link(&path) {
            Ok(target) => links.push((name, target)),
            Err(_) if path.exists() => folders.push((name, Detached::copy_of(&path)?)),
            Err(_) => {}
        }
    }
    detach_all()?;

    rustix::mount::mount("tmpfs", SITE, "tmpfs", Flags::empty(), c"size=1m,mode=0700").doing(action)?;
    rustix::process::chroot(SITE).and_then(|()| rustix::process::chdir("/")).doing(action)?;
    links.into_iter().try_for_each(|(name, target)| symlink(target, name)).doing(action)?;
    let disk = volume.open_root()?.metadata().doing(action)?.dev();
    for (name, mount) in folders.into_iter().chain([(VOLUME, volume)]) {
        fs::create_dir(name).doing(action)?;
        mount.attach(Path::new(name), &MountFlags::default().read_only_if(name != VOLUME))?;
    }
    // Ganesha tries out locks in /tmp, and takes none on the volume if that fails.
    ["/dev", "/tmp"].into_iter().try_for_each(fs::create_dir).doing(action)?;
    let make = |path, kind, number| rustix::fs::mknodat(CWD, path, kind, Mode::RUSR | Mode::WUSR, number);
    make("/dev/null", FileType::CharacterDevice, rustix::fs::makedev(1, 3)).doing(action)?;
    // Ganesha's file handles hold the filesystem's UUID if it finds the device. Otherwise those of an xfs would hold
    // the device's number, and go stale when that changes.
    make("/dev/volume", FileType::BlockDevice, disk).doing(action)
}

fn detach_all() -> Result<()> {
    let table = MountTable::own()?;
    let mut points: Vec<_> = table.iter().map(|mount| &mount.point).filter(|point| point.parent().is_some()).collect();
    // An outer mount takes those inside with it, so no path leads through a filesystem that may hang.
    points.sort();
    for point in points {
        let _ = mount::detach(point);
    }
    Ok(())
}
