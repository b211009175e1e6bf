//! What a node does while DRBD suspends its I/O. A script plays `drbdsetup`, with the JSON of drbd-utils 9.22.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::*;
use crate::linstor::cluster::{Attaching, Cluster};

const NODES: [&str; 3] = ["n1", "n2", "n3"];

struct Drbdsetup {
    _tool: Tool,
    status: PathBuf,
    demoted: PathBuf,
}

impl Drbdsetup {
    /// `on_demotion` is a line of shell.
    fn of(sandbox: &Sandbox, driver: &Driver, on_demotion: &str) -> Result<Self> {
        let [status, demoted] = ["status", "demoted"].map(|name| sandbox.path(driver.node_id()).join(name));
        fs::write(&status, "[\n]\n")?;
        fs::write(&demoted, "")?;
        let script = format!(
            r#"case "$*" in "status --json all") cat {status:?};; "secondary --force "*) echo "$3" >>{demoted:?}; {on_demotion};; *) exit 20;; esac"#
        );
        Ok(Self { _tool: driver.script_tool("drbdsetup", &script)?, status, demoted })
    }

    /// Each resource is primary, and comes with the reason for its suspension.
    fn show(&self, resources: &[(&str, &str)]) -> Result<()> {
        let resource = |(minor, (name, reason)): (usize, &(&str, &str))| {
            json!({
                "name": name, "node-id": 0, "role": "Primary", "suspended": true, "suspended-user": *reason == "user",
                "suspended-no-data": *reason == "no-data", "suspended-fencing": false, "suspended-quorum": *reason == "quorum",
                "force-io-failures": false, "devices": [{ "volume": 0, "minor": 1000 + minor }], "connections": [],
            })
        };
        let draft = self.status.with_extension("new");
        fs::write(&draft, resources.iter().enumerate().map(resource).collect::<Value>().to_string())?;
        Ok(fs::rename(draft, &self.status)?)
    }

    fn demoted(&self) -> Result<Vec<String>> {
        Ok(fs::read_to_string(&self.demoted)?.lines().map(str::to_owned).collect())
    }
}

struct Frozen(PathBuf);

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = cmd!("fsfreeze", "--unfreeze", self.0);
    }
}

fn load_drbd() -> Result<()> {
    cmd!("mount", "-t", "tmpfs", "tmpfs", "/sys/module")?;
    fs::create_dir("/sys/module/drbd")?;
    Ok(fs::write("/sys/module/drbd/version", "9.2.14\n")?)
}

fn seed(linstor: &Cluster, name: &str) -> Result<Volume> {
    Ok(linstor.seed(Kind::Ext4, json!({ "name": name, "nodes": NODES }))?.0)
}

#[test]
fn a_suspended_node_is_demoted_only_from_a_volume_that_another_has_taken_over() -> Result<()> {
    sandbox(|sandbox| {
        load_drbd()?;
        let linstor = Cluster::of_nodes(sandbox, NODES.map(|node| format!("name={node}")), &[])?;
        let (old, new) = (linstor.driver("n1")?, linstor.driver("n2")?);
        let drbdsetup = Drbdsetup::of(sandbox, &old, ":")?;
        let [waiting, snapshot, shared, taken] =
            ["waiting", "snapshot", "shared", "taken"].map(|name| seed(&linstor, name));
        let (waiting, snapshot, shared, taken) = (waiting?, snapshot?, shared?, taken?);
        let target = old.bring_up(&waiting)?;

        linstor.node("n1", "partition")?;
        for volume in [&snapshot, &shared, &taken] {
            new.bring_up(volume)?;
        }
        let two_primaries = json!({ "override_props": { "DrbdOptions/Net/allow-two-primaries": "yes" } });
        linstor.call(reqwest::Method::PUT, "v1/resource-definitions/shared", two_primaries)?;
        // The one to demote comes last, so the others have been judged by then.
        let suspended = [("waiting", "quorum"), ("snapshot", "user"), ("shared", "quorum"), ("foreign", "quorum")];
        drbdsetup.show(&[&suspended[..], &[("taken", "quorum")]].concat())?;

        wait_until("a volume is demoted", || Ok(!drbdsetup.demoted()?.is_empty()))?;
        assert_eq!(drbdsetup.demoted()?[0], "taken");
        let condition = old.stats(&waiting, &target)?.volume_condition.context("no condition")?;
        assert!(condition.abnormal && condition.message.contains("DRBD has suspended"), "{condition:?}");
        Ok(())
    })
}

#[test]
fn the_last_unmount_of_a_suspended_volume_ends_though_linstor_is_out_of_reach() -> Result<()> {
    sandbox(|sandbox| {
        load_drbd()?;
        // The stand-in's devices lie on this disk, so its freeze holds their writes as DRBD would.
        let disk = sandbox.disk("linstor", "ext4", GIB)?;
        let linstor = Cluster::of_nodes(sandbox, NODES.map(|node| format!("name={node}")), &[])?;
        let driver = linstor.driver("n1")?;
        let drbdsetup = Drbdsetup::of(sandbox, &driver, &format!("fsfreeze --unfreeze {:?} || :", disk.path()))?;
        let data = seed(&linstor, "data")?;
        let (first, last) = (driver.bring_up(&data)?, driver.target(&data, "other"));
        driver.call(driver.prepare(&data, "other")?)?;
        write_payload(&first, "synced")?;

        linstor.inject(".*", json!({ "status": 503, "times": -1 }))?;
        drbdsetup.show(&[("data", "no-data")])?;
        driver.unpublish(&data, &first)?;
        wait_until("the node has asked LINSTOR in vain", || Ok(driver.log()?.contains("cannot free the volumes")))?;
        assert!(drbdsetup.demoted()?.is_empty());

        let _frozen = cmd!("fsfreeze", "--freeze", disk.path()).map(|_| Frozen(disk.path().into()))?;
        let unmount = driver.spawn(driver.unpublish_request(&data, &last));
        wait_until("the unmount ends", || Ok(unmount.is_finished()))?;
        unmount.wait()?;
        assert_eq!(drbdsetup.demoted()?[0], "data");
        linstor.heal()?;
        driver.expect_content(&data, "synced")
    })
}
