//! Volumes that exist before their PersistentVolumes do.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::fleet::*;
use crate::commands::{Outcome, stowage};
use crate::harness::*;

const HOLDS: [&str; 5] = ["get", "configmaps", "--all-namespaces", "--output=name", "--selector=stowage.csi/held-for"];

fn command(fleet: &Fleet, line: &str) -> Command {
    stowage(&fleet.controller, line.split_whitespace())
}

fn handle(volume: &Value) -> String {
    text(&volume["spec"]["csi"]["volumeHandle"])
}

#[test]
fn a_claim_waits_for_the_lost_volume_of_its_name_until_it_is_adopted_or_given_up() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        fleet.add_class("other", json!({}))?;
        fleet.add_class("kept", json!({ "reclaimPolicy": "Retain", "parameters": { "type": "directory" } }))?;
        let names = ["early", "late", "afresh", "again"];
        names.iter().try_for_each(|name| fleet.add_claim(name, "kept", json!({})))?;
        let old = names.iter().map(|name| fleet.bound(name)).collect::<Result<Vec<_>>>()?;
        fleet.controller.terminate()?;
        fleet.api.kubectl(&["delete", "pvc", "--all"])?;
        fleet.api.kubectl(&["delete", &pv(&old[0]), &pv(&old[1]), &pv(&old[2])])?;
        fleet.controller.restart()?;

        for name in ["early", "afresh", "again"] {
            fleet.add_claim(name, "kept", json!({}))?;
        }
        // Its old volume is released, and not lost.
        assert_ne!(handle(&fleet.bound("again")?), handle(&old[3]));
        fleet.expect_failure("early", "run `stowage adopt`")?;
        fleet.expect_failure("afresh", "annotate pvc afresh stowage.csi/new-volume=true")?;
        fleet.api.kubectl(&["annotate", "pvc/afresh", "stowage.csi/new-volume=true"])?;
        assert_ne!(handle(&fleet.bound("afresh")?), handle(&old[2]));

        let trial = String::from_utf8(command(&fleet, "adopt --dry-run").output()?.stdout)?;
        assert_eq!(trial.matches("would be adopted").count(), 2, "{trial}");
        assert!(trial.contains("claim default/afresh has the PersistentVolume"), "{trial}");
        assert_eq!(fleet.api.find(&pv(&old[0]))?, None);
        command(&fleet, "adopt").assert_exits(4, "left out 1 of 3");

        fleet.add_claim("late", "kept", json!({ "accessModes": ["ReadWriteOncePod"] }))?;
        for (name, old) in names.iter().zip(&old).take(2) {
            let new = fleet.bound(name)?;
            assert_eq!(pv(&new), pv(old));
            for field in ["csi", "nodeAffinity", "capacity", "storageClassName", "persistentVolumeReclaimPolicy"] {
                assert_eq!(new["spec"][field], old["spec"][field], "{field} of {name}");
            }
        }
        command(&fleet, &format!("adopt {} --claim default/rescued", handle(&old[2]))).text()?;
        assert_eq!(handle(&fleet.bound("rescued")?), handle(&old[2]));
        assert_eq!(command(&fleet, "volume show default/rescued").json()?["id"], handle(&old[2]));
        assert_eq!(command(&fleet, "adopt").text()?, "there is nothing to adopt\n");
        assert_eq!(fleet.volume_counts()?.iter().sum::<usize>(), 6);
        Ok(())
    })
}

#[test]
fn a_volume_that_is_made_for_a_claim_is_left_bound_to_it() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        let create = |flags| command(&fleet, &format!("volume create --size 16MiB --node small {flags}"));
        create("made --claim default/made").assert_exits(4, "has no StorageClass");
        fleet.add_waiting_class("local", json!({}))?;
        create("made --claim made").assert_exits(2, "NAMESPACE/NAME");
        create("made --claim default/../x").assert_exits(4, "cannot name a claim");
        create("made --claim nowhere/made").assert_exits(4, "\"nowhere\" not found");
        create("made --claim default/made --storage-class lokal").assert_exits(4, "has no StorageClass \"lokal\"");
        assert_eq!(fleet.volume_counts()?, [0, 0]);

        create("made --type directory --claim default/made").text()?;
        assert_eq!(fleet.api.get("pvc/made")?["status"]["phase"], "Bound");
        assert_eq!(node_of(&fleet.bound("made")?), "small");
        assert_eq!(command(&fleet, "volume show default/made").json()?["name"], "made");
        create("second --claim default/made").assert_exits(4, "has the PersistentVolume");

        fleet.add_claim("raw", "local", json!({ "volumeMode": "Block" }))?;
        create("raw --block --claim default/raw").text()?;
        assert_eq!(fleet.bound("raw")?["spec"]["volumeMode"], "Block");

        // A claim that appears during its import, or after that has failed, gets no empty volume.
        fleet.add_class("eager", json!({}))?;
        let import = |claim| {
            command(
                &fleet,
                &format!(
                    "volume import {claim} --size 16MiB --node small --storage-class eager --claim default/{claim}"
                ),
            )
        };
        for claim in ["late", "afresh"] {
            assert!(!import(claim).stdin(fs::File::open(STOWAGE)?).output()?.status.success());
            fleet.add_claim(claim, "eager", json!({}))?;
            fleet.expect_failure(claim, &format!("`--claim default/{claim}` is making"))?;
        }
        assert_eq!(fleet.volume_counts()?, [2, 0]);
        let archive = sandbox.path("archive.tar");
        cmd!("tar", "-cf", archive, "-C", sandbox.folder("old")?, ".")?;
        let imported = import("late").stdin(fs::File::open(archive)?).json()?;
        assert_eq!(imported["id"], handle(&fleet.bound("late")?));
        fleet.api.kubectl(&["annotate", "pvc/afresh", "stowage.csi/new-volume=true"])?;
        fleet.bound("afresh")?;
        assert_eq!(fleet.api.kubectl(&HOLDS)?, "");

        // Nor does a hold outlast a claim that gets its volume elsewhere.
        assert!(!import("other").stdin(fs::File::open(STOWAGE)?).output()?.status.success());
        assert_ne!(fleet.api.kubectl(&HOLDS)?, "");
        fleet.add_claim("other", "foreign", json!({ "volumeName": "foreign" }))?;
        fleet.controller.terminate()?;
        fleet.controller.restart()?;
        wait_until("the hold has ended", || Ok(fleet.api.kubectl(&HOLDS)?.is_empty()))?;
        fleet.api.kubectl(&["delete", "pvc/late", "pvc/afresh"])?;

        // The class's reclaim policy applies.
        fs::write(data_of(&fleet, &fleet.small, "made")?.join("file"), "data")?;
        fleet.api.delete("pvc/made")?;
        wait_until("its volume is gone", || Ok(fleet.volume_counts()? == [1, 0]))
    })
}
