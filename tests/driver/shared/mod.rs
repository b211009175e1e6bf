//! The `shared` backend: three drivers, each with a mount of its own of one filesystem.

mod folders;
mod groups;
mod images;
mod locks;
mod node_ids;
mod one_node;
mod outages;
pub mod site;
mod volumes;
