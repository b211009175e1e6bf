//! Pools that would not outlast an orchestrator's container. Mounts and variables stand in for the container; the
//! cluster suite has real ones.

use std::path::Path;

use crate::harness::*;

const ALLOCATION: &str = "5f1d6c0e-7a42-4b0c-9d55-0c1b6f3e8a27";

fn under_nomad(driver: DriverBuilder) -> DriverBuilder {
    driver.env("NOMAD_ALLOC_DIR", "/alloc").env("NOMAD_ALLOC_ID", ALLOCATION)
}

fn under_kubernetes(driver: DriverBuilder) -> DriverBuilder {
    driver.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").wrapper([
        "unshare",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ])
}

/// Mounts `folder` of a new disk at another path, as a container runtime would, and returns a pool in it.
fn pool_in_host_folder(sandbox: &Sandbox, folder: &str) -> Result<std::path::PathBuf> {
    sandbox.disk("host", "ext4", 64 * MIB)?;
    cmd!("mount", "--bind", sandbox.folder(Path::new("host").join(folder))?, sandbox.folder("mounted")?)?;
    Ok(sandbox.path("mounted/pool"))
}

fn assert_refused(driver: DriverBuilder, pool: &Path, place: &str, fix: &str) -> Result<()> {
    let (status, output) = driver.pool(pool).run_to_exit()?;
    let message = output.lines().last().unwrap_or_default();
    assert!(!status.success() && message.contains(place) && message.contains(fix), "{status}: {output}");
    assert!(!pool.exists());
    Ok(())
}

#[test]
fn a_pool_in_memory_is_refused_with_each_orchestrators_fix() -> Result<()> {
    sandbox(|sandbox| {
        sandbox.disk("memory", "tmpfs", 64 * MIB)?;
        let pool = sandbox.path("memory/pool");

        assert_refused(under_nomad(sandbox.driver()), &pool, "in memory", "volumes = [")?;
        assert_refused(under_kubernetes(sandbox.driver()), &pool, "in memory", "hostPath")
    })
}

#[test]
fn a_pool_in_the_allocations_folder_is_refused_wherever_that_is_mounted() -> Result<()> {
    sandbox(|sandbox| {
        let pool = pool_in_host_folder(sandbox, &format!("nomad/alloc/{ALLOCATION}/stowage/local"))?;

        assert_refused(under_nomad(sandbox.driver()), &pool, "deletes with the allocation", "volumes = [")
    })
}

#[test]
fn a_pool_in_an_empty_dir_is_refused() -> Result<()> {
    sandbox(|sandbox| {
        let pool = pool_in_host_folder(sandbox, "kubelet/pods/1/volumes/kubernetes.io~empty-dir/pool")?;

        assert_refused(under_kubernetes(sandbox.driver()), &pool, "emptyDir", "hostPath")
    })
}

#[test]
fn a_pool_in_a_folder_of_the_host_is_served() -> Result<()> {
    sandbox(|sandbox| {
        let pool = pool_in_host_folder(sandbox, "var/lib/stowage")?;

        under_nomad(sandbox.driver()).pool(&pool).start()?.probe()?;
        under_kubernetes(sandbox.driver()).pool(&pool).start()?.probe()?;
        Ok(())
    })
}

#[test]
fn any_pool_is_served_under_raw_exec_and_by_hand_in_a_pod() -> Result<()> {
    sandbox(|sandbox| {
        sandbox.disk("memory", "tmpfs", 64 * MIB)?;
        let driver = || sandbox.driver().pool(sandbox.path("memory/pool"));

        under_nomad(driver()).env("NOMAD_ALLOC_DIR", sandbox.path("alloc")).start()?.probe()?;
        driver().env("KUBERNETES_SERVICE_HOST", "127.0.0.1").start()?.probe()?;
        Ok(())
    })
}
