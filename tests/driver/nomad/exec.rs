//! Output through an `exec` that may drop its end.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::*;

/// The shell function of the manual.
fn save_export() -> Result<String> {
    let page = fs::read_to_string("docs/export.md")?;
    let body = page.split_once("save_export() {").and_then(|(_, rest)| rest.split_once("\n}\n"));
    Ok(format!("save_export() {{{}\n}}", body.context("docs/export.md has no save_export")?.0))
}

#[test]
fn the_manuals_export_gives_a_whole_file_or_none() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, folder) = (sandbox.driver().start()?, sandbox.folder("backups")?);
        driver.mounted("data", Kind::Directory)?;
        let script = format!("{}\nsave_export data.tar sh -c \"$0\"", save_export()?);
        let save = |damage: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, &format!("{STOWAGE} volume export data {damage}")]);
            run(shell.current_dir(&folder).env("STOWAGE_ENDPOINT", driver.socket()))
        };

        for damage in ["| head -c -1", "| head -c -512", "| head -c 1024", "| tr a b", ">/dev/null", "; exit 1"] {
            assert!(save(damage).is_err(), "{damage} passed");
            assert_eq!(fs::read_dir(&folder)?.count(), 0, "{damage} left a file");
        }
        save("")?;

        let file = folder.join("data.tar");
        cmd!(STOWAGE, "volume", "import", "again", file, "--endpoint", driver.socket())?;
        assert!(save("").is_err(), "the file was replaced");
        Ok(())
    })
}

/// A busy machine can only lengthen the wait. The cluster suite shows that it is long enough.
#[test]
fn a_command_in_a_nomad_task_waits_for_its_output_to_arrive() -> Result<()> {
    let (mut command, start) = (Command::new(STOWAGE), Instant::now());
    run(command.args(["completions", "fish"]).env("NOMAD_ALLOC_DIR", "/alloc").env("NOMAD_ALLOC_ID", "any"))?;
    assert!(start.elapsed() >= Duration::from_secs(1));
    Ok(())
}
