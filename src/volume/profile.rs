//! What tells a person which volume or snapshot this is. CSI has no place for it.

use serde::{Deserialize, Serialize};

use super::NodeLabel;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub name: Option<String>,
    /// The Kubernetes claim that it was made for, as `namespace/name`.
    pub claim: Option<String>,
    pub form: Option<Form>,
    /// The only node that has its data.
    pub node: Option<NodeLabel>,
    /// Where the data lies, in the backend's own terms.
    pub location: Option<String>,
}

impl Profile {
    pub fn claim_of(namespace: Option<&str>, name: Option<&str>) -> Option<String> {
        Some(format!("{}/{}", namespace?, name?))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Directory,
    Image,
    /// A device that the backend attaches.
    Disk,
}
