//! Nodes that answer a controller and have no list of peers, as the Helm chart's node pods.

use super::cluster::{ADDRESSES, NODES, bare_controller, member, on};
use crate::commands::doctor::checkup;
use crate::commands::transfer::{export, import, volume_of};
use crate::commands::{Outcome, stowage};
use crate::harness::*;
use crate::monitoring::scrape::watched;

#[test]
fn a_node_with_no_list_of_peers_takes_no_other_node_for_down_and_knows_their_names_as_taken() -> Result<()> {
    sandbox(|sandbox| {
        let start = |index: usize| {
            let flags = ["--mode", "node", "--peer-listen", ADDRESSES[index]];
            watched(sandbox, member(sandbox, NODES[index])?.flags(flags))
        };
        let (nodes, names) = ([start(0)?, start(1)?], ["first", "second"]);
        let controller = bare_controller(sandbox)?.flags(["--peers", &ADDRESSES[..2].join(",")]).start()?;
        let mut volumes = Vec::new();
        for ((node, _), name) in nodes.iter().zip(names) {
            let volume = controller.create_with(on(node.node_id(), name))?;
            write_payload(&node.mount(&volume)?, name)?;
            node.unmount(&volume)?;
            volumes.push(volume);
        }

        for (index, (node, port)) in nodes.iter().enumerate() {
            let (own, others, id) = (names[index], names[1 - index], volumes[index].id.as_str());
            let archive = sandbox.path(format!("{own}.tar"));

            let report = checkup(sandbox, node)?;
            assert_eq!(report.statuses("peers.answer"), ["skipped"], "{report:#?}");

            assert_eq!(stowage(node, ["volume", "list"]).json()?["items"][0]["id"], id);
            assert_eq!(stowage(node, ["volume", "show", own]).json()?["id"], id);
            assert_eq!(export(node, own, &archive).json()?["id"], id);

            let copy = volume_of(&import(node, &format!("{own}-copy"), &archive).json()?, Kind::Directory)?;
            expect_payload(&node.mount(&copy)?, own)?;
            import(node, others, &archive).assert_exits(4, "exists already");
            assert_eq!(node.pool_entries("volumes")?.len(), 2);

            let scrape = port.scrape()?;
            assert!(scrape.all("stowage_peer_up").all(|peer| peer.value == 1.0), "{}", scrape.text);
        }
        Ok(())
    })
}
