//! LUKS on Hetzner volumes, and its exchange with the upstream driver.

mod formatting;
mod handover;
mod mappings;
mod passphrases;
mod upstream;

use std::fs::File;
use std::io::Read;

use crate::harness::*;
use crate::server::{CloudVolume, any_device_has};

const PASSPHRASE: &str = "correct horse $battery";

fn encrypted(kind: Kind) -> Result<CloudVolume> {
    Ok(CloudVolume::attached(kind)?.with_passphrase(PASSPHRASE))
}

fn is_open(volume: &CloudVolume) -> Result<bool> {
    any_device_has("dm/name", |name| name == volume.name())
}

fn start_of(volume: &CloudVolume, bytes: i64) -> Result<Vec<u8>> {
    let mut start = vec![0; bytes as usize];
    File::open(volume.disk.path()?)?.read_exact(&mut start)?;
    Ok(start)
}
