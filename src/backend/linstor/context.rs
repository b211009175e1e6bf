//! What a controller tells a node, under the upstream driver's keys.

use super::RemoteAccess;
use super::model::{Definition, property};
use super::options::PREFIX;
use crate::volume::{Context, Parameters};

const USES_VOLUME_CONTEXT: &str = "uses-volume-context";
pub const DEVICE_PATH: &str = "device-path";
pub const FILESYSTEM: &str = "fs-type";

/// A parameter that reaches the node.
pub struct Setting {
    key: &'static str,
    parameter: &'static str,
}

pub const MOUNT_OPTIONS: Setting = Setting { key: "mount-options", parameter: "mountOpts" };
pub const XFS_COMMAND: Setting = Setting { key: "post-mount-xfs-opts", parameter: "postMountXfsOpts" };

pub fn for_volume(mount_options: &str, xfs_command: &str, access: &RemoteAccess) -> Context {
    prefixed(&[
        (USES_VOLUME_CONTEXT, "true"),
        (MOUNT_OPTIONS.key, mount_options),
        (XFS_COMMAND.key, xfs_command),
        ("remote-access-policy", &access.to_string()),
    ])
}

pub fn for_attachment(device_path: &str, filesystem: Option<&str>) -> Context {
    prefixed(&[("uses-publish-context", "true"), (DEVICE_PATH, device_path), (FILESYSTEM, filesystem.unwrap_or(""))])
}

fn prefixed(pairs: &[(&str, &str)]) -> Context {
    pairs.iter().map(|(key, value)| (format!("{PREFIX}{key}"), (*value).to_owned())).collect()
}

pub fn get<'a>(context: &'a Context, key: &str) -> Option<&'a str> {
    context.get(&format!("{PREFIX}{key}")).map(|value| value.trim()).filter(|value| !value.is_empty())
}

impl Setting {
    /// `None` for a volume from before upstream used the context.
    pub fn in_context<'a>(&self, volume_context: &'a Context) -> Option<&'a str> {
        get(volume_context, USES_VOLUME_CONTEXT).map(|_| get(volume_context, self.key).unwrap_or(""))
    }

    /// A volume from before upstream used the context has its class's parameters in LINSTOR.
    pub fn in_definition(&self, definition: &Definition) -> Option<String> {
        #[derive(serde::Deserialize)]
        struct Annotations {
            parameters: Parameters,
        }
        let Annotations { parameters } = serde_json::from_str(definition.property(property::LEGACY)?).ok()?;
        parameters.with_optional_prefix(PREFIX).get(self.parameter).map(str::to_owned)
    }
}
