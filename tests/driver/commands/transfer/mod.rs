//! `stowage volume export` and `import`, and `stowage snapshot export`.

mod backends;
mod disks;
mod interruptions;
mod programs;
mod refusals;
mod round_trips;

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Outcome, stowage};
use crate::harness::*;

/// More than the pipes and windows between a driver and a test hold.
pub const BULK: &str = "head -c 12M /dev/urandom >bulk";

/// One of everything that a volume can hold and tar can carry.
pub const VARIETY: &str = r#"
    long=$(printf 'n%.0s' {1..200}); mkdir -p a/b "$long/$long" empty
    echo text >a/file; : >a/nothing; echo deep >"$long/$long/$long"; echo odd >$'caf\xe9\nline'
    ln a/file hard; ln "$long/$long/$long" far; ln -s /etc absolute; ln -s "../$long/$long" a/relative
    mkfifo fifo; mknod char c 1 3; mknod block b 259 70000
    for at in {1..30}; do echo $at | dd of=holes bs=64K seek=$((at * 2)) conv=notrunc status=none; done
    truncate -s 5M holes void; echo end | dd of=tail bs=1M seek=3 status=none
    chown -h 12:34 . a/file absolute; chown 4000000000:3000000 a/b; chmod 4750 a/file; chmod 1777 empty
    setfacl -m u:10:r a/nothing; setfacl -m d:u:56:rx a; setfattr -n 'user.a=b%3D' -v 0x000a41ff a/file
    setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 tail
    touch -h -d @1000000000.123456789 . a absolute; touch -d @-86400.25 a/nothing"#;

pub fn shell(folder: &Path, script: &str) -> Result<String> {
    cmd!("bash", "-euo", "pipefail", "-c", format!("cd \"$0\"; {script}"), folder)
}

/// All that a workload can tell of a tree.
pub fn describe(folder: &Path) -> Result<String> {
    let script = r"
        find . ! -type d -printf '%p %y %m %U:%G %n %T@ %l %s\n' -o -printf '%p %m %U:%G %T@\n' | sort | cat -v
        find . -type f -print0 | sort -z | xargs -0r sha256sum | cat -v
        find . -print0 | sort -z | xargs -0 getfattr -h -d -m - -e hex | cat -v
        find . \( -type b -o -type c \) -print0 | sort -z | xargs -0r stat -c '%n %t:%T'
        find . -type f -size +1M -printf '%p %S\n' | sort | awk '{ print $1, ($2 < 0.5) }'";
    shell(folder, script)
}

/// A new, mounted volume on which `script` has run.
pub fn filled(driver: &Driver, name: &str, kind: Kind, script: &str) -> Result<Volume> {
    let volume = driver.create(name, kind)?;
    shell(&driver.mount(&volume)?, script)?;
    Ok(volume)
}

pub fn export(driver: &Client, named: &str, file: impl AsRef<OsStr>) -> Command {
    let mut command = stowage(driver, ["volume", "export", named]);
    command.arg(file);
    command
}

pub fn import(driver: &Client, name: &str, file: impl AsRef<OsStr>) -> Command {
    let mut command = stowage(driver, ["volume", "import", name]);
    command.arg(file);
    command
}

pub fn volume_of(report: &Value, kind: Kind) -> Result<Volume> {
    Ok(Volume::with_id(report["id"].as_str().context("the report has no id")?, kind))
}

/// Runs `export | import`, and returns the import's report.
pub fn pipe(export: &mut Command, import: &mut Command) -> Result<Value> {
    let mut exporting = export.stdout(Stdio::piped()).spawn()?;
    let report = import.stdin(exporting.stdout.take().context("no pipe")?).json()?;
    ensure!(exporting.wait()?.success(), "the export failed");
    Ok(report)
}

/// A command in the middle of a transfer, which goes no further until the test lets it.
pub struct Paused {
    child: Child,
    /// What an export has written, or what an import has yet to get.
    bytes: Vec<u8>,
}

impl Paused {
    pub fn export(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut bytes = vec![0; 1 << 20];
        child.stdout.as_mut().context("no pipe")?.read_exact(&mut bytes)?;
        Ok(Self { child, bytes })
    }

    pub fn import(command: &mut Command, archive: &Path) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let mut start = fs::read(archive)?;
        let bytes = start.split_off(start.len() * 3 / 4);
        child.stdin.as_mut().context("no pipe")?.write_all(&start)?;
        Ok(Self { child, bytes })
    }

    /// Lets it run to its end, checks how that is, and returns what an export wrote.
    pub fn expect_exit(mut self, code: i32, fragment: &str) -> Result<Vec<u8>> {
        if let Some(mut input) = self.child.stdin.take() {
            // The command may have ended already.
            let _ = input.write_all(&self.bytes);
        }
        let output = self.child.wait_with_output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.code() == Some(code) && said.contains(fragment), "{}: {said}", output.status);
        Ok([self.bytes, output.stdout].concat())
    }

    pub fn kill(mut self) -> Result<()> {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }
}

/// Waits until the pool has this many volumes, and no trace of any other.
pub fn expect_volumes(sandbox: &Sandbox, driver: &Driver, count: usize) -> Result<()> {
    wait_until("the pool has no drafts", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
    // The pointer to a draft in an extra pool goes a moment after the draft.
    wait_until(&format!("it has {count} volumes"), || Ok(driver.pool_entries("volumes")?.len() == count))?;
    sandbox.expect_loop_devices(0)
}

/// A plain tar of [`BULK`], which is also in the folder `source`.
pub fn bulky_tar(sandbox: &Sandbox) -> Result<std::path::PathBuf> {
    shell(&sandbox.folder("source")?, &format!("{BULK}; tar --format=posix -cf ../bulk.tar ."))?;
    Ok(sandbox.path("bulk.tar"))
}
