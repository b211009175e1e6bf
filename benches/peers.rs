//! Counts the peer requests behind a call, with 50 nodes. As root: `cargo bench --bench peers --profile dev`.

#[path = "../tests/driver/harness/mod.rs"]
mod harness;

use std::fs;

use harness::*;

const NODES: usize = 50;
const WARM_CALLS: usize = 20;

fn main() -> Result<()> {
    sandbox(|sandbox| {
        let secret = sandbox.path("secret");
        fs::write(&secret, "the secret of the benchmark")?;
        let addresses: Vec<_> = (0..NODES).map(|_| sandbox.free_address().to_string()).collect();
        let member =
            |name: &str| sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", &secret).flags(["--log-level", "debug"]);
        let start = |(number, address)| member(&format!("node-{number}")).flags(["--peer-listen", address]).start();
        let nodes = addresses.iter().map(String::as_str).enumerate().map(start).collect::<Result<Vec<_>>>()?;
        let answered =
            || -> Result<usize> { nodes.iter().map(|node| Ok(node.log()?.matches("answering a peer").count())).sum() };

        println!("requests answered by {NODES} nodes for one create");
        for label in ["placed", "unplaced"] {
            let controller = member(label).flags(["--mode", "controller", "--peers", &addresses.join(",")]).start()?;
            let cost = |number: usize| {
                let wish = NewVolume::new(&format!("{label}-{number}"), Kind::Directory);
                let wish = if label == "placed" { wish.requisite(&[nodes[number].node_id()]) } else { wish };
                let before = answered()?;
                controller.create_with(wish)?;
                Ok(answered()? - before)
            };
            // This one fills the catalogs. Their upkeep goes on in the background, and the median leaves it out.
            cost(0)?;
            let mut warm = (1..=WARM_CALLS).map(cost).collect::<Result<Vec<_>>>()?;
            warm.sort_unstable();
            println!("{label}: median {} over {WARM_CALLS} calls", warm[WARM_CALLS / 2]);
        }
        Ok(())
    })
}
