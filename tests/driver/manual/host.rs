//! The examples that need no cluster, run as written.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::examples::{Place, script};
use crate::harness::*;

/// A root shell on a host with no volumes, whose `stowage` is in `target/release`.
struct Reader<'a>(&'a Sandbox);

impl<'a> Reader<'a> {
    fn new(sandbox: &'a Sandbox) -> Result<Self> {
        // Mounts, since the folders that are covered next may hold the programs.
        let stowage = env::var("STOWAGE").unwrap_or_else(|_| STOWAGE.into());
        for (name, program) in [("stowage", stowage), ("restic", cmd!("sh", "-c", "command -v restic")?)] {
            let copy = sandbox.folder("target/release")?.join(name);
            fs::write(&copy, "")?;
            cmd!("mount", "--bind", program, copy)?;
        }
        let (upper, work) = (sandbox.folder("etc")?, sandbox.folder("etc-work")?);
        fs::write(upper.join("hosts"), "127.0.0.1 node-a node-b node-c\n")?;
        let layers = format!("lowerdir=/etc,upperdir={},workdir={}", upper.display(), work.display());
        cmd!("mount", "--types", "overlay", "--options", layers, "overlay", "/etc")?;
        for folder in ["run", "var/lib", "mnt", "srv"] {
            cmd!("mount", "--bind", sandbox.folder(folder)?, Path::new("/").join(folder))?;
        }
        Ok(Self(sandbox))
    }

    fn shell(&self, script: &str) -> Command {
        let (mut shell, home) = (Command::new("/bin/bash"), self.0.root());
        shell.args(["-eo", "pipefail", "-c", script]).current_dir(home).env_clear().env("HOME", home);
        shell.env("PATH", format!("{}/target/release:/usr/sbin:/usr/bin:/sbin:/bin", home.display()));
        shell
    }

    fn run(&self, script: &str) -> Result<String> {
        run(&mut self.shell(script))
    }

    /// The driver ends with the sandbox.
    fn serve(&self, script: &str) -> Result<Process> {
        let shell = Process::spawn(&mut self.shell(script))?;
        wait_until("the driver answers", || Ok(self.run("stowage volume list").is_ok()))?;
        Ok(shell)
    }
}

fn commands(link: &str) -> Result<String> {
    script(link, Place::Host)
}

#[test]
fn the_first_volume_of_the_readme_works_as_written() -> Result<()> {
    sandbox(|sandbox| {
        let reader = Reader::new(sandbox)?;
        let _driver = reader.serve("stowage serve")?;

        let output = reader.run(&commands("README.md#a-first-volume")?)?;

        assert!(output.lines().any(|line| line.starts_with("data ")), "the list lacks the volume: {output}");
        assert!(!Path::new("/mnt/data/greeting").exists(), "the file went to the bare folder");
        assert_eq!(fs::read_dir("/var/lib/stowage/volumes")?.count(), 0);
        Ok(())
    })
}

#[test]
fn the_copies_and_backups_on_a_host_work_as_written() -> Result<()> {
    sandbox(|sandbox| {
        let reader = Reader::new(sandbox)?;
        fs::create_dir("/srv/backups")?;
        let _driver = reader.serve(&commands("serve.md#backups")?)?;
        let in_volume = |name: &str, script: &str| {
            reader.run(&format!(
                "stowage volume mount {name} /mnt/it >&2; (cd /mnt/it; {script}); stowage volume unmount {name} >&2"
            ))
        };
        reader.run("stowage volume create data --size 16MiB")?;
        in_volume("data", "echo hello >greeting")?;

        reader.run(&commands("snapshots.md#on-a-host")?)?;
        for volume in ["data", "data-2", "data-3"] {
            assert_eq!(in_volume(volume, "cat greeting")?, "hello", "{volume}");
        }

        reader.run("stowage backup create data")?;
        reader.run(&commands("backup.md#restore-with-restic-alone")?)?;
        assert_eq!(fs::read_to_string(sandbox.path("restored/greeting"))?, "hello\n");
        Ok(())
    })
}

#[test]
fn the_exports_and_imports_on_a_host_work_as_written() -> Result<()> {
    sandbox(|sandbox| {
        let reader = Reader::new(sandbox)?;
        let _driver = reader.serve("stowage serve")?;
        reader.run("mkdir /srv/old; echo hello >/srv/old/greeting")?;
        reader.run("tar -C /srv/old -c . | stowage volume import data --size 16MiB")?;

        reader.run(&commands("export.md#compress-or-pipe-an-export")?)?;
        reader.run(&commands("export.md#bring-in-a-folder")?)?;

        for volume in ["data-again", "old"] {
            let read = format!("stowage volume export {volume} --format files | tar -xO ./greeting");
            assert_eq!(reader.run(&read)?, "hello", "{volume}");
        }
        reader.run("stowage volume export data data.tar")?;
        let sums = reader.run(&commands("export.md#the-format-version-1")?)?;
        let words: Vec<_> = sums.split_whitespace().collect();
        assert_eq!(words, [words[0], "-", "stowage-sha256", words[0]]);
        Ok(())
    })
}

#[test]
fn a_host_with_peers_starts_as_written() -> Result<()> {
    sandbox(|sandbox| {
        let reader = Reader::new(sandbox)?;

        let _driver = reader.serve(&commands("local.md#set-up")?)?;

        TcpStream::connect("127.0.0.1:9810").context("nothing listens for peers")?;
        assert!(reader.run("stowage node list")?.contains(" up"));
        assert_eq!(reader.run("stat -c %a /etc/stowage/peer-secret")?, "600");
        Ok(())
    })
}
