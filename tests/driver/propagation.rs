//! Never a silent mount: a driver in its own mount namespace publishes only what its caller can see.
//!
//! The test is the caller. Its kubelet folder is a shared mount, and the driver's copy of that mount is then
//! changed to each kind of propagation.

use std::path::PathBuf;
use std::process::Command;

use crate::harness::*;

const KINDS: [Kind; 3] = [Kind::Directory, Kind::Ext4, Kind::Block];

// Shell commands, run in the driver's namespace on the kubelet folder `$0`.
const SHARED_WITH_THE_CALLER: &str = "true";
const PRIVATE: &str = r#"mount --make-private "$0""#;
const SLAVE: &str = r#"mount --make-slave "$0""#;
const UNBINDABLE: &str = r#"mount --make-unbindable "$0""#;
const SHARED_WITH_NOBODY: &str = r#"mount --make-private "$0" && mount --make-shared "$0""#;
const SLAVE_AND_SHARED: &str = r#"mount --make-slave "$0" && mount --make-shared "$0""#;
const SHARED_WITHIN_THE_DRIVER: &str =
    r#"mount --make-private "$0" && mount --make-shared "$0" && mkdir -p "$0-twin" && mount --bind "$0" "$0-twin""#;

/// Whether the driver can see the calling process. In a container without the host's pids, it cannot.
#[derive(Clone, Copy)]
enum Caller {
    Visible,
    Invisible,
}

fn start(sandbox: &Sandbox, caller: Caller, propagation: &str) -> Result<Driver> {
    let kubelet = sandbox.folder("kubelet")?;
    cmd!("mount", "--bind", kubelet, kubelet)?;
    cmd!("mount", "--make-shared", kubelet)?;
    let own_pids: &[&str] = match caller {
        Caller::Visible => &[],
        Caller::Invisible => &["--pid", "--fork", "--mount-proc"],
    };
    let container = sandbox.driver().wrapper(["unshare", "--mount", "--propagation", "unchanged"]).wrapper(own_pids);
    let script = format!(r#"{propagation} && exec "$@""#);
    container.wrapper(["sh", "-c", &script]).wrapper([&kubelet]).kubelet(kubelet).start()
}

/// The mounts in the driver's namespace, below the kubelet folder.
fn drivers_mounts(driver: &Driver) -> Result<Vec<PathBuf>> {
    let mounts = mounts_seen_by(driver.pid(), driver.kubelet())?;
    Ok(mounts.into_iter().map(|mount| mount.target).filter(|target| target != driver.kubelet()).collect())
}

fn assert_refused(reply: Reply<PathBuf>) {
    reply.assert_fails(Code::FailedPrecondition, "rshared");
}

fn publish_is_refused(sandbox: &Sandbox, driver: &Driver) -> Result<()> {
    for kind in KINDS {
        let volume = driver.create(&format!("{kind:?}"), kind)?;
        driver.stage(&volume)?;
        let (mounts, loop_devices) = (drivers_mounts(driver)?, sandbox.loop_devices()?);

        // The retry must not mistake anything from the first try for success.
        assert_refused(driver.publish(&volume, "pod"));
        assert_refused(driver.publish(&volume, "pod"));
        assert_refused(driver.publish_read_only(&volume, "pod"));

        assert_eq!(drivers_mounts(driver)?, mounts, "{kind:?}");
        sandbox.expect_loop_devices(loop_devices.len())?;
        assert!(is_bare(&driver.target(&volume, "pod"))?, "{kind:?}");
        driver.unstage(&volume)?;

        // A publish that had to stage first undoes that as well.
        assert_refused(driver.publish(&volume, "pod"));
        assert_eq!(drivers_mounts(driver)?, Vec::<PathBuf>::new(), "{kind:?}");
        driver.expect_nothing_attached(sandbox)?;
        driver.delete(&volume)?;
    }
    Ok(())
}

fn publish_reaches_the_caller(sandbox: &Sandbox, driver: &Driver) -> Result<()> {
    for kind in KINDS {
        let name = format!("{kind:?}");
        let (volume, target) = driver.mounted(&name, kind)?;
        driver.publish(&volume, "pod")?;
        let reader = driver.publish_read_only(&volume, "reader")?;

        assert_eq!(mounts_at(&target)?.len(), 1, "{kind:?}");
        expect_payload(&reader, &name)?;
        assert!(write_payload(&reader, "changed").is_err(), "{kind:?} is writable for the caller");

        driver.unpublish(&volume, &reader)?;
        driver.unmount(&volume)?;
        assert_eq!(drivers_mounts(driver)?, Vec::<PathBuf>::new(), "{kind:?}");
        driver.expect_nothing_attached(sandbox)?;
    }
    Ok(())
}

fn repeat_is_proven_again(_: &Sandbox, driver: &Driver) -> Result<()> {
    let mounted = KINDS.map(|kind| driver.mounted(&format!("{kind:?}"), kind));
    cmd!("mount", "--make-rprivate", driver.kubelet())?;
    for mounted in mounted {
        let (volume, target) = mounted?;
        cmd!("umount", target)?;
        assert!(drivers_mounts(driver)?.contains(&target), "only the caller should have lost the mount");

        assert_refused(driver.publish(&volume, "pod"));
    }
    Ok(())
}

/// One test for a visible caller, and one for an invisible one.
macro_rules! test_both_callers {
    ($($name:ident: $propagation:ident => $check:ident;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn visible_caller() -> Result<()> {
                sandbox(|sandbox| $check(sandbox, &start(sandbox, Caller::Visible, $propagation)?))
            }

            #[test]
            fn invisible_caller() -> Result<()> {
                sandbox(|sandbox| $check(sandbox, &start(sandbox, Caller::Invisible, $propagation)?))
            }
        }
    )+};
}

