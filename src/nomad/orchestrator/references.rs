//! The registrations that refer to this plugin's volumes, and the allocations that use them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Session;
use super::specification::path;
use crate::doctor::shell_word;
use crate::nomad::Registration;
use crate::nomad::api::{Call, Result, nullable};
use crate::nomad::error::Error;
use crate::volume::Reference;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Claims {
    #[serde(deserialize_with = "nullable")]
    allocations: Vec<Stub>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Stub {
    name: String,
}

pub(super) fn reference(one: &Registration) -> Reference {
    let (known_as, [namespace, id]) = (label(one), [&one.namespace, &one.id].map(shell_word));
    Reference {
        id: one.volume_id().to_string(),
        holder: format!("Nomad volume {known_as}"),
        known_as: Some(known_as),
        removal: format!("nomad volume delete -namespace {namespace} {id}"),
    }
}

fn label(one: &Registration) -> String {
    format!("{}/{}", one.namespace, one.id)
}

impl Session<'_> {
    pub(super) async fn users_by_volume(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut users = BTreeMap::new();
        for one in self.registrations().await?.into_iter().filter(Registration::is_in_use) {
            let names = match self.claims_on(&one).await {
                // A plugin that may only list the volumes still sees that one is in use.
                Err(Error::Denied(_) | Error::BadId(_)) => vec!["an allocation".into()],
                stubs => stubs?.iter().map(|stub| format!("allocation {}", stub.name)).collect(),
            };
            users.insert(label(&one), names);
        }
        Ok(users)
    }

    async fn claims_on(&self, one: &Registration) -> Result<Vec<Stub>> {
        let call = Call::get(format!("read the volume {}", label(one)), &path(&one.id)?).within(&one.namespace);
        Ok(self.api.find::<Claims>(call).await?.unwrap_or_default().allocations)
    }
}
