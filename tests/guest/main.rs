//! Black-box tests that need SCSI, device-mapper, LVM, quotas, DRBD, NFS, SMB or online ext4 growth. They run inside
//! `tests/lab/guest`.

#[path = "../driver/harness/mod.rs"]
mod harness;
#[allow(dead_code, reason = "the host's own kills are too quick for the emulator")]
#[path = "../driver/crash/workload/mod.rs"]
mod workload;

mod drbd;
mod encryption;
mod hosts;
mod hotplug;
mod local;
mod machine;
mod network;
mod nfs;
mod pools;
mod server;
mod views;