test_both_callers! {
    shared_with_the_caller_is_served: SHARED_WITH_THE_CALLER => publish_reaches_the_caller;
    private_is_refused: PRIVATE => publish_is_refused;
    slave_is_refused: SLAVE => publish_is_refused;
    unbindable_is_refused: UNBINDABLE => publish_is_refused;
    shared_with_nobody_is_refused: SHARED_WITH_NOBODY => publish_is_refused;
    slave_and_shared_is_refused: SLAVE_AND_SHARED => publish_is_refused;
    shared_within_the_driver_is_refused: SHARED_WITHIN_THE_DRIVER => publish_is_refused;
    a_repeat_is_refused_once_the_caller_lost_the_mount: SHARED_WITH_THE_CALLER => repeat_is_proven_again;
}

#[test]
fn shared_with_a_bystander_is_refused_for_a_visible_caller() -> Result<()> {
    sandbox(|sandbox| {
        let driver = start(sandbox, Caller::Visible, SHARED_WITH_THE_CALLER)?;
        let ready = sandbox.path("bystander-is-ready");
        let mut bystander = Command::new("unshare");
        bystander.args(["--mount", "--propagation", "unchanged", "sh", "-c", r#"touch "$0"; exec sleep infinity"#]);
        let _bystander = Process::spawn(bystander.arg(&ready))?;
        wait_until("the bystander has its namespace", || Ok(ready.exists()))?;
        cmd!("mount", "--make-private", driver.kubelet())?;

        publish_is_refused(sandbox, &driver)
    })
}

#[test]
fn a_visible_caller_that_only_receives_mounts_is_served() -> Result<()> {
    sandbox(|sandbox| {
        let driver = start(sandbox, Caller::Visible, SHARED_WITH_THE_CALLER)?;
        cmd!("mount", "--make-slave", driver.kubelet())?;

        publish_reaches_the_caller(sandbox, &driver)
    })
}

/// The kernel copies a mount to its peers once. Flags that are set afterwards stay in the driver's namespace.
#[test]
fn mount_flags_reach_the_caller() -> Result<()> {
    sandbox(|sandbox| {
        let driver = start(sandbox, Caller::Invisible, SHARED_WITH_THE_CALLER)?;
        let flags = ["noexec", "nosuid", "nodev", "noatime"];
        for kind in [Kind::Directory, Kind::Ext4] {
            let volume = driver.create(&format!("{kind:?}"), kind)?.mount_flags(&flags);
            let mount = mounts_at(&driver.mount(&volume)?)?.remove(0);
            assert!(flags.iter().all(|flag| mount.has_option(flag)), "{mount:?}");
        }
        Ok(())
    })
}

test_each_kind!(ten_new_containers_add_no_mount_and_the_last_cleans_up: Directory, Ext4, Block);
fn ten_new_containers_add_no_mount_and_the_last_cleans_up(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = start(sandbox, Caller::Invisible, SHARED_WITH_THE_CALLER)?;
    let (volume, target) = driver.mounted("data", kind)?;
    let (mounts, loop_devices) = (sandbox.mounts()?, sandbox.loop_devices()?.len());

    for _ in 0..10 {
        driver.restart()?;
        driver.mount(&volume)?;
    }

    assert_eq!(sandbox.mounts()?, mounts);
    sandbox.expect_loop_devices(loop_devices)?;
    expect_payload(&target, "data")?;
    driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)
}
