//! `stowage status`, where no orchestrator runs.

use serde_json::{Value, json};

use super::{Outcome, stowage};
use crate::harness::*;
use crate::peers::cluster::{ADDRESSES, controller, member};

pub struct Status(pub Value);

impl Status {
    /// Also checks what holds for every status.
    pub fn of(driver: &Client) -> Result<Self> {
        let output = stowage(driver, ["status", "--output", "json"]).output()?;
        let status = Self(serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?);
        assert!(status.items("attention").all(|it| it["fix"].as_str().is_some_and(|fix| !fix.is_empty())));
        let has_failed = status.items("attention").any(|it| it["status"] == "failure");
        assert_eq!(output.status.code(), Some(has_failed.into()), "{:#}", status.0);
        Ok(status)
    }

    pub fn items(&self, list: &str) -> impl Iterator<Item = &Value> {
        self.0[list].as_array().into_iter().flatten()
    }

    /// Of what needs attention.
    pub fn ids(&self) -> Vec<&str> {
        self.items("attention").filter_map(|it| it["id"].as_str()).collect()
    }

    #[track_caller]
    pub fn volume(&self, named: &str) -> &Value {
        let found = self.items("volumes").find(|it| it["claim"] == named || it["name"] == named);
        found.unwrap_or_else(|| panic!("no volume {named}: {:#}", self.0))
    }

    /// What needs attention under this id, and has all the fragments.
    #[track_caller]
    pub fn expect(&self, id: &str, fragments: &[&str]) -> &Value {
        let matches = |it: &&Value| it["id"] == id && fragments.iter().all(|words| it.to_string().contains(words));
        self.items("attention").find(matches).unwrap_or_else(|| panic!("no {id} with {fragments:?}: {:#}", self.0))
    }
}

#[test]
fn status_shows_the_pool_the_mounts_and_the_last_backup() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.folder("disk")?;
        cmd!("mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", &disk)?;
        let settings = Repository::with_cheap_key(sandbox)?.on(sandbox.driver().pool(disk.join("pool")));
        let driver = settings.flags(["--backup-schedule", "nightly"]).start()?;
        let typed = |line: &str| stowage(&driver, line.split(' '));
        typed("volume create data --size 32MiB").text()?;
        typed("volume create files --size 64MiB --type directory").text()?;
        let target = sandbox.path("mounted");
        typed("volume mount files").arg(&target).text()?;
        let backup = typed("backup create files").json()?;

        let status = Status::of(&driver)?;

        let pool = &status.0["pools"][0];
        let mib = |field: &str| pool[field].as_i64().unwrap_or_default() / MIB;
        assert_eq!([mib("size_bytes"), mib("granted_bytes")], [128, 64 + 32], "{pool}");
        assert!((32..48).contains(&mib("used_bytes")) && (80..=96).contains(&mib("free_bytes")), "{pool}");
        assert_eq!(status.volume("files")["users"], json!([target]));
        assert_eq!(status.volume("files")["last_backup"], backup["created"]);
        assert_eq!(status.volume("data")["last_backup"], Value::Null);
        assert_eq!(status.ids(), ["backup.volumes"]);
        let text = typed("status").text()?;
        assert!(
            text.starts_with("Driver local.stowage.csi needs attention\nwarning  backup.volumes  data has no good")
        );
        assert!(text.lines().any(|row| row.starts_with("files") && row.contains(" ago ")), "{text}");
        status.expect("backup.volumes", &["backup create", status.volume("data")["id"].as_str().context("no id")?]);

        assert!(std::fs::write(disk.join("filler"), vec![1; 128 * MIB as usize]).is_err());
        assert_eq!(Status::of(&driver)?.expect("pool.full", &["is full"])["status"], "failure");
        std::fs::remove_file(disk.join("filler"))?;
        typed("volume unmount files").text().map(drop)
    })
}

#[test]
fn status_names_two_volumes_of_one_name_and_a_damaged_one() -> Result<()> {
    sandbox(|sandbox| {
        let start = |name, address| member(sandbox, name)?.flags(["--peer-listen", address]).start();
        let nodes = [start("node-a", ADDRESSES[0])?, start("node-b", ADDRESSES[1])?, start("node-c", ADDRESSES[2])?];
        // Nodes that do not know each other cannot keep a name to one of them.
        let twins = [nodes[0].create("data", Kind::Directory)?, nodes[1].create("data", Kind::Directory)?];
        let damaged = nodes[2].create("other", Kind::Ext4)?;
        std::fs::remove_file(nodes[2].image(&damaged))?;
        let controller = controller(sandbox)?.start()?;

        let status = Status::of(&controller)?;

        assert_eq!(status.ids(), ["volume.abnormal", "volume.twin", "volume.twin"], "{:#}", status.0);
        status.expect("volume.twin", &[&format!("volume {} has the name of volume {}", twins[0].id, twins[1].id)]);
        assert_eq!((status.items("nodes").count(), status.items("pools").count()), (3, 3));

        let [_a, _b, mut c] = nodes;
        c.kill()?;
        let status = Status::of(&controller)?;
        status.expect("node.down", &["stowage node forget node-c"]);
        status.expect("status.incomplete", &["volumes of a node that is down"]);
        Ok(())
    })
}
