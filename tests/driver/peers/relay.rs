//! Exports and imports through a process that does not have the volume.

use super::cluster::{on, stored, three, three_and_a_controller};
use crate::commands::transfer::{BULK, Paused, bulky_tar, expect_volumes, export, import, pipe, shell, volume_of};
use crate::commands::{Outcome, stowage};
use crate::harness::*;
use crate::shared::site::{Site, test_on};

#[test]
fn a_controller_with_no_pool_runs_every_command_that_needs_no_mount() -> Result<()> {
    sandbox(|sandbox| {
        let (([a, b, c], controller), archive) = (three_and_a_controller(sandbox)?, sandbox.path("data.tar"));
        let run = |line: &str| stowage(&controller, line.split(' ')).json();
        let volume = controller.create_with(on("node-a", "data"))?;
        write_payload(&a.mount(&volume)?, "relayed")?;
        a.unmount(&volume)?;
        run("snapshot create data nightly")?;

        let exported = export(&controller, "data", &archive).json()?;
        let copy = import(&controller, "copy", &archive).args(["--node", "node-b"]).json()?;
        assert_eq!(copy["sha256"], exported["sha256"]);
        expect_payload(&b.mount(&volume_of(&copy, Kind::Directory)?)?, "relayed")?;
        export(&b, &volume.id, "-").assert_exits(4, "lies on node node-a");
        import(&b, "astray", &archive).args(["--node", "node-a"]).assert_exits(4, "cannot ask node node-a");
        import(&controller, "astray", &archive).args(["--node", "node-x"]).assert_exits(5, "node-x");

        for line in [
            "volume show data",
            "volume resize data 2G",
            "volume restore data --from-snapshot nightly --yes",
            "node list",
        ] {
            run(line)?;
        }
        // The snapshot moves too, and is then on another node than its id names.
        for node in ["node-a", "node-b"] {
            b.unmount(&volume_of(&copy, Kind::Directory)?)?;
            stowage(&controller, ["node", "evacuate", node, "--yes"]).text()?;
        }
        import(&controller, "late", &archive).args(["--node", "node-a"]).assert_exits(4, "being evacuated");
        let mut exporting = stowage(&controller, ["snapshot", "export", "nightly"]);
        let restored = pipe(&mut exporting, &mut import(&controller, "restored", "-"))?;
        expect_payload(&c.mount(&volume_of(&restored, Kind::Directory)?)?, "relayed")?;

        run("snapshot delete nightly --yes")?;
        run("volume delete data --yes")?;
        assert_eq!(c.pool_entries("volumes")?.len(), 2);
        Ok(())
    })
}

#[test]
fn a_relayed_import_keeps_its_name_unique_and_leaves_nothing_when_it_fails() -> Result<()> {
    sandbox(|sandbox| {
        let ((mut nodes, mut controller), archive) = (three_and_a_controller(sandbox)?, bulky_tar(sandbox)?);
        let start = |controller: &Driver, node: &Driver, name: &str| {
            let paused = Paused::import(import(controller, name, "-").args(["--node", node.node_id()]), &archive)?;
            wait_until("the import has begun", || Ok(!node.pool_entries("tmp")?.is_empty())).map(|()| paused)
        };

        let overtaken = start(&controller, &nodes[0], "raced")?;
        // This node tells no other of the name, so only the controller can notice.
        import(&nodes[1], "raced", &archive).text()?;
        overtaken.expect_exit(4, "exists already")?;
        expect_volumes(sandbox, &nodes[0], 0)?;
        import(&controller, "raced", &archive).args(["--node", "node-c"]).assert_exits(4, "exists already");
        import(&controller, "raw", &archive).arg("--block").assert_exits(2, "leave out --block");

        start(&controller, &nodes[0], "killed")?.kill()?;
        expect_volumes(sandbox, &nodes[0], 0)?;

        let orphaned = start(&controller, &nodes[0], "orphaned")?;
        controller.restart()?;
        orphaned.expect_exit(5, "stopped answering")?;
        expect_volumes(sandbox, &nodes[0], 0)?;

        let stopped = start(&controller, &nodes[0], "stopped")?;
        assert!(nodes[0].terminate()?.success());
        stopped.expect_exit(5, "shutting down")?;
        expect_volumes(sandbox, &nodes[0], 0)?;
        assert_eq!(stored(&nodes)?, 1);
        Ok(())
    })
}

#[test]
fn a_relayed_export_waits_for_its_reader_and_fails_with_its_node() -> Result<()> {
    sandbox(|sandbox| {
        let [mut a, b, _c] = three(sandbox)?;
        let volume = b.create_with(on("node-a", "data"))?;
        let target = a.mount(&volume)?;
        shell(&target, &format!("{BULK}; cp bulk more"))?;

        let paused = Paused::export(&mut export(&b, "data", "-"))?;
        b.create_with(on("node-a", "meanwhile"))?;
        shell(&target, "echo changed | tee bulk >more")?;
        paused.expect_exit(4, "(on node node-a)")?;

        shell(&target, &format!("{BULK}; cp bulk more"))?;
        let paused = Paused::export(&mut export(&b, "data", "-"))?;
        a.kill()?;
        paused.expect_exit(5, "the transfer broke off").map(drop)
    })
}

test_on!(a_shared_volume_goes_in_and_out_through_the_controller: Bind);
fn a_shared_volume_goes_in_and_out_through_the_controller(site: &mut Site) -> Result<()> {
    let ([mut a, b, _c], controller) = site.start_as_peers()?;
    let volume = controller.create("data", Kind::Directory)?;
    write_payload(&b.mount(&volume)?, "shared")?;
    a.kill()?;

    let copy = pipe(&mut export(&controller, "data", "-"), &mut import(&controller, "copy", "-"))?;

    expect_payload(&b.mount(&volume_of(&copy, Kind::Directory)?)?, "shared")
}
