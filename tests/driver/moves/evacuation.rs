use std::io::Write;
use std::process::Stdio;

use super::*;
use crate::peers::cluster::{self, anywhere, on, owner, three_and_a_controller};

fn evacuate(controller: &Client) -> Command {
    stowage(controller, ["node", "evacuate", "node-a"])
}

#[test]
fn one_command_spreads_all_that_a_node_holds_and_closes_it() -> Result<()> {
    sandbox(|sandbox| {
        let disks = [sandbox.disk("disk-b", "ext4", 256 * MIB)?, sandbox.disk("disk-c", "ext4", 256 * MIB)?];
        let mut a = cluster::node(sandbox, 0)?.start()?;
        let [b, c] =
            [1, 2].map(|index| cluster::node(sandbox, index)?.pool(disks[index - 1].path().join("pool")).start());
        let (b, c, names) = (b?, c?, ["one", "two", "three", "four"]);
        let volumes =
            names.map(|name| filled_on(&a, &a, name, Kind::Reserved)).into_iter().collect::<Result<Vec<_>>>()?;
        let gone = filled_on(&a, &a, "gone", Kind::Directory)?;
        let orphan = a.snapshot("orphan", &gone)?;
        a.delete(&gone)?;

        evacuate(&b).assert_exits(4, "give --yes");
        a.create_with(on("node-a", "still open")).and_then(|volume| a.delete(&volume))?;
        let said = evacuate(&b).arg("--yes").text()?;

        assert!(said.ends_with("node node-a is empty, and takes no new volumes\n"), "{said}");
        expect_empty([&a], &["volumes", "snapshots"])?;
        assert_eq!([b.pool_entries("volumes")?.len(), c.pool_entries("volumes")?.len()], [2, 2]);
        for (name, volume) in names.into_iter().zip(&volumes) {
            expect_on(if b.volume_folder(volume).exists() { &b } else { &c }, volume, name)?;
        }
        let restored = b.create_with(anywhere("restored").restoring(&orphan).requisite(&["node-b"]))?;
        expect_on(&b, &restored, "gone")?;

        a.restart()?;
        b.create_with(on("node-a", "new")).assert_fails(Code::ResourceExhausted, "is being evacuated");
        assert_ne!(owner(&a.create_with(anywhere("new").preferred(&["node-a"]))?), "node-a");
        move_to(&b, "one", &a).assert_exits(4, "is being evacuated");
        assert!(stowage(&c, ["node", "list"]).text()?.contains("up, takes no volumes"));
        evacuate(&c).arg("--yes").text()?;
        evacuate(&c).arg("--cancel").text()?;
        Ok(b.create_with(on("node-a", "again")).map(drop)?)
    })
}

#[test]
fn what_fits_nowhere_is_named_and_the_rest_moves() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 64 * MIB)?;
        let (a, b) =
            (cluster::node(sandbox, 0)?.start()?, cluster::node(sandbox, 1)?.pool(disk.path().join("pool")).start()?);
        let small = filled_on(&a, &a, "small", Kind::Directory)?;
        let large = a.create_with(NewVolume::new("large", Kind::Reserved).size(100 * MIB).requisite(&["node-a"]))?;

        evacuate(&a).arg("--yes").assert_exits(4, "large needs 100");

        assert!(a.volume_folder(&large).exists());
        expect_on(&b, &small, "small")
    })
}

#[test]
fn a_cancelled_evacuation_leaves_all_as_it_was() -> Result<()> {
    sandbox(|sandbox| {
        let ([a, b, c], controller) = three_and_a_controller(sandbox)?;
        let (volume, _) = mounted_on(&controller, &a, "data", Kind::Reserved)?;
        evacuate(&controller).args(["--yes", "--no-wait"]).text()?;
        wait_for_phase(&controller, "stopping")?;

        assert_eq!(evacuate(&controller).arg("--cancel").text()?, "data stays on node node-a\n");

        a.unmount(&volume)?;
        expect_on(&a, &volume, "data")?;
        expect_empty([&b, &c], &["volumes", "incoming"])?;
        Ok(controller.create_with(on("node-a", "new")).map(drop)?)
    })
}

#[test]
fn an_import_that_was_under_way_does_not_land_on_the_emptied_node() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, _c] = cluster::three(sandbox)?;
        let (folder, archive) = (sandbox.folder("files")?, sandbox.path("files.tar"));
        std::fs::write(folder.join("bulk"), vec![7; 4 << 20])?;
        cmd!("tar", "-cf", archive, "-C", folder, ".")?;
        let archive = std::fs::read(archive)?;
        let mut import =
            stowage(&a, ["volume", "import", "late"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut input = import.stdin.take().context("no pipe")?;
        input.write_all(&archive[..2 << 20])?;
        wait_until("the import runs", || Ok(!a.pool_entries("tmp")?.is_empty()))?;

        evacuate(&a).arg("--yes").text()?;
        input.write_all(&archive[2 << 20..])?;
        drop(input);

        assert!(String::from_utf8(import.wait_with_output()?.stderr)?.contains("is being evacuated"));
        expect_empty([&a], &["volumes", "tmp"])
    })
}
