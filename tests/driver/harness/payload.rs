//! Data that a test leaves in a published volume of any kind, and looks for later.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::cmd;

/// Durably writes some blocks that no other `label` produces.
pub fn write_payload(target: &Path, label: &str) -> Result<()> {
    let file = File::options().write(true).create(target.is_dir()).truncate(false).open(location(target))?;
    file.write_all_at(&payload(label), 0)?;
    Ok(file.sync_all()?)
}

pub fn expect_payload(target: &Path, label: &str) -> Result<()> {
    let expected = payload(label);
    let mut found = vec![0; expected.len()];
    File::open(location(target))
        .and_then(|file| file.read_exact_at(&mut found, 0))
        .with_context(|| format!("{target:?} should hold {label:?}"))?;
    let start = String::from_utf8_lossy(&found[..40]);
    ensure!(found == expected, "{target:?} should hold {label:?}, and starts with {start:?}");
    Ok(())
}

/// Whether the filesystem at `target` is frozen, found by trying to freeze it.
pub fn is_frozen(target: &Path) -> Result<bool> {
    match cmd!("fsfreeze", "--freeze", target) {
        Ok(_) => cmd!("fsfreeze", "--unfreeze", target).map(|_| false),
        Err(error) if error.to_string().contains("busy") => Ok(true),
        Err(error) => Err(error),
    }
}

fn location(target: &Path) -> PathBuf {
    if target.is_dir() { target.join("payload") } else { target.to_owned() }
}

/// The checked-in pools hold these bytes, so they must never change.
fn payload(label: &str) -> Vec<u8> {
    (0..).flat_map(|line: u32| format!("{label} {line}\n").into_bytes()).take(10_000).collect()
}
