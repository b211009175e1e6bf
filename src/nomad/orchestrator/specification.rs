//! All that a registration says of a volume, and the calls that read, make and end one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Session;
use crate::host::filesystem::FsType;
use crate::host::mount::MountFlags;
use crate::nomad::api::{Call, Result, nullable};
use crate::nomad::error::Error;
use crate::volume::{AccessMode, Context, Topology, Volume};

/// What the API shows in place of any mount flags.
const REDACTED: &str = "[REDACTED]";
/// The key in a volume's context under which its owner repeats them.
const FLAGS_KEY: &str = "mount_flags";

/// It has no secrets: the API does not show them, and only an encrypted disk uses any.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Specification {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    name: String,
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    #[serde(rename = "PluginID")]
    pub plugin_id: String,
    /// Nomad pads the list with nulls.
    #[serde(deserialize_with = "nullable")]
    topologies: Vec<Option<Place>>,
    /// Stays as it was, since Nomad refuses the volume's own file once the two differ.
    requested_topologies: Value,
    mount_options: Option<MountOptions>,
    #[serde(deserialize_with = "nullable")]
    pub parameters: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub context: Context,
    capacity: u64,
    requested_capacity_min: u64,
    requested_capacity_max: u64,
    requested_capabilities: Value,
    #[serde(rename = "CloneID")]
    clone_id: String,
    #[serde(rename = "SnapshotID")]
    snapshot_id: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Place {
    #[serde(default, deserialize_with = "nullable")]
    pub segments: BTreeMap<String, String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct MountOptions {
    #[serde(rename = "FSType")]
    filesystem: String,
    #[serde(rename = "MountFlags")]
    flags: Option<Vec<String>>,
}

impl Specification {
    /// For a volume that Nomad does not know. A job may then ask for any access mode that the backend allows.
    pub fn new(volume: &Volume, plugin_id: &str, namespace: &str, id: &str) -> Self {
        let binding = &volume.description.binding;
        let attachment = if binding.is_block { "block-device" } else { "file-system" };
        let filesystem = binding.filesystem.filter(|_| !binding.is_block);
        let mode = match volume.description.many_nodes {
            Some(AccessMode::ClusterWriters) => "multi-node-multi-writer",
            Some(_) => "multi-node-reader-only",
            None => "single-node-writer",
        };
        let mut it = Self {
            id: id.into(),
            namespace: namespace.into(),
            name: volume.description.name.clone().unwrap_or_else(|| id.into()),
            plugin_id: plugin_id.into(),
            mount_options: filesystem.map(|it| MountOptions { filesystem: it.to_string(), flags: None }),
            requested_capabilities: json!([{"AccessMode": mode, "AttachmentMode": attachment}]),
            ..Self::default()
        };
        it.point_at(volume);
        it
    }

    /// All that a plugin learns if it may list the volumes and not read them.
    pub fn bare(namespace: &str, id: &str) -> Self {
        Self { id: id.into(), namespace: namespace.into(), ..Self::default() }
    }

    /// Makes one from a backup fit to register `volume`. Hidden flags are left out, as `stowage adopt` leaves them out,
    /// since no registration remains that they could be repeated in.
    pub fn renewed(mut self, volume: &Volume, plugin_id: &str) -> Self {
        if self.requested_capabilities.is_null() {
            return Self::new(volume, plugin_id, &self.namespace, &self.id);
        }
        self.plugin_id = plugin_id.into();
        self.point_at(volume);
        self.clone().restored().unwrap_or_else(|_| {
            tracing::warn!(volume = self.label(), "registered without its mount flags, which Nomad had hidden");
            self.mount_options.iter_mut().for_each(|options| options.flags = None);
            self
        })
    }

    pub fn point_at(&mut self, volume: &Volume) {
        let place = |topology: &Topology| Some(Place { segments: topology.0.clone() });
        self.external_id = volume.id.to_string();
        self.topologies = volume.reach().iter().map(place).collect();
        self.context.extend(volume.context.clone());
        self.capacity = self.capacity.max(volume.size.0);
    }

    pub fn is_block(&self) -> bool {
        self.requested_capabilities.as_array().into_iter().flatten().any(|it| it["AttachmentMode"] == "block-device")
    }

    /// The widest access mode for many nodes that it has.
    pub fn many_nodes(&self) -> Option<AccessMode> {
        let asked = self.requested_capabilities.as_array().into_iter().flatten();
        let modes: Vec<_> = asked.filter_map(|it| it["AccessMode"].as_str()?.strip_prefix("multi-node-")).collect();
        let has_writers = modes.iter().any(|mode| mode.ends_with("writer"));
        modes.first().map(|_| if has_writers { AccessMode::ClusterWriters } else { AccessMode::ClusterReaders })
    }

    pub fn filesystem(&self) -> Option<FsType> {
        self.mount_options.as_ref()?.filesystem.parse().ok()
    }

    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.id)
    }

    /// Makes what the API has shown fit to be registered again.
    pub fn restored(mut self) -> Result<Self> {
        let label = self.label();
        self.topologies.retain(Option::is_some);
        let flags = self.mount_options.as_mut().and_then(|options| options.flags.as_mut());
        if let Some(flags) = flags.filter(|flags| flags.iter().any(|flag| flag == REDACTED)) {
            let repeated = self.context.get(FLAGS_KEY).ok_or_else(|| Error::HiddenFlags(label.clone()))?;
            *flags = repeated.split_whitespace().map(str::to_owned).collect();
            if flags.is_empty() || MountFlags::parse(flags).is_err() {
                return Err(Error::BadFlags(label));
            }
        }
        Ok(self)
    }
}

