//! A plugin that starts without its pool.

use super::plugin::in_task;
use crate::harness::*;

#[test]
fn a_plugin_without_its_pool_gets_registered_only_while_it_has_something_to_unmount() -> Result<()> {
    sandbox(|sandbox| {
        let (on_host, in_container) = (sandbox.folder("client/csi/monolith/plugin")?, sandbox.folder("csi")?);
        cmd!("mount", "--bind", on_host, in_container)?;
        let (disk, pool) = (sandbox.folder("disk")?, sandbox.folder("pool")?);
        cmd!("mount", "--bind", disk, pool)?;
        let mut driver = in_task(sandbox.driver()).pool(&pool).kubelet(in_container).start()?;
        let (volume, _) = driver.mounted("data", Kind::Directory)?;
        driver.kill()?;
        cmd!("umount", pool)?;
        driver.restart()?;

        assert_eq!([driver.probe()?.ready, driver.probe()?.ready], [Some(true), Some(false)]);
        driver.unmount(&volume)?;

        driver.expect_nothing_attached(sandbox)?;
        driver.restart()?;
        driver.probe().assert_fails(Code::FailedPrecondition, "cannot be used");
        Ok(())
    })
}
