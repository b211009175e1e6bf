//! The DRBD options that an attachment depends on. A definition inherits them from its group and from the controller.

use super::model::{Definition, Drbd, Properties, Replica, property};
use super::{Cluster, Error, ObjectName, Tolerate, code, group};
use crate::volume::{AccessMode, Capability, Result};

/// With DRBD's defaults, a primary that was cut off stays disconnected, or hangs in its unmount, until an operator
/// steps in. Gives the options that prevent this and are still unset. The Piraeus operator sets the same two.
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
    /// `is_shared` says that another node has the volume open. Only needed changes are sent, since a change waits for
    /// any satellite that has just died.
    pub async fn set_drbd_options(
        &self,
        (resource, definition): (&ObjectName, &Definition),
        replicas: &[Replica],
        capability: &Capability,
        is_shared: bool,
    ) -> Result<()> {
        let mut options: Properties = self.api.get(&["controller", "properties"], &[]).await?;
        options.extend(group::properties(&self.api, &definition.resource_group_name).await?);
        options.extend(definition.props.clone());

        // Two attachments can both come before either mount, and an offline satellite does not report its mount. So
        // DRBD itself must refuse the second primary, whatever the class says.
        let is_allowed = options.get(property::TWO_PRIMARIES).is_some_and(|value| !property::is_off(value));
        let set = |value: &str| Properties::from([(property::TWO_PRIMARIES.into(), value.into())]);
        match (allows_two_primaries(capability), is_allowed) {
            (false, true) => self.api.set_properties(resource, set("no"), &[]).await?,
            (true, false) if is_shared => self.api.set_properties(resource, set("yes"), &[]).await?,
            (true, false) if definition.property(property::TWO_PRIMARIES).is_some() => {
                self.api.set_properties(resource, [].into(), &[property::TWO_PRIMARIES]).await?;
            }
            _ => {}
        }

        let is_connected = |drbd: &Drbd| drbd.peers().all(|(_, is_connected)| is_connected);
        let is_whole = replicas.len() > 1 && replicas.iter().all(|one| one.drbd().is_some_and(is_connected));
        for (key, value) in missing_for_rejoining(&options).filter(|_| is_whole).collect::<Vec<_>>() {
            let is_unknown =
                |error: &Error| matches!(error, Error::Refused { code, .. } if code::INVALID.contains(code));
            // An older LINSTOR does not know the option.
            self.api.set_properties(resource, [(key.into(), value.into())].into(), &[]).await.or_if(is_unknown)?;
        }
        Ok(())
    }
}
