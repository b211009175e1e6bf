//! The volumes that Nomad has registered, read through the Task API's socket.

use std::time::Duration;
use std::{env, fmt};

use reqwest::StatusCode;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::Task;
use super::error::Error;
use crate::backend::http;
use crate::host::files;
use crate::volume::{Result, VolumeId};

/// With `plugin_id`, Nomad 1.11 takes the `*` for a namespace's name and lists nothing.
const ALL_VOLUMES: &str = "http://localhost/v1/volumes?type=csi&namespace=*";
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Registration {
    #[serde(rename = "ID")]
    id: String,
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
    /// The volume's id in lower case, since every backend ignores letter case.
    pub fn volume(&self) -> String {
        // Nomad sends its own id for a volume that was registered with no external one.
        if self.external_id.is_empty() { &self.id } else { &self.external_id }.trim().to_ascii_lowercase()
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
        let socket = self.secrets.join("api.sock");
        let Some(token) = self.token()? else { return Ok(Registrations::Hidden("its task has no identity")) };
        if !files::exists(&socket)? {
            return Ok(Registrations::Hidden("it has no Task API, as when the client's data_dir is a long path"));
        }
        let ask = async {
            let client = http::client().unix_socket(socket).timeout(TIMEOUT).build()?;
            client.get(ALL_VOLUMES).bearer_auth(token.expose_secret()).send().await?.error_for_status()?.json().await
        };
        let all: Option<Vec<Registration>> = match ask.await {
            Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
                return Ok(Registrations::Hidden("no ACL policy lets its job list them"));
            }
            answer => answer.map_err(|error| Error::Api(http::explain(error)))?,
        };
        let mut own: Vec<_> = all.into_iter().flatten().filter(|one| self.serves(one)).collect();
        own.sort_by_key(|one| one.create_index);
        Ok(Registrations::Visible(own))
    }

    /// Two plugins of one driver, each with a pool of its own, give out the same ids.
    fn serves(&self, volume: &Registration) -> bool {
        self.plugin.as_ref().map_or(volume.provider == self.driver, |plugin| volume.plugin_id == plugin.id)
    }

    /// Read at each request, since Nomad may renew the file.
    fn token(&self) -> Result<Option<SecretString>> {
        let in_file = files::read(&self.secrets.join("nomad_token"))?;
        let text = in_file.map(|bytes| String::from_utf8_lossy(&bytes).into()).or_else(|| env::var("NOMAD_TOKEN").ok());
        Ok(text.map(|text| text.trim().into()).filter(http::is_token))
    }
}
