//! The parts of the API's objects that stowage reads. See <https://docs.hetzner.cloud/reference/cloud>.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::volume::Size;

/// Hetzner's "GB".
pub const GIB: u64 = 1 << 30;

#[derive(Debug, Deserialize)]
pub struct Volume {
    pub id: u64,
    pub name: String,
    /// In GiB.
    pub size: u64,
    pub location: Location,
    pub server: Option<u64>,
    pub status: String,
    pub linux_device: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

impl Volume {
    pub fn bytes(&self) -> Size {
        Size(self.size.saturating_mul(GIB))
    }

    pub fn is_being_created(&self) -> bool {
        self.status == "creating"
    }
}

#[derive(Debug, Deserialize)]
pub struct Location {
    pub name: String,
}

#[derive(Debug, Deserialize)]
pub struct Server {
    pub id: u64,
    pub location: Location,
    pub status: String,
    #[serde(default)]
    pub volumes: Vec<u64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Action {
    pub id: u64,
    #[serde(default)]
    pub command: String,
    pub status: String,
    pub error: Option<Problem>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Problem {
    pub code: String,
    pub message: String,
}

/// Any answer. Each has the fields that its request calls for.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub volume: Option<Volume>,
    pub volumes: Option<Vec<Volume>>,
    pub server: Option<Server>,
    pub servers: Option<Vec<Server>>,
    pub action: Option<Action>,
    pub actions: Option<Vec<Action>>,
    pub error: Option<Problem>,
    meta: Option<Meta>,
}

impl Reply {
    /// The errors of the request and of its actions.
    pub fn problems(&mut self) -> impl Iterator<Item = &mut Problem> {
        let actions = self.action.iter_mut().chain(self.actions.iter_mut().flatten());
        actions.filter_map(|action| action.error.as_mut()).chain(&mut self.error)
    }

    pub fn next_page(&self) -> Option<u64> {
        self.meta.as_ref()?.pagination.as_ref()?.next_page
    }

    pub fn last_page(&self) -> Option<u64> {
        self.meta.as_ref()?.pagination.as_ref()?.last_page
    }
}

#[derive(Debug, Deserialize)]
struct Meta {
    pagination: Option<Pagination>,
}

#[derive(Debug, Deserialize)]
struct Pagination {
    next_page: Option<u64>,
    last_page: Option<u64>,
}
