//! What the checks behind `stowage doctor` have in common, and those of the machine. The others stand beside the code
//! that they examine. No check changes anything for longer than it takes to look.

mod finding;
mod kernel;
mod process;
pub mod propagation;
mod rescued;
mod timeout;

pub use finding::{Check, Finding, Status, bytes, shell_word, skip_all};
pub use rescued::{RESCUED, rescued};
pub use timeout::{Timeout, TimeoutError};

use crate::host::container::Container;
use crate::volume::Features;

pub const MOUNTS_NOTHING: &str = "this is a controller, which mounts nothing; each node has this check";

#[async_trait::async_trait]
pub trait Checks: Send + Sync {
    async fn run(&self) -> Vec<Finding>;
}

/// Whether this process could mount volumes.
pub fn examine_machine(features: Features, container: Option<&Container>) -> Vec<Finding> {
    [kernel::check(features), process::check(features, container)].concat()
}

/// For a pool that has a key. Backends that always offer encryption have this among the machine's checks.
pub fn examine_encryption() -> Vec<Finding> {
    let tool = crate::host::luks::check_tools()
        .err()
        .map(|error| process::TOOLS.failed_with(error, "install it").about("LUKS"));
    tool.into_iter().chain([kernel::dm_crypt()]).collect()
}

pub fn skip_machine() -> Vec<Finding> {
    skip_all(&[kernel::SYSCALLS, process::PRIVILEGES, process::TOOLS], MOUNTS_NOTHING)
}
