//! The kernel's NFS client.

use std::path::Path;

use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, fsopen};
use rustix::thread::UnshareFlags;

use super::ADDRESS;
use crate::host::mount::{Detached, FsOption, Mount};
use crate::host::{Context, Network, Result};

const FILESYSTEM: &str = "nfs4";

/// The mount is hard, so a write waits for the server and is never dropped. `timeo` then only bounds the pause between
/// tries to connect, and how long an unmount waits to say goodbye.
const FIXED: [(&str, &str); 4] = [("vers", "4.2"), ("proto", "tcp"), ("timeo", "20"), ("retrans", "2")];

/// The options that a user may give the client. The kubelet adds `context`.
const TUNABLE: &str = "ac acdirmax acdirmin acregmax acregmin actimeo async context cto dirsync lookupcache noac nocto \
    nordirplus rdirplus rsize sync wsize";
/// Those that classes for other drivers have, and that ask for what is so anyway.
const IMPLIED: &str = "hard intr nfsvers noresvport proto retrans tcp timeo vers";

pub fn is_tunable(option: &FsOption) -> bool {
    TUNABLE.split_whitespace().any(|name| name == option.name)
}

pub fn is_implied(option: &FsOption) -> bool {
    IMPLIED.split_whitespace().any(|name| name == option.name)
}

/// Asking makes the kernel load its module, if it has one.
pub fn is_in_kernel() -> bool {
    !matches!(fsopen(FILESYSTEM, FsOpenFlags::FSOPEN_CLOEXEC), Err(Errno::NODEV))
}

/// Mounts what answers at [`ADDRESS`] in `network`. `server` is only shown in the mount table. The server knows this
/// client by `name`, which no other may have.
pub fn mount(network: &Network, server: &str, name: &str, options: &[FsOption]) -> Result<Detached> {
    network.enter(|| {
        // The kernel names a client after the host of the thread that mounts.
        // SAFETY: this unshares no descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUTS) }
            .and_then(|()| rustix::system::sethostname(name.as_bytes()))
            .doing(|| "name an NFS client".into())?;
        let address = ADDRESS.ip().to_string();
        let fixed = FIXED.into_iter().chain([("addr", &*address), ("clientaddr", &address)]);
        let fixed = fixed.map(|(name, value)| FsOption { name: name.into(), value: Some(value.into()) });
        let options: Vec<_> = fixed.chain(options.iter().cloned()).collect();
        Detached::create(FILESYSTEM, Path::new(&format!("{server}:/")), &options)
    })
}

pub fn is_mount_of(server: &str, mount: &Mount) -> bool {
    let host = mount.source.to_str().and_then(|source| source.split_once(':')).map(|(host, _)| host);
    mount.filesystem == FILESYSTEM && host == Some(server)
}
