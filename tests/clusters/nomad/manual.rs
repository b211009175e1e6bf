//! The manual's examples for Nomad, read from its pages and run with the ACL policy that it gives.

use super::harness::*;
use crate::examples::{Place, script};

/// A section's commands for Nomad, with `nomad-stowage` at the end of the `PATH`.
pub fn commands(link: &str) -> Result<String> {
    Ok(format!("PATH=$PATH:{}/scripts; {}", env!("CARGO_MANIFEST_DIR"), script(link, Place::Nomad)?))
}

struct Reader {
    token: String,
}

impl Reader {
    fn follow(&self, link: &str) -> Result<String> {
        self.shell(&commands(link)?).context(link.to_owned())
    }

    fn shell(&self, script: &str) -> Result<String> {
        feed(&format!("read -r NOMAD_TOKEN || true\n{script}"), &self.token)
    }
}

/// The client that has the volume `hello`, once its job runs there.
fn await_hello() -> Result<String> {
    eventually(|| {
        let id = shell("nomad volume status -t '{{.ExternalID}}' hello")?;
        let client = id.split_once('@').context("no client in the id")?.1;
        plugins::allocation_on("hello", client).map(|_| client.to_owned())
    })
}

fn move_drain_and_retire(reader: &Reader) -> Result<()> {
    if await_hello()? == "two" {
        shell(&format!("{} volume move hello --to one", plugins::exec("stowage-local", "one")?))?;
        await_hello()?;
    }
    reader.follow("moving.md#move-a-volume")?;
    assert_eq!(await_hello()?, "two");

    shell(&commands("moving.md#drain-a-node")?)?;
    ensure!(!plugins::allocations("hello")?.iter().any(Allocation::is_running), "it runs without its volume");
    shell(&commands("moving.md#end-a-drain")?)?;
    assert_eq!(await_hello()?, "two");

    shell(&commands("moving.md#retire-a-node")?)?;
    assert_ne!(await_hello()?, "two");
    shell(&commands("moving.md#end-a-drain")?)?;
    eventually(|| shell(&format!("{} node evacuate two --cancel", plugins::exec("stowage-local", "two")?)))?;
    plugins::await_healthy(CLIENTS.len())
}

fn restore_and_adopt(reader: &Reader) -> Result<()> {
    reader.shell("nomad job stop -detach hello")?;
    eventually(|| reader.shell("nomad volume deregister hello"))?;
    reader.follow("rebuilding.md#from-the-pools")?;
    reader.follow("snapshots.md#restore-in-place")?;
    reader.follow("snapshots.md#delete-a-snapshot")?;

    // Each start has added a line, and the snapshot has only the first.
    reader.shell("nomad job run deploy/nomad/examples/hello.nomad.hcl")?;
    let allocation = plugins::allocation_on("hello", &await_hello()?)?;
    assert_eq!(shell(&format!("nomad alloc logs {allocation}"))?.lines().count(), 2);
    reader.shell("nomad job stop -detach hello").map(drop)
}

