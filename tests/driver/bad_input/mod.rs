//! Bad requests and bad pools get the right code and a useful message, and nothing is created or lost.

mod names;
mod pools;
mod records;
mod values;

use std::path::Path;

use crate::harness::*;

/// The path, size and modification time of everything under `folder`.
fn listing(folder: &Path) -> Result<String> {
    cmd!("find", folder, "!", "-name", "driver.log", "-printf", r"%p %s %T@\n")
}

fn expect_empty_pool(driver: &Driver) -> Result<()> {
    for folder in ["volumes", "snapshots", "tmp"] {
        assert_eq!(driver.pool_entries(folder)?, [""; 0], "in {folder}");
    }
    Ok(())
}
