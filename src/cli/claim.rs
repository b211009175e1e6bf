//! `--claim`, which leaves a new volume bound to a Kubernetes claim, or registered with Nomad.

use std::fmt;
use std::str::FromStr;

use clap::Args;

use super::client::Client;
use super::{Exit, Failure};
use crate::admin::protocol::{Bind, HoldClaim};
use crate::doctor::shell_word;
use crate::settings::Result;
use crate::volume::{CLASS_PARAMETER, VolumeId};

#[derive(Clone)]
pub struct Claim {
    namespace: String,
    name: String,
}

impl FromStr for Claim {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let parts = text.trim().split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
        let (namespace, name) = parts.ok_or("write NAMESPACE/NAME, as in shop/data-postgres-0")?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Args)]
pub struct ForClaim {
    /// Bind it to this Kubernetes claim, which is made if it does not exist, or register it with Nomad under this id.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    claim: Option<Claim>,

    /// The class of the claim that is made. Its parameters are not applied [default: the driver's default class]
    #[arg(long, value_name = "CLASS", requires = "claim")]
    storage_class: Option<String>,
}

impl ForClaim {
    /// Has the volume's record name the claim, as that of a provisioned volume does.
    pub fn parameters(&self) -> Vec<(String, String)> {
        let Some(Claim { namespace, name }) = &self.claim else { return Vec::new() };
        let names = [("csi.storage.k8s.io/pvc/namespace", namespace), ("csi.storage.k8s.io/pvc/name", name)];
        let class = self.storage_class.as_ref().map(|class| (CLASS_PARAMETER, class));
        names.into_iter().chain(class).map(|(key, value)| (key.into(), value.clone())).collect()
    }

    /// Comes before the volume is made, so that no long copy ends in a refusal that was certain.
    pub async fn hold(&self, client: &Client) -> Result<()> {
        let Some(claim) = &self.claim else { return Ok(()) };
        client.ask(HoldClaim { claim: claim.to_string(), class: self.storage_class.clone() }).await
    }

    pub async fn bind(&self, client: &Client, volume: &VolumeId) -> Result<()> {
        let Some(claim) = &self.claim else { return Ok(()) };
        if let Err(error) = client.ask(Bind { volume: volume.clone(), claim: claim.to_string() }).await {
            let exit = error.downcast_ref().map_or(Exit::Failed, |failure: &Failure| failure.exit);
            let retry = format!("stowage adopt {} --claim {claim}", shell_word(volume.as_str()));
            return Err(
                Failure::new(exit, format!("the volume is made, but not bound: {error}; then run `{retry}`")).into()
            );
        }
        eprintln!("claim {claim} is bound");
        Ok(())
    }
}
