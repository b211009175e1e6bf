//! Repeating a create that Nomad has had no volume from, while clients are down.

use super::plugin::in_task;
use crate::harness::*;
use crate::peers::cluster::{anywhere, controller, on, three};

fn plugin(sandbox: &Sandbox) -> Result<Driver> {
    in_task(controller(sandbox)?).env("NOMAD_SECRETS_DIR", sandbox.folder("secrets")?).start()
}

#[test]
fn a_repeat_gets_the_volume_that_was_finished_meanwhile() -> Result<()> {
    sandbox(|sandbox| {
        let ([a, mut b, mut c], plugin) = (three(sandbox)?, plugin(sandbox)?);
        b.kill()?;
        c.kill()?;
        plugin.create_with(anywhere("data")).assert_fails(Code::Unavailable, "could be made twice");
        // As a copy that ends after Nomad has given up on it.
        let made = a.create_with(on("node-a", "data"))?;

        assert_eq!(plugin.create_with(anywhere("data"))?.id, made.id);

        plugin.create_with(anywhere("data")).assert_fails(Code::FailedPrecondition, "exists already");
        Ok(())
    })
}

#[test]
fn a_repeat_does_not_get_the_volume_that_a_returning_client_had() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, mut b, _c], plugin) = (three(sandbox)?, plugin(sandbox)?);
        plugin.create_with(on("node-b", "data"))?;
        b.kill()?;
        for name in ["data", "new"] {
            plugin.create_with(on("node-b", name)).assert_fails(Code::Unavailable, "node-b");
        }

        b.restart()?;

        plugin.create_with(on("node-b", "data")).assert_fails(Code::FailedPrecondition, "exists already");
        plugin.create_with(on("node-b", "new"))?;
        Ok(())
    })
}
