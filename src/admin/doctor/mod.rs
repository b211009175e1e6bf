//! The checks behind `stowage doctor`. None of them changes anything for longer than it takes to look.
//!
//! A driver examines itself, since only it has its credentials, its peers and its container. The command examines the
//! kubelet's pods, which belong to no one driver, and does what it can of the rest when no driver answers.

mod backend;
mod filesystems;
mod finding;
mod kernel;
pub mod kubelet;
mod leaks;
mod nomad;
mod patience;
mod peers;
mod pods;
pub mod pool;
mod process;
mod propagation;
mod rescued;

pub use finding::{Check, Finding, Status};

use super::Admin;
use crate::host::container::Container;

/// What a backend needs of a node, beyond what all do.
#[derive(Clone, Copy)]
pub struct Needs {
    pub pool: bool,
    drbd: bool,
    encryption: bool,
}

impl Needs {
    pub fn of(backend: &str) -> Self {
        Self {
            pool: matches!(backend, "local" | "shared"),
            drbd: backend == "linstor",
            encryption: backend == "hcloud",
        }
    }
}

/// Whether this process could mount volumes.
pub fn examine_machine(needs: Needs, container: Option<&Container>) -> Vec<Finding> {
    [kernel::check(needs), process::check(needs, container)].concat()
}

pub async fn examine(admin: &Admin) -> Vec<Finding> {
    let container = Container::around(admin.registration.is_some());
    let machine = match admin.node {
        Some(_) => examine_machine(Needs::of(&admin.info.backend), container.as_ref()),
        None => finding::skip_all(&[kernel::SYSCALLS, process::PRIVILEGES, process::TOOLS], MOUNTS_NOTHING),
    };
    let (pool, rescued, orchestrator, peers, backend, nomad) = tokio::join!(
        pool::of_driver(admin, container.clone()),
        rescued::without_pool(admin, container.as_ref()),
        propagation::check(admin, container.as_ref()),
        peers::check(admin),
        backend::check(admin),
        nomad::check(admin),
    );
    let findings = [machine, pool, rescued, orchestrator, peers, backend, nomad].into_iter().flatten();
    findings.map(|finding| Finding { driver: Some(admin.info.driver.clone()), ..finding }).collect()
}

const MOUNTS_NOTHING: &str = "this is a controller, which mounts nothing; run this on a node too";
