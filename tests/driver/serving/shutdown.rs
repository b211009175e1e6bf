//! Ending on a signal.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Signal;

use super::HTTP2_GREETING;
use crate::harness::*;

#[test]
fn sigterm_finishes_the_call_in_flight_and_leaves_mounts_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let target = driver.mount(&driver.create("in use", Kind::Ext4)?)?;
        let slow = driver.create("slow", Kind::Ext4)?;
        let mkfs = driver.hold_tool("mkfs.ext4")?;
        let stage = driver.spawn(driver.stage_request(&slow));
        mkfs.wait_until_held()?;

        driver.signal(Signal::TERM)?;
        wait_until("the socket is gone", || Ok(!driver.socket().exists()))?;
        assert!(driver.probe().is_err());
        // Longer than the driver waits for idle clients.
        thread::sleep(Duration::from_secs(2));
        mkfs.release()?;

        stage.wait()?;
        assert!(driver.wait()?.success());
        assert_eq!(mounts_at(&driver.staging(&slow))?.len(), 1);
        assert_eq!(mounts_at(&target)?.len(), 1);
        fs::write(target.join("file"), "still writable")?;
        Ok(())
    })
}

#[test]
fn silent_clients_do_not_keep_the_driver_from_ending() -> Result<()> {
    sandbox(|sandbox| {
        for signal in [Signal::TERM, Signal::INT] {
            let mut driver = sandbox.driver().start()?;
            let _mute = UnixStream::connect(driver.socket())?;
            let mut deaf = UnixStream::connect(driver.socket())?;
            deaf.write_all(HTTP2_GREETING)?;
            driver.probe()?;

            driver.signal(signal)?;

            assert!(driver.wait()?.success());
            assert!(!driver.socket().exists());
        }
        Ok(())
    })
}
