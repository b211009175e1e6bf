//! Copies of a claim: through the standard snapshot resources, and as a clone.

use super::harness::*;

const CLASSES: [(&str, &str); 3] =
    [("stowage-local", "stowage-local"), ("xfs", "stowage-local"), ("stowage-shared", "stowage-shared")];

/// The copy must hold what the source held then, and the source, mounted beside it, what it was given since.
fn expect_copy(scene: &Scene, class: &str, source: Value, copied: &str, current: &str) -> Result<()> {
    let copy = format!("{class}-copy");
    scene.claim(Claim::new(&copy, class).with("dataSource", source))?;
    scene.start(Pod::new(&copy, &copy).on("k0s"))?;
    scene.expect_note(&copy, copied)?;
    scene.write_note(&copy)?;
    scene.expect_note(class, current)
}

#[test]
fn a_snapshot_restores_what_its_claim_held() -> Result<()> {
    alone(|scene| {
        // The snapshot parts come after stowage, as they often do. An upgrade then adds the snapshot classes.
        release::install(release::usual_values())?;
        LAB.call(&["snapshots"])?;
        release::submit(&release::usual_values())?;

        for (class, snapshot_class) in CLASSES {
            scene.start_with_claim(class, class, "k0s")?;
            let old = scene.write_note(class)?;
            scene.apply(&json!({
                "apiVersion": "snapshot.storage.k8s.io/v1",
                "kind": "VolumeSnapshot",
                "metadata": {"name": class},
                "spec": {"volumeSnapshotClassName": snapshot_class, "source": {"persistentVolumeClaimName": class}},
            }))?;
            scene.kubectl(&format!(
                "wait volumesnapshot/{class} --for jsonpath={{.status.readyToUse}}=true --timeout 3m"
            ))?;
            let new = scene.write_note(class)?;

            let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": class});
            expect_copy(scene, class, source, &old, &new)?;
        }

        let in_pools = || {
            LAB.shell("k0s", &format!("find {} {} -name 'snap-*' -type d", release::LOCAL_POOL, release::SHARED_POOL))
        };
        assert_eq!(in_pools()?.lines().count(), CLASSES.len());
        scene.kubectl("delete volumesnapshots --all --timeout 3m")?;
        eventually(|| {
            let left = in_pools()? + &kubectl("get volumesnapshotcontents --output name")?;
            ensure!(left.is_empty(), "left over: {left}");
            Ok(())
        })
    })
}

#[test]
fn a_clone_starts_as_its_source_and_goes_its_own_way() -> Result<()> {
    alongside(|scene| {
        CLASSES.into_iter().try_for_each(|(class, _)| {
            scene.start_with_claim(class, class, "k0s")?;
            let note = scene.write_note(class)?;

            expect_copy(scene, class, json!({"kind": "PersistentVolumeClaim", "name": class}), &note, &note)
        })
    })
}

#[test]
fn a_pod_that_names_no_node_follows_its_clone_to_the_source_s() -> Result<()> {
    alongside(|scene| {
        scene.start_with_claim("source", "stowage-local", "microk8s")?;
        let note = scene.write_note("source")?;

        let source = json!({"kind": "PersistentVolumeClaim", "name": "source"});
        scene.claim(Claim::new("clone", "stowage-local").with("dataSource", source))?;
        scene.start(Pod::new("clone", "clone"))?;

        scene.expect_note("clone", &note)
    })
}
