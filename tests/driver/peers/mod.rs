//! The `local` backend with peers: three nodes, each a process with its own pool.

mod authority;
pub mod cluster;
mod lost_pools;
mod membership;
mod names;
mod node_pods;
mod one_pool;
mod outages;
mod placement;
mod relay;
mod routing;
mod secrets;
