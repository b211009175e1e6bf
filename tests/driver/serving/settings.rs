//! Flags, variables and privileges.

use std::os::unix::fs::{chown, symlink};

use super::assert_refuses_to_start;
use crate::harness::proto::*;
use crate::harness::*;

const NOBODY: u32 = 65534;

#[test]
fn the_version_flag_prints_the_release() -> Result<()> {
    assert_eq!(cmd!(STOWAGE, "--version")?, concat!("stowage ", env!("CARGO_PKG_VERSION")));
    Ok(())
}

#[test]
fn every_spelling_of_an_endpoint_is_served() -> Result<()> {
    sandbox(|sandbox| {
        let absolute = sandbox.path("node-a/run/csi.sock").display().to_string();
        for path in [&absolute, "run/csi.sock", "./run/csi.sock"] {
            for (before, after) in [("unix://", ""), ("unix:", ""), ("", ""), (" UNIX://", " \r\n")] {
                let endpoint = format!("{before}{path}{after}");
                let mut driver = sandbox.driver().endpoint(Some(&endpoint)).start().context(endpoint)?;
                driver.probe()?;
                driver.kill()?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_socket_too_deep_for_an_address_is_served_from_new_folders() -> Result<()> {
    sandbox(|sandbox| {
        let deep = sandbox.path("deep/".repeat(40)).join("csi.sock");
        let shortcut = sandbox.folder("node-a/run")?.join("csi.sock");
        symlink(&deep, shortcut)?;

        sandbox.driver().endpoint(deep.to_str()).start()?.probe()?;
        Ok(())
    })
}

#[test]
fn an_endpoint_that_is_no_unix_socket_is_refused_with_an_example() -> Result<()> {
    sandbox(|sandbox| {
        for (node, endpoint) in [("tcp", "tcp://127.0.0.1:9000"), ("empty", "unix://"), ("folder", "run/")] {
            assert_refuses_to_start(sandbox.node(node).endpoint(Some(endpoint)), &[endpoint, "such as unix:///"])?;
        }
        Ok(())
    })
}

#[test]
fn the_endpoint_can_come_from_either_variable_and_the_flag_wins() -> Result<()> {
    sandbox(|sandbox| {
        for variable in ["CSI_ENDPOINT", "STOWAGE_ENDPOINT"] {
            sandbox.node(variable).endpoint(None).env(variable, "unix://run/csi.sock\n").start()?.probe()?;
        }

        let driver =
            sandbox.driver().env("CSI_ENDPOINT", "other.sock").env("STOWAGE_ENDPOINT", "other.sock").start()?;
        driver.probe()?;
        assert!(!sandbox.path("node-a/other.sock").exists());
        Ok(())
    })
}

#[test]
fn variables_stand_in_for_flags() -> Result<()> {
    sandbox(|sandbox| {
        let pool = sandbox.path("other-pool");
        let driver = sandbox
            .driver()
            .wrapper(["sh", "-c", r#"exec "$0" serve"#])
            .env("STOWAGE_ENDPOINT", "run/csi.sock")
            .env("STOWAGE_BACKEND", "Local")
            .env("STOWAGE_MODE", " ALL\r\n")
            .env("STOWAGE_NODE_ID", "node-z\n")
            .env("STOWAGE_DRIVER_NAME", "other.example.com\r\n")
            .env("STOWAGE_POOL", format!("{}\n", pool.display()))
            .start()?;

        assert_eq!(driver.call(GetPluginInfoRequest {})?.name, "other.example.com");
        assert_eq!(driver.call(NodeGetInfoRequest {})?.node_id, "node-z");
        let volume = driver.create("data", Kind::Directory)?;
        assert!(pool.join("volumes").join(volume.key()).is_dir());
        Ok(())
    })
}

/// A driver that runs as `nobody`, in a folder of its own.
fn unprivileged(sandbox: &Sandbox) -> Result<DriverBuilder> {
    for folder in ["node-a", "node-a/run"] {
        chown(sandbox.folder(folder)?, Some(NOBODY), Some(NOBODY))?;
    }
    // The binary may lie where only root can look, so it is opened first.
    let script =
        format!(r#"exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups /proc/self/fd/3 "$@" 3<"$0""#);
    Ok(sandbox.driver().wrapper(["sh", "-c", &script]))
}

#[test]
fn without_root_the_driver_says_what_it_lacks_and_makes_nothing() -> Result<()> {
    sandbox(|sandbox| {
        assert_refuses_to_start(unprivileged(sandbox)?, &["CAP_SYS_ADMIN", "root"])?;

        assert!(!sandbox.path("node-a/pool").exists());
        Ok(())
    })
}

#[test]
fn a_controller_needs_no_root() -> Result<()> {
    sandbox(|sandbox| {
        let driver = unprivileged(sandbox)?.flags(["--mode", "controller"]).start()?;

        let volume = driver.create("data", Kind::Ext4)?;

        assert_eq!(driver.list()?, [volume.id]);
        Ok(())
    })
}
