//! Hetzner's locations as CSI topology. Orchestrators store these keys with every volume.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::volume::{Error, Placement, Result, Topology};

const LOCATION: &str = "csi.hetzner.cloud/location";
const REGION: &str = "topology.kubernetes.io/region";
const PROVIDED_BY: (&str, &str) = ("instance.hetzner.cloud/provided-by", "cloud");

#[derive(Clone)]
pub struct Topologies {
    pub with_provider: bool,
    /// Volumes of upstream 2.0.0 are tied to the region key, which Kubernetes nodes must then have. Nomad compares
    /// whole topologies, and must not get it.
    pub nodes_have_region: Arc<AtomicBool>,
}

impl Topologies {
    pub fn of_volume(&self, location: &str) -> Topology {
        let segments = [(LOCATION, location)].into_iter().chain(self.with_provider.then_some(PROVIDED_BY));
        Topology(segments.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    pub fn of_node(&self, location: &str) -> Topology {
        let mut topology = self.of_volume(location);
        topology.0.extend(self.nodes_have_region.load(Relaxed).then(|| (REGION.to_owned(), location.to_owned())));
        topology
    }
}

/// The locations that a placement allows, best first. With none, it leaves the choice open.
pub fn locations(placement: &Placement) -> Result<Vec<String>> {
    let location = |place: &Topology| Some(place.get(LOCATION).or(place.get(REGION))?.trim().to_lowercase());
    let places = || placement.preferred.iter().chain(&placement.requisite);
    let found: Vec<_> = places().filter_map(location).collect();
    if found.is_empty() && places().next().is_some() {
        return Err(Error::Unsupported(format!("the requested topology names no location; give the key {LOCATION}")));
    }
    Ok(found)
}