/// Nomad splits the path after decoding it, so the id `data/delete` would destroy the volume `data`.
pub(super) fn path(id: &str) -> Result<[&str; 3]> {
    if id.contains('/') { Err(Error::BadId(id.into())) } else { Ok(["volume", "csi", id]) }
}

impl Session<'_> {
    /// Whichever plugin has it.
    pub(super) async fn specification(&self, namespace: &str, id: &str) -> Result<Option<Specification>> {
        self.api.find(Call::get(format!("read the volume {namespace}/{id}"), &path(id)?).within(namespace)).await
    }

    pub(super) async fn register(&self, it: &Specification) -> Result<()> {
        let call = Call::put(format!("register {}", it.label()), &path(&it.id)?, json!({"Volumes": [it]}));
        self.api.run(call.within(&it.namespace)).await
    }

    /// Nomad allows this once it has told every allocation that has the volume to stop, and refuses it before.
    pub(super) async fn deregister(&self, it: &Specification) -> Result<()> {
        let call = Call::delete(format!("deregister {}", it.label()), &path(&it.id)?);
        self.api.run(call.with("force", "true").within(&it.namespace)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(context: Value) -> Specification {
        let options = json!({"FSType": "xfs", "MountFlags": [REDACTED]});
        serde_json::from_value(json!({"ID": "data", "MountOptions": options, "Context": context})).unwrap()
    }

    #[test]
    fn hidden_flags_come_from_the_context_or_are_refused() {
        let restored = shown(json!({"mount_flags": "noatime  commit=30"})).restored().unwrap();
        assert_eq!(json!(restored)["MountOptions"], json!({"FSType": "xfs", "MountFlags": ["noatime", "commit=30"]}));

        assert!(matches!(shown(Value::Null).restored(), Err(Error::HiddenFlags(_))));
        for bad in ["", "[\"noatime\"]", "remount"] {
            assert!(matches!(shown(json!({"mount_flags": bad})).restored(), Err(Error::BadFlags(_))), "{bad}");
        }
    }

    #[test]
    fn an_id_that_would_name_another_call_is_refused() {
        assert!(matches!(path("data/delete"), Err(Error::BadId(_))));
        assert!(path("data[0]").is_ok());
    }
}
