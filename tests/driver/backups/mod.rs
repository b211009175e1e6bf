//! Backups, made and restored by the real binary and judged by the real restic.

mod disks;
mod failures;
mod forged;
mod format1;
mod recovery;
mod round_trips;
mod schedules;
mod servers;
mod snapshots;
mod storage;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::commands::transfer::{BULK, VARIETY, describe, filled, shell, volume_of};
use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// `stowage LINE`, whose words have no spaces.
fn typed(driver: &Client, line: &str) -> Command {
    stowage(driver, line.split(' '))
}

fn in_background(driver: &Client, line: &str) -> Result<Process> {
    Process::spawn(typed(driver, line).stdout(Stdio::null()).stderr(Stdio::null()))
}

/// A driver whose repository is a folder.
fn start(sandbox: &Sandbox) -> Result<(Driver, Repository)> {
    let repository = Repository::with_cheap_key(sandbox)?;
    Ok((repository.on(sandbox.driver()).start()?, repository))
}

/// Returns the backup's id.
fn back_up(driver: &Client, name: &str) -> Result<String> {
    Ok(id_of(&typed(driver, &format!("backup create {name}")).json()?).into())
}

fn id_of(backup: &Value) -> &str {
    backup["id"].as_str().unwrap_or_default()
}

/// Oldest first.
fn listed(driver: &Client) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(typed(driver, "backup list").json()?["items"].take())?)
}

/// Makes a volume with `volume create NAME --from-backup WORDS`, and mounts it.
fn restored(driver: &Driver, name: &str, words: &str, kind: Kind) -> Result<PathBuf> {
    let report = typed(driver, &format!("volume create {name} --from-backup {words}")).json()?;
    assert_eq!(report["type"], kind.store());
    Ok(driver.mount(&volume_of(&report, kind)?)?)
}

/// The files in a folder of the sandbox's repository, the largest first.
fn stored_files(sandbox: &Sandbox, folder: &str) -> Result<Vec<PathBuf>> {
    let sorted = shell(&sandbox.path("repository").join(folder), r"find $PWD -type f -printf '%s %p\n' | sort -nr")?;
    Ok(sorted.lines().filter_map(|line| Some(line.split_once(' ')?.1.into())).collect())
}
