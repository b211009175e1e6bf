//! A volume that is used through a mapping moves to another node.

use std::fs;
use std::process::Command;

use super::devices::Mapping;
use super::scene::reserved;
use crate::harness::*;

#[test]
fn what_was_written_through_a_mapping_after_the_copy_arrives_too() -> Result<()> {
    sandbox(|sandbox| {
        let (addresses, secret) = (["127.0.0.11:9810", "127.0.0.12:9810"], sandbox.path("secret"));
        fs::write(&secret, "the secret of these two nodes")?;
        let start = |name, address| {
            let flags = ["--peer-listen", address, "--peers", &addresses.join(",")];
            sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", &secret).flags(flags).start()
        };
        let (a, b) = (start("node-a", addresses[0])?, start("node-b", addresses[1])?);
        let volume = a.create_with(reserved("data", Kind::Ext4).requisite(&["node-a"]))?;
        let target = a.mount(&volume)?;
        assert!(Mapping::behind(&target)?.is_some());
        write_payload(&target, "before")?;

        let words = ["volume", "move", "data", "--to", "node-b", "--no-wait"];
        run(Command::new(STOWAGE).args(words).env("STOWAGE_ENDPOINT", a.socket()))?;
        let note = a.pool().join("outgoing").join(volume.key());
        wait_until("the move waits for the unmount", || Ok(fs::read_to_string(&note)?.contains("stopping")))?;
        write_payload(&target, "after")?;
        a.unmount(&volume)?;
        wait_until("the old copy is gone", || Ok(a.pool_entries("volumes")?.is_empty()))?;

        let moved = Volume { id: format!("{}@node-b", volume.key()), ..volume };
        expect_payload(&b.mount(&moved)?, "after")?;
        b.unmount(&moved)?;
        b.expect_nothing_attached(sandbox)?;
        assert_eq!(Mapping::all()?, []);
        check_filesystem(&b.image(&moved), Kind::Ext4)
    })
}
