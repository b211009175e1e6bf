//! `nomad-stowage`, which is also `kubectl stowage`, with a `nomad` that runs the command here. The cluster suite has
//! the real programs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use super::Outcome;
use crate::harness::*;

/// An allocation's id is its driver's socket, and its working directory is not the user's.
const NOMAD: &str = r#"#!/bin/bash
[[ $2 == status ]] && exec cat allocations
rm drop-next 2>/dev/null && exit 0
[[ $4 == -i=true ]] || exec </dev/null
set -o pipefail && cd /proc && STOWAGE_ENDPOINT=$7 "$PROGRAM" "${@:9}" | head -c "-${CUT:-0}"
"#;

#[test]
fn a_command_reaches_the_driver_of_its_volume_and_its_files_are_the_user_s() -> Result<()> {
    sandbox(|sandbox| {
        let (home, one, other) = (sandbox.folder("home")?, sandbox.node("a").start()?, sandbox.node("b").start()?);
        let line = |job, driver: &Driver| format!("default {job} {} client\n", driver.socket().display());
        let lines = [line("web", &other), line("stowage-local", &one), line("stowage-shared", &other)];
        fs::write(home.join("allocations"), lines.concat())?;
        fs::write(home.join("nomad"), NOMAD)?;
        fs::set_permissions(home.join("nomad"), fs::Permissions::from_mode(0o755))?;
        let typed = |line: &str| {
            let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/nomad-stowage"));
            command.env_clear().env("PATH", format!("{}:/usr/bin:/bin", home.display())).env("PROGRAM", STOWAGE);
            command.args(line.split(' ')).current_dir(&home).stdin(Stdio::null());
            command
        };

        typed("volume create data --type directory").assert_exits(2, "choose one with --backend");
        typed("status --backend hcloud").assert_exits(5, "no stowage controller is running for hcloud");
        let made = typed("volume create data --type directory --backend=Shared").json()?;
        let data = other.pool().join("volumes").join(&other.pool_entries("volumes")?[0]).join("data");
        write_payload(&data, "orders")?;
        // A session that Nomad drops exits with 0, and must not make the first driver seem to have the volume.
        fs::write(home.join("drop-next"), "")?;
        assert_eq!(typed("volume show data").json()?["id"], made["id"]);
        assert_eq!(typed("status").text()?.matches("nothing needs attention").count(), 2);

        typed("volume export data data.tar --backend shared").env("CUT", "512").assert_exits(5, "cut short");
        typed("volume export absent data.tar --backend local").assert_exits(3, "no volume");
        assert_eq!(cmd!("ls", home)?, "allocations\nnomad");
        typed("volume export --format files --allow-torn data data.tar").text()?;
        typed("volume export data data.tar").assert_exits(4, "exists already");
        typed("--backend local volume import copy -p uid=7 data.tar --type=directory").text()?;
        expect_payload(&one.pool().join("volumes").join(&one.pool_entries("volumes")?[0]).join("data"), "orders")?;
        typed("volume delete data copy --yes").assert_exits(2, "several drivers");

        // A driver that cannot be asked may have a volume of that name too.
        fs::remove_file(one.socket())?;
        typed("volume delete data --yes").assert_exits(2, "several drivers");
        assert_eq!(other.pool_entries("volumes")?.len(), 1);
        Ok(())
    })
}