fn upgrade_forget_and_uninstall(reader: &Reader) -> Result<()> {
    with_new_client(&[], |client| {
        plugins::await_healthy(CLIENTS.len() + 1)?;
        LAB.call(&["destroy", client])?;
        let id = client_id(client)?;
        await_text(r#""Status":"down""#, || Ok(api::<Value>(&format!("node/{id}"))?.to_string()))?;
        shell(&commands("lost-node.md#forget")?.replace(" two ", &format!(" {client} ")))?;
        let nodes = shell(&format!("{} node list", plugins::exec("stowage-local", "one")?))?;
        ensure!(nodes.lines().any(|line| line.contains(client) && line.contains("forgotten")), "{nodes}");
        Ok(())
    })?;

    for client in CLIENTS {
        LAB.shell(client, &format!("docker tag {} stowage:next", plugins::IMAGE))?;
    }
    reader.shell(&commands("upgrade.md#nomad")?.replace(":TAG", ":next"))?;
    await_text("stowage:next", || LAB.shell("one", "docker ps --format {{.Image}}"))?;

    shell(&commands("upgrade.md#uninstall")?)?;
    await_text("none", || LAB.shell("one", "docker ps --format {{.Image}} | grep stowage:next || echo none")).map(drop)
}

#[test]
fn the_manual_works_as_written_with_the_rights_that_it_lists() -> Result<()> {
    alone(|_| {
        plugins::uninstall()?;
        for client in CLIENTS {
            LAB.shell(client, "docker tag lab.test/workload:1 busybox:1.37")?;
        }
        shell(&commands("nomad.md#the-plugins-policy")?)?;
        shell(&commands("nomad.md#access-control")?)?;
        let reader = Reader { token: shell("nomad acl token create -policy stowage-operator -t '{{.SecretID}}'")? };

        ensure!(
            commands("nomad.md#a-first-volume")?.lines().count() <= 5,
            "the first volume takes more than five commands"
        );
        let output = reader.follow("nomad.md#a-first-volume")?;
        ensure!(output.lines().last().is_some_and(|line| line.starts_with("hello from ")), "{output}");

        ensure!(reader.follow("nomad.md#choose-the-client")?.contains("stowage.csi/node=two"));
        reader.follow("nomad.md#expand")?;
        ensure!(api::<Value>("volume/csi/database")?["Capacity"] == 1 << 30);

        let home = tempfile::tempdir()?;
        let install = script("nomad.md#run-stowages-commands", Place::Nomad)?;
        let status = reader.shell(&format!("HOME={}; PATH=~/.local/bin:$PATH; {install}", home.path().display()))?;
        ensure!(status.contains("default/database"), "{status}");

        reader.follow("snapshots.md#take-a-snapshot")?;
        reader.follow("snapshots.md#restore-or-clone-into-a-new-volume")?;
        reader.follow("nomad.md#register")?;
        for copy in ["restored", "clone"] {
            let status: Value = api(&format!("volume/csi/{copy}"))?;
            let (key, client) = status["ExternalID"].as_str().and_then(|id| id.split_once('@')).context("no id")?;
            let image = format!("{}/volumes/{key}/image", plugins::LOCAL_POOL);
            let greetings = LAB.shell(client, &format!("debugfs -R 'cat /greetings' {image}"))?;
            ensure!(greetings == format!("hello from {client}"), "{copy} holds {greetings:?}");
        }

        let folder = tempfile::tempdir()?;
        let transfer = commands("nomad.md#export-and-import")?;
        let output = reader.shell(&format!("cd {}\n{transfer}", folder.path().display()))?;
        ensure!(output.contains("imported volume database-2"), "{output}");
        reader.shell(&format!("{} volume delete database-2 --yes", plugins::exec("stowage-local", "three")?))?;

        reader.follow("nomad.md#shared-volumes")?;
        let output = LAB.shell("one", &format!("ls {}/volumes/*/data", plugins::SHARED_POOL))?;
        ensure!(output.lines().filter(|line| line.starts_with("from-")).count() == 2, "{output}");

        let secret = || reader.shell("nomad var get -item peer_secret nomad/jobs/stowage-local");
        let old = secret()?;
        reader.follow("nomad.md#rotate-the-secret")?;
        let new = secret()?;
        ensure!(new != old && new.lines().count() == 1, "the secret was not replaced");

        reader.follow("nomad.md#delete")?;
        reader.shell("nomad job stop -detach uploads")?;
        shell(&commands("nomad.md#the-policy-for-moves")?)?;
        move_drain_and_retire(&reader)?;
        restore_and_adopt(&reader)?;
        shell("nomad acl policy delete stowage-local-rebind")?;
        for volume in ["hello", "restored", "clone", "uploads"] {
            eventually(|| reader.shell(&format!("nomad volume delete {volume}")))?;
        }
        for client in CLIENTS {
            let left = LAB.shell(client, &format!("find {}/volumes {0}/snapshots -mindepth 1", plugins::LOCAL_POOL))?;
            ensure!(left.is_empty(), "{client} still has {left}");
        }
        upgrade_forget_and_uninstall(&reader)
    })
}
