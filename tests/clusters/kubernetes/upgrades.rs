//! From the last release's chart and image to these, and back, with the commands of `docs/upgrade.md`.

use super::harness::release::{LOCAL_POOL, SHARED_POOL};
use super::harness::*;
use super::snapshots::take_snapshot;
use crate::lab::IMAGE;
use crate::upgrades::{Journal, LAST_RELEASE, LAST_TAG, prepare};

const NODE: &str = "k0s";

/// A pod and a claim of one name.
struct Writer<'a> {
    scene: &'a Scene,
    name: &'static str,
    journal: Journal,
}

impl<'a> Writer<'a> {
    fn new(scene: &'a Scene, name: &'static str, class: &str) -> Result<Self> {
        scene.claim(Claim::new(name, class))?;
        let mut writer = Self { scene, name, journal: Journal::default() };
        writer.start(NODE)?;
        Ok(writer)
    }

    fn start(&mut self, node: &str) -> Result<()> {
        self.scene.start(Pod::new(self.name, self.name).on(node))?;
        self.journal.resume(|script| self.scene.shell(self.name, script))
    }

    fn expect_writing(&mut self) -> Result<()> {
        self.journal.expect_growth(|script| self.scene.shell(self.name, script)).context(self.name)
    }

    /// Returns once the volume is unstaged, so that the next start mounts it afresh.
    fn stop(&mut self) -> Result<()> {
        self.expect_writing()?;
        let volume = self.scene.volume(self.name)?;
        self.scene.kubectl(&format!("delete pod {}", self.name))?;
        eventually(|| {
            for node in NODES {
                let mounts = volume.mounts_on(node)?;
                ensure!(mounts.is_empty(), "{node} still has {mounts:#?}");
            }
            ensure!(volume.loop_devices()? == 0, "{} still has a loop device", self.name);
            Ok(())
        })
    }

    fn restart(&mut self, node: &str) -> Result<()> {
        self.stop()?;
        self.start(node)
    }
}

/// Runs helm, and waits until every pod has the image.
fn helm(line: &str, image: &str) -> Result<()> {
    LAB.call(&["run", "helm", "-n", "stowage"].into_iter().chain(line.split_whitespace()).collect::<Vec<_>>())?;
    release::await_ready()?;
    eventually(|| {
        let running = "--field-selector status.phase=Running --output jsonpath={..spec.containers[*].image}";
        let images = kubectl(&format!("get pods --namespace stowage {running}"))?;
        ensure!(images.split(' ').all(|found| found == image), "the pods have {images}");
        Ok(())
    })
}

fn expect_restore(scene: &Scene, name: &str, snapshot: Value, note: &str) -> Result<()> {
    scene.claim(Claim::new(name, "image").with("dataSource", snapshot))?;
    scene.start(Pod::new(name, name).on(NODE))?;
    scene.expect_note(name, note)?;
    scene.kubectl(&format!("delete pod {name}")).map(drop)
}

#[test]
fn writers_outlast_an_upgrade_from_the_last_release_and_a_rollback() -> Result<()> {
    alone(|scene| {
        release::uninstall()?;
        kubectl("delete namespace stowage --ignore-not-found")?;
        prepare(&LAB, &NODES, [LOCAL_POOL, SHARED_POOL])?;
        LAB.call(&["snapshots"])?;
        let last_image = format!("stowage:{LAST_TAG}");
        let install = format!(
            "install stowage {LAST_RELEASE}/deploy/helm/stowage --create-namespace --set image.tag={LAST_TAG}
             --set local.storageClasses.image.parameters.type=image
             --set shared.enabled=true,shared.pool={SHARED_POOL},shared.createPool=true"
        );
        helm(&install, &last_image)?;
        let mut steady = Writer::new(scene, "steady", "image")?;
        let mut image = Writer::new(scene, "image", "image")?;
        let mut plain = Writer::new(scene, "plain", "stowage-local")?;
        let mut shared = Writer::new(scene, "shared", "stowage-shared")?;
        let note = scene.write_note("image")?;
        let snapshot = take_snapshot(scene, "old", "stowage-local", "image")?;

        let tag = env!("CARGO_PKG_VERSION");
        let upgrade = format!("upgrade stowage deploy/helm/stowage --reset-then-reuse-values --set image.tag={tag}");
        helm(&upgrade, IMAGE)?;

        steady.expect_writing()?;
        image.restart(NODE)?;
        plain.restart(NODE)?;
        shared.restart("stock")?;
        expect_restore(scene, "from-old", snapshot, &note)?;
        let mut new = Writer::new(scene, "new", "stowage-local")?;
        assert!(scene.data_mebibytes("new")? <= 320, "the default class makes no image");
        let note = scene.write_note("new")?;
        let snapshot = take_snapshot(scene, "new", "stowage-local", "new")?;

        // The last release does not recognise an image that this one has mounted through device-mapper.
        image.stop()?;
        new.stop()?;
        helm("rollback stowage", &last_image)?;

        steady.restart(NODE)?;
        image.start(NODE)?;
        new.start(NODE)?;
        plain.restart(NODE)?;
        shared.restart(NODE)?;
        expect_restore(scene, "from-new", snapshot, &note)?;
        Writer::new(scene, "last", "stowage-local")?;
        scene.kubectl("delete volumesnapshots --all --timeout 3m")?;
        let volumes = scene.volumes()?;
        scene.kubectl("delete pods,persistentvolumeclaims --all --timeout 3m")?;
        volumes.iter().try_for_each(Volume::await_object_gone)?;

        // The last release leaves their entries in the catalogs, which it does not know. This one clears them.
        helm(&upgrade, IMAGE)?;
        volumes.iter().try_for_each(Volume::await_gone)?;
        release::uninstall()
    })
}
