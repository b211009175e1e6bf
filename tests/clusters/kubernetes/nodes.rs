//! Nodes that reboot, lose their mounts, are laid out oddly or never come back.

use super::harness::*;

#[test]
fn pods_find_their_data_after_a_reboot() -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        let mut notes = Vec::new();
        for class in ["stowage-local", "directory", "stowage-shared"] {
            scene.start_with_claim(class, class, "stock")?;
            notes.push((class, scene.write_note(class)?));
        }

        LAB.call(&["reboot", "stock"])?;

        for (pod, note) in notes {
            eventually(|| scene.shell(pod, "true"))?;
            scene.expect_note(pod, &note)?;
        }
        release::await_ready()
    })
}

#[test]
fn a_publish_without_its_stage_never_shows_the_bare_folder() -> Result<()> {
    alongside(|scene| {
        for class in ["stowage-local", "directory"] {
            scene.start_with_claim(class, class, "microk8s")?;
            let note = scene.write_note(class)?;
            // The kubelet still counts the volume as staged, so for the next pod it only publishes.
            let unstage = format!(
                "source=$(findmnt -rno SOURCE,TARGET | grep -F /{}/mount | cut -d ' ' -f 1)
                 umount $(findmnt -rno SOURCE,TARGET | grep -F \"$source \" | grep /globalmount | cut -d ' ' -f 2)",
                scene.volume(class)?.name
            );
            LAB.shell("microk8s", &unstage)?;

            let late = format!("{class}-late");
            scene.apply(&Pod::new(&late, class).0)?;

            let is_running = eventually(|| {
                let is_running = scene.field(&format!("pod/{late}"), ".status.phase")? == "Running";
                let events = scene.kubectl(&format!("events --for pod/{late}"))?;
                ensure!(is_running || events.contains("FailedPrecondition"), "neither served nor refused: {events}");
                Ok(is_running)
            })?;
            if is_running {
                scene.expect_note(&late, &note)?;
            }
        }
        Ok(())
    })
}

fn expect_a_linked_kubelet_folder_to_work(scene: &Scene, values: impl FnOnce(&str) -> Value) -> Result<()> {
    let guest = Guest::join(Some("/opt/big-disk/kubelet"))?;
    let node = &guest.0;
    release::install(values(node))?;
    release::await_plugin_on(node)?;

    for class in ["stowage-local", "directory"] {
        scene.start_with_claim(class, class, node)?;
        assert!(scene.volume(class)?.holds(node, &scene.write_note(class)?)?, "{class}");
    }
    let volume = scene.volume("stowage-local")?;
    let before = volume.mounts_on(node)?;
    assert!(before.iter().any(|mount| mount.contains(" /opt/big-disk/kubelet/pods/")), "{before:#?}");

    // A new kubelet stages and publishes everything again.
    let publishes = || {
        let plugin = release::plugin_on(node)?;
        let log = kubectl(&format!("logs --namespace stowage {}", text(&plugin, "/metadata/name")))?;
        Result::<_>::Ok(log.matches("NodePublishVolume").count())
    };
    let published = publishes()?;
    LAB.call(&["kubelet", "restart", node])?;
    eventually(|| {
        ensure!(publishes()? >= published + 2, "the kubelet has not published again");
        Ok(())
    })?;
    assert_eq!(volume.mounts_on(node)?, before);
    scene.clear()
}

#[test]
fn the_kubelet_s_folder_may_be_a_symlink() -> Result<()> {
    alone(|scene| expect_a_linked_kubelet_folder_to_work(scene, |_| release::usual_values()))
}

#[test]
fn kubelet_dir_may_name_a_symlink() -> Result<()> {
    alone(|scene| {
        expect_a_linked_kubelet_folder_to_work(scene, |node| {
            let mut local = release::usual_values()["local"].take();
            local["nodeSelector"] = json!({"kubernetes.io/hostname": node});
            json!({"kubeletDir": "/var/lib/kubelet", "local": local})
        })
    })
}

#[test]
fn a_lost_node_blocks_no_other_and_its_volumes_go_once_it_is_forgotten() -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        let guest = Guest::join(None)?;
        let node = guest.0.clone();
        scene.start_with_claim("stranded", "stowage-local", &node)?;
        let volume = scene.volume("stranded")?;

        drop(guest);
        scene.kubectl("delete pvc stranded")?;

        // Nothing proves that the data is gone, so the volume stays, and says what to do.
        await_text("forget", || kubectl(&format!("events --for persistentvolume/{}", volume.name)))?;
        scene.start_with_claim("elsewhere", "stowage-local", "k0s")?;
        let events = scene.kubectl("events --for pvc/elsewhere")?;
        assert!(!events.contains("ProvisioningFailed"), "{events}");
        assert_eq!(scene.field(&format!("persistentvolume/{}", volume.name), ".status.phase")?, "Released");

        let mut values = release::usual_values();
        values["forgetNodes"] = json!([node]);
        release::install(values)?;
        volume.await_object_gone()
    })
}
