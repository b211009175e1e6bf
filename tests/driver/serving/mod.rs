//! The driver as a process and a gRPC server: its settings, socket, limits, log and end.

mod limits;
mod log;
mod settings;
mod shutdown;
mod socket;

use crate::harness::*;

/// What a client sends first: the preface and an empty SETTINGS frame.
const HTTP2_GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

/// Runs a driver that must not start, and checks that it says each of `fragments`.
#[track_caller]
fn assert_refuses_to_start(driver: DriverBuilder, fragments: &[&str]) -> Result<()> {
    let (status, output) = driver.run_to_exit()?;
    assert!(status.code().is_some_and(|code| code != 0) && !output.contains("panicked"), "{status}: {output}");
    assert!(fragments.iter().all(|fragment| output.contains(fragment)), "expected {fragments:?} in: {output}");
    Ok(())
}

fn lines_about<'a>(log: &'a str, method: &str) -> Vec<&'a str> {
    let is_about = |line: &&str| line.replace('"', "").split(' ').any(|field| field == format!("method={method}"));
    log.lines().filter(is_about).collect()
}
