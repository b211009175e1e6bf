//! The `shared` backend: three drivers, each with a mount of its own of one filesystem.

mod folders;
mod images;
mod locks;
mod outages;
pub mod site;
mod volumes;
