//! Black-box tests that need SCSI, device-mapper, DRBD, NFS, SMB or online ext4 growth. They run inside
//! `tests/lab/guest`.

#[path = "../driver/harness/mod.rs"]
mod harness;

mod drbd;
mod encryption;
mod hotplug;
mod local;
mod machine;
mod network;
mod server;
mod views;
