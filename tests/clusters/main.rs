//! Stowage's image on real clusters, used as an operator would use it. `scripts/test --clusters` starts the lab,
//! loads the image and runs these.

#[path = "../driver/manual/examples.rs"]
mod examples;
mod kubernetes;
mod lab;
mod nomad;
mod upgrades;
