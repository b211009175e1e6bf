//! The `local` backend with peers: three nodes, each a process with its own pool.

pub mod cluster;
mod lost_pools;
mod membership;
mod names;
mod node_pods;
mod one_pool;
mod outages;
mod placement;
mod routing;
mod secrets;
