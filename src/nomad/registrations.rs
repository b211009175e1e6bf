//! The volumes that Nomad has registered.

use std::fmt;

use serde::Deserialize;

use super::Task;
use super::api::{Api, Call};
use super::error::Error;
use crate::volume::{Result, VolumeId};

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Registration {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    pub name: String,
    #[serde(rename = "ExternalID")]
    external_id: String,
    #[serde(rename = "PluginID")]
    plugin_id: String,
    provider: String,
    current_readers: u64,
    current_writers: u64,
    create_index: u64,
}

impl Registration {
    pub fn volume_id(&self) -> VolumeId {
        // Nomad sends its own id for a volume that was registered with no external one.
        VolumeId::made(if self.external_id.is_empty() { &self.id } else { &self.external_id }.trim().into())
    }

    /// The volume's id in lower case, since every backend ignores letter case.
    pub fn volume(&self) -> String {
        self.volume_id().as_str().to_ascii_lowercase()
    }

    pub fn is_of(&self, id: &VolumeId) -> bool {
        self.volume().eq_ignore_ascii_case(id.as_str())
    }

    pub fn is_in_use(&self) -> bool {
        self.current_readers > 0 || self.current_writers > 0
    }

    pub fn list<'a>(all: impl IntoIterator<Item = &'a Self>) -> String {
        all.into_iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
    }
}

impl fmt::Display for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in namespace {:?}", self.id, self.namespace)
    }
}

pub enum Registrations {
    /// Those of this plugin in all namespaces, the oldest first.
    Visible(Vec<Registration>),
    /// The job is not set up to see them, for this reason.
    Hidden(&'static str),
}

impl Registrations {
    /// `None` if they are hidden.
    pub fn of(self, id: &VolumeId) -> Option<Vec<Registration>> {
        let Self::Visible(all) = self else { return None };
        Some(all.into_iter().filter(|one| one.is_of(id)).collect())
    }
}

impl Task {
    pub async fn registrations(&self) -> Result<Registrations> {
        let listed = match self.api()? {
            Ok(api) => self.list_registrations(&api).await,
            Err(why) => return Ok(Registrations::Hidden(why)),
        };
        match listed {
            Err(Error::Denied(_)) => Ok(Registrations::Hidden("no ACL policy lets its job list them")),
            listed => Ok(Registrations::Visible(listed?)),
        }
    }

    pub(super) async fn list_registrations(&self, api: &Api) -> std::result::Result<Vec<Registration>, Error> {
        // With `plugin_id`, Nomad 1.11 takes the `*` for a namespace's name and lists nothing.
        let call = Call::get("read Nomad's list of volumes", &["volumes"]).with("type", "csi").within("*");
        let mut own: Vec<Registration> = api.list(call).await?;
        own.retain(|one| self.serves(one));
        own.sort_by_key(|one| one.create_index);
        Ok(own)
    }

    /// Two plugins of one driver, each with a pool of its own, give out the same ids.
    fn serves(&self, volume: &Registration) -> bool {
        self.plugin.as_ref().map_or(volume.provider == self.driver, |plugin| volume.plugin_id == plugin.id)
    }
}
