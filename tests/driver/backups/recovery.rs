//! `stowage node recover`, with no orchestrator.

use super::*;
use crate::peers::cluster::{ADDRESSES, NODES, controller, member};

fn cluster(sandbox: &Sandbox, repository: &Repository) -> Result<([Driver; 3], Driver)> {
    let start = |index: usize| {
        repository
            .on(member(sandbox, NODES[index])?)
            .flags(["--mode", "node", "--peer-listen", ADDRESSES[index]])
            .start()
    };
    Ok(([start(0)?, start(1)?, start(2)?], repository.on(controller(sandbox)?).start()?))
}

fn backed_up_on(controller: &Client, node: &Driver, name: &str, kind: Kind) -> Result<Volume> {
    let volume = controller.create_with(NewVolume::new(name, kind).requisite(&[node.node_id()]))?;
    write_payload(&node.mount(&volume)?, name)?;
    node.unmount(&volume)?;
    back_up(controller, name).map(|_| volume)
}

fn on(node: &Driver, volume: &Volume) -> Volume {
    Volume { id: format!("{}@{}", volume.key(), node.node_id()), ..volume.clone() }
}

#[test]
fn a_lost_node_s_volumes_come_back_and_its_old_copies_are_kept_and_never_served() -> Result<()> {
    sandbox(|sandbox| {
        let ([mut a, mut b, c], mut controller) = cluster(sandbox, &Repository::with_cheap_key(sandbox)?)?;
        let files = backed_up_on(&controller, &a, "files", Kind::Directory)?;
        let image = backed_up_on(&controller, &a, "image", Kind::Ext4)?;
        controller.delete(&backed_up_on(&controller, &a, "deleted", Kind::Directory)?)?;
        backed_up_on(&controller, &b, "bystander", Kind::Directory)?;
        write_payload(&a.mount(&files)?, "after the backup")?;
        a.unmount(&files)?;
        let snapshot = controller.snapshot("early", &image)?.snapshot_id;
        typed(&controller, "node recover node-a --yes --only files")
            .assert_exits(3, "no volume of node node-a is missing");
        a.kill()?;

        let plan = typed(&controller, "node recover node-a --dry-run").text()?;
        typed(&controller, "node recover node-a").assert_exits(4, "--yes");
        typed(&controller, "node recover node-a --to node-b --yes").text()?;

        let rows: Vec<_> = plan.lines().skip(1).map(|row| (row.split(' ').next(), row.contains(" ago"))).collect();
        assert_eq!(rows, [(Some("files"), true), (Some("image"), true)], "{plan}");
        expect_payload(&b.mount(&on(&b, &files))?, "files")?;
        expect_payload(&b.mount(&on(&b, &image))?, "image")?;
        typed(&controller, "node recover node-a --yes --only image").assert_exits(3, "is missing");

        a.restart()?;
        // It compares the pools when it starts, and otherwise twice a minute.
        controller.restart()?;

        wait_until("the old copies are set aside", || Ok(controller.log()?.matches("set aside").count() == 2))?;
        for volume in [&files, &image] {
            a.mount(volume).assert_fails(Code::FailedPrecondition, "restored on node node-b");
        }
        typed(&controller, &format!("backup create {}", files.id)).assert_exits(4, "old copy");
        assert_eq!(typed(&controller, "volume show files").json()?["id"], on(&b, &files).id);
        typed(&controller, "node forget node-a --undo").text()?;
        typed(&controller, &format!("volume restore {} --from-snapshot {snapshot} --yes", image.id)).text()?;
        a.mount(&image).assert_fails(Code::FailedPrecondition, "restored on node node-b");
        let line = format!("volume create rescued --from-volume {}", files.id);
        let rescued = volume_of(&typed(&controller, &line).json()?, Kind::Directory)?;
        expect_payload(&a.mount(&rescued)?, "after the backup")?;

        // The old copies are no reason to give up when the next node goes.
        back_up(&controller, "files")?;
        b.kill()?;
        // For half a minute, a name is held by the node that announced it.
        shell(sandbox.root(), "find node-?/pool -type f -name 'vol-*' -exec touch -d '1 minute ago' {} +")?;
        typed(&controller, "node recover node-b --only files --yes").text()?;
        expect_payload(&c.mount(&on(&c, &files))?, "files")
    })
}

#[test]
fn a_whole_cluster_comes_back_from_the_repository_alone() -> Result<()> {
    sandbox(|sandbox| {
        let repository = Repository::with_cheap_key(sandbox)?;
        let (nodes, controller) = cluster(sandbox, &repository)?;
        let kinds = [("files", Kind::Directory), ("image", Kind::Reserved), ("raw", Kind::Block)];
        let lost = nodes.iter().zip(kinds).map(|(node, (name, kind))| backed_up_on(&controller, node, name, kind));
        let lost = lost.collect::<Result<Vec<_>>>()?;
        drop((nodes, controller));

        let new = repository.on(sandbox.node("new")).start()?;
        typed(&new, "node recover --all --yes").text()?;

        for (volume, (name, _)) in lost.iter().zip(kinds) {
            expect_payload(&new.mount(&on(&new, volume))?, name)?;
        }
        typed(&new, "node recover --all --yes").assert_exits(3, "is missing");
        Ok(())
    })
}
