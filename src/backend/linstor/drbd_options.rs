//! The DRBD options that an attachment depends on. A definition inherits them from its group and from the controller.

use super::cluster::Cluster;
use super::error::{Error as LinstorError, Tolerate, code};
use super::group;
use super::ids::ObjectName;
use super::model::{Definition, Drbd, Properties, Replica, property};
use crate::volume::{AccessMode, Capability, Result};

/// DRBD's own defaults leave a primary that was cut off disconnected, or its unmount hanging, until an operator steps
/// in. These are the options against that which have no value yet. The Piraeus operator sets the same two.
fn missing_for_rejoining(options: &Properties) -> impl Iterator<Item = (&'static str, &'static str)> {
    let is = |key, wanted| options.get(key).is_some_and(|value| value.eq_ignore_ascii_case(wanted));
    let suspends = !is(property::ON_NO_QUORUM, "io-error") || is(property::ON_NO_DATA, "suspend-io");
    let demotion = suspends.then_some((property::OUTDATED_PRIMARY, "force-secondary"));
    [(property::ROLE_CONFLICT, "retry-connect")]
        .into_iter()
        .chain(demotion)
        .filter(|(key, _)| !options.contains_key(*key))
}

pub fn allows_two_primaries(capability: &Capability) -> bool {
    capability.is_block() && capability.mode == AccessMode::ClusterWriters
}

impl Cluster {
    /// `has_rival` says that another node has the volume open. Nothing is sent unless it must be, since a change
    /// waits for a satellite that has just died.
    pub async fn set_drbd_options(
        &self,
        (resource, definition): (&ObjectName, &Definition),
        replicas: &[Replica],
        capability: &Capability,
        has_rival: bool,
    ) -> Result<()> {
        let mut options: Properties = self.api.get(&["controller", "properties"], &[]).await?;
        options.extend(group::properties(&self.api, &definition.resource_group_name).await?);
        options.extend(definition.props.clone());

        // Two attachments can both come before either mount, and an offline satellite does not report its mount. So
        // DRBD itself must refuse the second primary, whatever the class says.
        let is_off = |value: &str| ["no", "false"].iter().any(|off| value.eq_ignore_ascii_case(off));
        let is_allowed = options.get(property::TWO_PRIMARIES).is_some_and(|value| !is_off(value));
        let set = |value: &str| Properties::from([(property::TWO_PRIMARIES.into(), value.into())]);
        match (allows_two_primaries(capability), is_allowed) {
            (false, true) => self.api.set_properties(resource, set("no"), &[]).await?,
            (true, false) if has_rival => self.api.set_properties(resource, set("yes"), &[]).await?,
            (true, false) if definition.property(property::TWO_PRIMARIES).is_some() => {
                self.api.set_properties(resource, [].into(), &[property::TWO_PRIMARIES]).await?;
            }
            _ => {}
        }

        let is_connected = |drbd: &Drbd| drbd.peers().all(|(_, is_connected)| is_connected);
        let is_whole = replicas.len() > 1 && replicas.iter().all(|one| one.drbd().is_some_and(is_connected));
        for (key, value) in missing_for_rejoining(&options).filter(|_| is_whole).collect::<Vec<_>>() {
            let is_unknown = |error: &LinstorError| code::INVALID.into_iter().any(|code| error.has_code(code));
            // An older LINSTOR does not know it.
            self.api.set_properties(resource, [(key.into(), value.into())].into(), &[]).await.or_if(is_unknown)?;
        }
        Ok(())
    }
}
