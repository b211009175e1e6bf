//! The kinds of claim that a workload can make.

use super::harness::*;

#[test]
fn a_shared_claim_is_written_from_all_three_nodes() -> Result<()> {
    alongside(|scene| {
        scene.claim(Claim::new("data", "stowage-shared").with("accessModes", json!(["ReadWriteMany"])))?;
        for node in NODES {
            scene.start(Pod::new(node, "data").on(node))?;
        }
        for writer in NODES {
            let note = scene.write_note(writer)?;
            NODES.iter().try_for_each(|reader| scene.expect_note(reader, &note))?;
            assert!(scene.volume("data")?.holds(writer, &note)?);
        }
        Ok(())
    })
}

#[test]
fn a_raw_block_claim_keeps_its_bytes_and_grows() -> Result<()> {
    alongside(|scene| {
        let note = unique("raw");
        scene.claim(Claim::new("disk", "stowage-local").sized("16Mi").with("volumeMode", json!("Block")))?;
        scene.start(Pod::new("writer", "disk").raw().on("k0s"))?;
        scene.shell("writer", &format!("echo {note} | dd of=/dev/data conv=fsync"))?;
        let volume = scene.volume("disk")?;
        assert!(volume.holds("k0s", &note)?);
        assert_eq!(volume.loop_devices()?, 1);

        scene.kubectl("delete pod writer")?;
        scene.start(Pod::new("reader", "disk").raw())?;
        scene.expand("disk", "32Mi")?;

        assert_eq!(scene.shell("reader", "head -n 1 /dev/data")?, note);
        assert_eq!(scene.shell("reader", "blockdev --getsize64 /dev/data")?, (32 << 20).to_string());
        Ok(())
    })
}

#[test]
fn fs_group_lets_a_pod_write_without_root() -> Result<()> {
    alongside(|scene| {
        for class in ["stowage-local", "directory", "stowage-shared"] {
            let user = json!({"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000});
            scene.claim(Claim::new(class, class))?;
            scene.start(Pod::new(class, class).with("securityContext", user))?;

            assert_eq!(scene.shell(class, "touch /data/file; stat -c %u:%g /data/file")?, "1000:2000", "{class}");
        }
        Ok(())
    })
}

#[test]
fn a_generic_ephemeral_volume_goes_with_its_pod() -> Result<()> {
    alongside(|scene| {
        let template = json!({"spec": Claim::new("", "stowage-local").0["spec"]});
        let volumes = json!([{"name": "data", "ephemeral": {"volumeClaimTemplate": template}}]);
        scene.start(Pod::new("job", "").with("volumes", volumes).on("microk8s"))?;
        let volume = scene.volume("job-data")?;
        assert!(volume.holds("microk8s", &scene.write_note("job")?)?);

        scene.kubectl("delete pod job")?;

        volume.await_gone()
    })
}

#[test]
fn writing_past_an_image_s_size_fails_and_spares_its_neighbour() -> Result<()> {
    alongside(|scene| {
        scene.start_with_claim("neighbour", "directory", "stock")?;
        let note = scene.write_note("neighbour")?;
        scene.claim(Claim::new("greedy", "stowage-local").sized("16Mi"))?;
        scene.start(Pod::new("greedy", "greedy").on("stock"))?;

        let complaint = scene.shell("greedy", "! dd if=/dev/zero of=/data/flood bs=1M count=17 2>&1")?;

        assert!(complaint.contains("No space left on device"), "{complaint}");
        scene.expect_note("neighbour", &note)?;
        scene.shell("neighbour", "dd if=/dev/zero of=/data/more bs=1M count=17 conv=fsync").map(drop)
    })
}

/// The lab's pools and kubelets are all on one disk, which is nearly empty.
#[test]
fn a_claim_that_would_leave_a_kubelet_less_than_a_fifth_says_why_it_waits() -> Result<()> {
    alongside(|scene| {
        let mebibytes: u64 = LAB.shell("stock", "df -Pm /var | awk 'END { print $2 }'")?.parse()?;
        scene.claim(Claim::new("huge", "stowage-local").sized(&format!("{}Mi", mebibytes * 81 / 100)))?;
        scene.apply(&Pod::new("huge", "huge").0)?;

        await_text("did not have enough free storage", || scene.kubectl("events --for pod/huge"))
    })
}

#[test]
fn a_directory_claim_takes_a_new_size_while_in_use() -> Result<()> {
    alongside(|scene| {
        ["directory", "stowage-shared"].into_iter().try_for_each(|class| {
            scene.start_with_claim(class, class, "stock")?;
            let note = scene.write_note(class)?;

            scene.expand(class, "1Gi")?;

            scene.expect_note(class, &note)
        })
    })
}

/// No container in the lab has `CAP_SYS_RESOURCE`.
#[test]
fn an_ext4_that_may_not_grow_mounted_says_so_and_grows_for_the_next_pod() -> Result<()> {
    alongside(|scene| {
        scene.start_with_claim("data", "stowage-local", "k0s")?;
        let (note, before) = (scene.write_note("data")?, scene.data_mebibytes("data")?);

        scene.request_size("data", "640Mi")?;
        await_text("cannot grow while mounted", || scene.kubectl("describe pvc data"))?;
        scene.kubectl("delete pod data")?;
        let volume = scene.volume("data")?;
        eventually(|| {
            ensure!(volume.loop_devices()? == 0, "the volume is still staged");
            Ok(())
        })?;
        scene.start(Pod::new("data", "data"))?;

        scene.await_size("data", "640Mi")?;
        assert!(scene.data_mebibytes("data")? > before + 280);
        scene.expect_note("data", &note)
    })
}

#[test]
fn a_second_pod_reads_a_sub_path_and_cannot_write_to_it() -> Result<()> {
    alongside(|scene| {
        for class in ["directory", "xfs"] {
            scene.start_with_claim(class, class, "microk8s")?;
            scene.shell(class, "mkdir /data/part; echo inner >/data/part/note")?;

            let reader = format!("{class}-reader");
            let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": class, "readOnly": true}}]);
            let mounts = json!([{"name": "data", "mountPath": "/data", "subPath": "part"}]);
            scene.start(Pod::new(&reader, class).with("volumes", volumes).with_container("volumeMounts", mounts))?;

            scene.expect_note(&reader, "inner")?;
            assert!(scene.shell(&reader, "! touch /data/new 2>&1")?.contains("Read-only file system"));
            scene.kubectl(&format!("delete pod {reader}"))?;
            assert_eq!(scene.shell(class, "cat /data/part/note")?, "inner");
        }
        Ok(())
    })
}

#[test]
fn the_kubelet_s_metrics_give_an_image_s_own_size() -> Result<()> {
    alongside(|scene| {
        let claim = unique("measured");
        scene.start_with_claim(&claim, "xfs", "k0s")?;

        let line = eventually(|| {
            let metrics = kubectl("get --raw /api/v1/nodes/k0s/proxy/metrics")?;
            let is_ours =
                |line: &&str| line.starts_with("kubelet_volume_stats_capacity_bytes") && line.contains(&claim);
            metrics.lines().find(is_ours).map(str::to_owned).context("the kubelet has not measured the claim")
        })?;

        let bytes: f64 = line.rsplit(' ').next().unwrap_or_default().parse()?;
        assert_eq!(bytes as u64 >> 20, scene.data_mebibytes(&claim)?);
        Ok(())
    })
}
