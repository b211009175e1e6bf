//! The same commands on the other backends, and on a process that is only a controller or only a node.

use serde_json::json;

use super::*;
use crate::hcloud::cloud::{FIRST, Orchestrate, in_cloud};
use crate::linstor::cluster::in_cluster;
use crate::shared::site::{Site, test_on};

#[test]
fn a_hetzner_volume_is_attached_for_its_mounts_and_detached_after_the_last() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let run = |line: &str| typed(cloud.sandbox, &driver, line);
        // Only mounts in the kubelet's folder leave this driver's namespace. A person's "staging" is not Nomad's.
        let [one, two] = ["staging/one", "two"].map(|name| driver.kubelet().join(name));
        fs::create_dir(driver.kubelet().join("staging"))?;
        run("volume create data --filesystem xfs").assert_exits(2, "first mount");
        run("volume create data -p uid=999").assert_exits(2, "chown");
        run("snapshot list").assert_exits(4, "no snapshots");
        run("snapshot show nightly").assert_exits(3, "no snapshots");
        let made = run("volume create data --size 10G").json()?;
        let volume = Volume::with_id(made["id"].as_str().context("no id")?, Kind::Xfs);

        run("volume mount data unreached --filesystem xfs").assert_exits(4, "did not reach");
        assert_eq!(cloud.holder(&volume)?, None);
        run("volume mount data").arg(&one).text()?;
        run("volume mount data").arg(&two).text()?;
        write_payload(&two, "kept")?;
        for _ in 0..2 {
            assert_eq!(run("volume resize data 12G").json()?["size_bytes"], 12 * GIB);
        }
        assert!(visible_size(&one)? > 11 * GIB);
        run("volume unmount").arg(&two).text()?;
        assert_eq!(cloud.holder(&volume)?, Some(FIRST));
        expect_payload(&one, "kept")?;
        run("volume unmount data").text()?;
        assert_eq!(cloud.holder(&volume)?, None);

        // As after a reboot.
        driver.attach(&volume, FIRST)?;
        run("volume mount data unreached").assert_exits(4, "did not reach");
        run("volume unmount data").text()?;
        assert_eq!(cloud.holder(&volume)?, Some(FIRST));
        run("volume unmount data --detach").text()?;
        run("volume delete data --yes").text()?;
        assert_eq!(json!(cloud.volumes()?), json!([]));
        driver.expect_nothing_attached(cloud.sandbox)
    })
}

#[test]
fn a_disk_that_kubernetes_attached_stays_attached() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let run = |line: &str| typed(cloud.sandbox, &driver, line);
        let volume =
            driver.create_with(for_claim(NewVolume::new("pvc-1", Kind::Block).without_parameters(), "shop", "db"))?;
        let look_inside = || {
            for name in ["one", "two"] {
                run("volume mount shop/db --block").arg(driver.kubelet().join(name)).text()?;
            }
            run("volume unmount shop/db").text()?;
            run("volume unmount shop/db").text()?;
            cloud.holder(&volume)
        };

        assert_eq!(look_inside()?, None);
        driver.attach(&volume, FIRST)?;
        assert_eq!(look_inside()?, Some(FIRST));
        Ok(())
    })
}

#[test]
fn a_linstor_volume_is_mounted_on_a_node_without_a_replica_and_restored() -> Result<()> {
    in_cluster(|cluster| {
        let (sandbox, driver) = (cluster.sandbox, cluster.driver("bare")?);
        let run = |line: &str| typed(sandbox, &driver, line);
        let (volume, path) = (Volume::with_id("data", Kind::Xfs), sandbox.path("data"));
        run("volume create data --size 320MiB --filesystem xfs -p autoPlace=3").text()?;
        assert_eq!(run("volume show data").json()?["location"], "replicas on n1, n2, n3");

        run("volume mount data data").text()?;
        write_payload(&path, "kept")?;
        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3 bare:diskless");
        run("volume resize data 640MiB").text()?;
        assert!(visible_size(&path)? > 500 * MIB);
        run("volume unmount data").text()?;
        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");

        let odd = run("volume create my.db --size 32MiB").json()?;
        run("volume create my.db --size 32MiB").assert_exits(4, "exists already");
        run("volume delete --yes").arg(odd["id"].as_str().context("no id")?).text()?;
        run("snapshot create data 'not a LINSTOR name'").text()?;
        run("snapshot create data 'not a LINSTOR name'").assert_exits(4, "exists already");
        run("snapshot create data monday").text()?;
        run("volume create copy --from-snapshot monday").text()?;
        run("volume mount copy data").text()?;
        expect_payload(&path, "kept")?;
        assert_eq!(run("volume show data").json()?["mounts"], json!([]));
        run("volume unmount copy").text()?;
        run("snapshot delete --yes").args(names(&run("snapshot list").json()?)).text()?;
        run("volume delete data copy --yes").text()?;
        cluster.expect_empty()
    })
}

#[test]
fn half_a_driver_says_why_it_cannot_mount_a_disk() -> Result<()> {
    in_cluster(|cluster| {
        for (node, mode) in [("n1", "node"), ("n2", "controller")] {
            let driver = cluster.settings(node).env("STOWAGE_MODE", mode).start()?;
            typed(cluster.sandbox, &driver, "volume mount data data").assert_exits(4, "--mode all");
        }
        Ok(())
    })
}

#[test]
fn a_controller_and_a_node_each_do_their_half_and_name_the_other() -> Result<()> {
    sandbox(|sandbox| {
        let node = sandbox.driver().flags(["--mode", "node"]).start()?;
        let controller = sandbox.node("controller").node_id("node-a").pool(node.pool());
        let controller = controller.flags(["--mode", "controller"]).start()?;
        let [on_node, on_controller] =
            [&node, &controller].map(|driver| move |line: &str| typed(sandbox, driver, line));

        on_node("volume create data").assert_exits(4, "where the controller runs");
        on_controller("volume create data --block --size 8MiB").text()?;
        on_controller("volume mount data data --block").assert_exits(4, "on the volume's node");
        on_node("volume mount data data --block").text()?;
        on_node("volume resize data 16MiB").assert_exits(4, "where the controller runs");
        assert!(on_controller("volume resize data 16MiB").text()?.contains("not mounted here"));
        on_node("volume resize data 16MiB").text()?;

        assert_eq!(visible_size(&sandbox.path("data"))?, 16 * MIB);
        on_node("volume unmount data").text()?;
        on_controller("volume delete data --yes").text()?;
        expect_no_trace(sandbox, &node)
    })
}

test_on!(a_shared_directory_is_mounted_on_two_nodes_and_deleted_when_both_let_go: Bind);
fn a_shared_directory_is_mounted_on_two_nodes_and_deleted_when_both_let_go(site: &mut Site) -> Result<()> {
    let (sandbox, nodes) = (site.sandbox, site.start()?);
    let [a, b, c] = nodes.each_ref().map(|node| move |line: &str| typed(sandbox, node, line));
    a("volume create data --node node-a").assert_exits(2, "leave out --node");
    a("volume create data --size 8M").text()?;
    a("volume mount data on-a").text()?;
    b("volume mount data on-b").text()?;

    write_payload(&sandbox.path("on-a"), "seen by both")?;
    expect_payload(&sandbox.path("on-b"), "seen by both")?;

    a("volume unmount data").text()?;
    c("volume delete data --yes").assert_exits(4, "on-b");
    b("volume unmount data").text()?;
    c("volume delete data --yes").text()?;
    fs::create_dir(site.export().join("films"))?;
    c("volume delete folder:films --yes").assert_exits(4, "did not make");
    Ok(())
}
