//! Plugs SCSI disks into the emulated machine that the tests run in, through QEMU's monitor protocol (QMP).

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{Context, Result, bail, wait_until};

/// The port admits one user at a time, and may still hold what was meant for the last.
fn ask(command: &str, arguments: Value) -> Result<Value> {
    let mut port = File::options().read(true).write(true).open("/dev/qmp").context(
        "cannot reach the emulator; these tests run one at a time inside tests/lab/guest, as scripts/test does it",
    )?;
    let id = fastrand::u32(..);
    let request = json!({"execute": command, "arguments": arguments, "id": id});
    port.write_all(format!("{}\n{request}\n", json!({"execute": "qmp_capabilities"})).as_bytes())?;
    for line in BufReader::new(port).lines() {
        let reply: Value = serde_json::from_str(&line?).unwrap_or_default();
        if reply["id"] == id {
            return reply.get("return").cloned().with_context(|| format!("{request} got {reply}"));
        }
    }
    bail!("the emulator hung up")
}

/// A disk that presents itself as a Hetzner volume does. Its content outlasts a detach.
pub struct ScsiDisk {
    pub serial: String,
}

impl ScsiDisk {
    /// Blank, and not yet attached.
    pub fn new(bytes: i64) -> Result<Self> {
        let disk = Self { serial: fastrand::u32(100_000_000..1_000_000_000).to_string() };
        let name = disk.name();
        ask(
            "blockdev-create",
            json!({"job-id": name, "options": {"driver": "file", "filename": name, "size": bytes}}),
        )?;
        wait_until("the disk's file is made", || Ok(ask("job-dismiss", json!({"id": name})).is_ok()))?;
        let file = json!({"driver": "file", "filename": name});
        ask("blockdev-add", json!({"driver": "raw", "node-name": name, "file": file, "cache": {"no-flush": true}}))?;
        Ok(disk)
    }

    fn name(&self) -> String {
        format!("disk{}", self.serial)
    }

    /// Returns the device's path.
    pub fn attach(&self) -> Result<PathBuf> {
        let (name, serial) = (self.name(), &self.serial);
        let device = json!({
            "driver": "scsi-hd", "id": name, "drive": name, "vendor": "HC", "product": "Volume", "serial": serial,
        });
        ask("device_add", device)?;
        wait_until("the disk appears", || Ok(self.path().and_then(|path| Ok(File::open(path)?)).is_ok()))?;
        self.path()
    }

    pub fn detach(&self) -> Result<()> {
        let path = self.path()?;
        ask("device_del", json!({"id": self.name()}))?;
        wait_until("the disk is gone", || Ok(!path.exists()))
    }

    pub fn resize(&self, bytes: i64) -> Result<()> {
        ask("block_resize", json!({"node-name": self.name(), "size": bytes})).map(drop)
    }

    pub fn path(&self) -> Result<PathBuf> {
        for entry in fs::read_dir("/sys/block")? {
            let entry = entry?;
            if fs::read(entry.path().join("device/vpd_pg80")).is_ok_and(|page| page.ends_with(self.serial.as_bytes())) {
                return Ok(Path::new("/dev").join(entry.file_name()));
            }
        }
        bail!("disk {} is not attached", self.serial)
    }

    /// As the emulator counts them, since the disk was attached.
    pub fn bytes_written(&self) -> Result<u64> {
        let all = ask("query-blockstats", json!({}))?;
        let own = all.as_array().into_iter().flatten().find(|disk| disk["node-name"] == self.name());
        own.and_then(|disk| disk["stats"]["wr_bytes"].as_u64()).context("the emulator has no counters for the disk")
    }
}

impl Drop for ScsiDisk {
    fn drop(&mut self) {
        let _ = self.detach();
    }
}
