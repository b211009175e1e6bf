//! The commands of `docs/nomad.md`, taken from the page and run with the ACL policy that it gives.

use std::fs;

use super::harness::*;

/// The first block of commands under a heading.
pub fn commands(heading: &str) -> Result<String> {
    let page = fs::read_to_string("docs/nomad.md")?;
    let block = || page.split_once(&format!("# {heading}\n"))?.1.split_once("```sh\n")?.1.split_once("```");
    Ok(block().with_context(|| format!("docs/nomad.md has no commands under {heading:?}"))?.0.to_owned())
}

struct Reader {
    token: String,
}

impl Reader {
    fn follow(&self, heading: &str) -> Result<String> {
        self.shell(&commands(heading)?)
    }

    fn shell(&self, script: &str) -> Result<String> {
        feed(&format!("read -r NOMAD_TOKEN || true\n{script}"), &self.token)
    }
}

#[test]
fn the_manual_works_as_written_with_the_rights_that_it_lists() -> Result<()> {
    alone(|_| {
        plugins::uninstall()?;
        for client in CLIENTS {
            LAB.shell(client, "docker tag lab.test/workload:1 busybox:1.37")?;
        }
        shell(&commands("The plugins' policy")?)?;
        shell(&commands("Access control")?)?;
        let reader = Reader { token: shell("nomad acl token create -policy stowage-operator -t '{{.SecretID}}'")? };

        ensure!(commands("A first volume")?.lines().count() <= 5, "the first volume takes more than five commands");
        let output = reader.follow("A first volume")?;
        ensure!(output.lines().last().is_some_and(|line| line.starts_with("hello from ")), "{output}");

        ensure!(reader.follow("Choose the client")?.contains("stowage.csi/node=two"));
        reader.follow("Expand")?;
        ensure!(api::<Value>("volume/csi/database")?["Capacity"] == 1 << 30);

        reader.follow("Snapshot, restore and clone")?;
        reader.follow("Register")?;
        for copy in ["restored", "clone"] {
            let status: Value = api(&format!("volume/csi/{copy}"))?;
            let (key, client) = status["ExternalID"].as_str().and_then(|id| id.split_once('@')).context("no id")?;
            let image = format!("{}/volumes/{key}/image", plugins::LOCAL_POOL);
            let greetings = LAB.shell(client, &format!("debugfs -R 'cat /greetings' {image}"))?;
            ensure!(greetings == format!("hello from {client}"), "{copy} holds {greetings:?}");
        }

        let folder = tempfile::tempdir()?;
        let export = fs::read_to_string("docs/export.md")?;
        let function = export.split("```sh\n").find_map(|block| block.strip_prefix("save_export()")?.split_once("```"));
        let (function, transfer) = (function.context("no save_export")?.0, commands("Export and import")?);
        let output = reader.shell(&format!("cd {}\nsave_export(){function}{transfer}", folder.path().display()))?;
        ensure!(output.contains("imported volume database-2"), "{output}");
        reader.shell(&format!("{} volume delete database-2 --yes", plugins::exec("stowage-local", "three")?))?;

        reader.follow("Volumes that move: the shared backend")?;
        let output = LAB.shell("one", &format!("ls {}/volumes/*/data", plugins::SHARED_POOL))?;
        ensure!(output.lines().filter(|line| line.starts_with("from-")).count() == 2, "{output}");

        let secret = || reader.shell("nomad var get -item peer_secret nomad/jobs/stowage-local");
        let old = secret()?;
        reader.follow("Rotate the secret")?;
        let new = secret()?;
        ensure!(new != old && new.lines().count() == 1, "the secret was not replaced");

        reader.follow("Delete")?;
        reader.shell("nomad job stop uploads; nomad job stop hello")?;
        for volume in ["hello", "restored", "clone", "uploads"] {
            eventually(|| reader.shell(&format!("nomad volume delete {volume}")))?;
        }
        for client in CLIENTS {
            let left = LAB.shell(client, &format!("find {}/volumes {0}/snapshots -mindepth 1", plugins::LOCAL_POOL))?;
            ensure!(left.is_empty(), "{client} still has {left}");
        }
        Ok(())
    })
}
