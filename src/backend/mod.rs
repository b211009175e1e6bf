//! The places that volumes are kept in. Each has a folder here, and one arm in [`BackendKind::definition`].

mod attached;
mod definition;
pub mod hcloud;
pub mod linstor;
pub mod local;
mod pooled;
mod shared;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use definition::Definition;
pub use definition::{Backend, Context};
use serde::{Deserialize, Serialize};

use crate::doctor::Finding;
use crate::host::Namespace;
use crate::host::container::Container;
use crate::http::Secret;
use crate::pool::checks::{self, Ownership, Use};
use crate::settings::Result;
use crate::volume::{Features, NodeLabel};

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Local,
    Shared,
    Linstor,
    Hcloud,
}

impl BackendKind {
    fn definition(self) -> Definition {
        match self {
            Self::Local => local::DEFINITION,
            Self::Shared => shared::DEFINITION,
            Self::Linstor => linstor::DEFINITION,
            Self::Hcloud => hcloud::DEFINITION,
        }
    }

    pub fn features(self) -> Features {
        self.definition().features
    }

    /// The level that the variables of the backend's upstream driver ask for.
    pub fn log_level(self) -> Option<tracing::Level> {
        (self.definition().log_level)()
    }

    pub async fn build(self, context: Context<'_>) -> Result<Backend> {
        (self.definition().build)(context).await
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Examines a pool that no driver in sight serves, whichever backend and node it belongs to.
pub async fn examine_pool(path: PathBuf, node: NodeLabel, namespace: Namespace, may_be_served: bool) -> Vec<Finding> {
    let folder = path.clone();
    let open = move || {
        let of_node = |node| local::pool(path.clone(), node, namespace.clone());
        Ok(of_node(node.clone()).ownership()?.map(|ownership| match ownership {
            Ownership::Node(owner) => of_node(owner),
            Ownership::Shared => shared::pool(path.clone(), node, namespace.clone()),
        }))
    };
    checks::check(
        folder,
        open,
        Container::around(false),
        Use { may_be_served, mounts_in_sight: true, timeouts: Arc::default() },
    )
    .await
}
