//! What a controller tells a node, under the upstream driver's keys.

use super::RemoteAccess;
use super::model::{Definition, property};
use super::options::PREFIX;
use crate::volume::{Context, Parameters};

const USES_VOLUME_CONTEXT: &str = "uses-volume-context";
const MOUNT_OPTIONS: &str = "mount-options";
pub const POST_MOUNT_XFS: &str = "post-mount-xfs-opts";
pub const DEVICE_PATH: &str = "device-path";
pub const FILESYSTEM: &str = "fs-type";

pub fn for_volume(mount_options: &str, access: &RemoteAccess) -> Context {
    prefixed(&[
        (USES_VOLUME_CONTEXT, "true"),
        (MOUNT_OPTIONS, mount_options),
        (POST_MOUNT_XFS, ""),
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

/// `None` for a volume from before upstream used the context.
pub fn mount_options(volume_context: &Context) -> Option<&str> {
    get(volume_context, USES_VOLUME_CONTEXT).map(|_| get(volume_context, MOUNT_OPTIONS).unwrap_or(""))
}

/// A volume from before upstream used the context has its class's parameters in LINSTOR.
pub fn legacy_mount_options(definition: &Definition) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Annotations {
        parameters: Parameters,
    }
    let Annotations { parameters } = serde_json::from_str(definition.property(property::LEGACY)?).ok()?;
    parameters.with_optional_prefix(PREFIX).take_exact("mountOpts", "", |text| Some(text.to_owned())).ok()?
}
