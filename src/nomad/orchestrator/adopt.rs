//! Registers volumes that Nomad does not know.

use std::collections::BTreeSet;

use serde::de::IgnoredAny;

use super::Session;
use super::specification::Specification;
use crate::nomad::Registration;
use crate::nomad::api::{Call, Result};
use crate::nomad::error::Error;
use crate::volume::{Adoption, Volume};

const BY_HAND: &str = "run `stowage adopt VOLUME --claim NAMESPACE/ID`";

impl Session<'_> {
    pub(super) async fn check_claim(&self, claim: &str) -> Result<()> {
        let (namespace, id) = parse(claim)?;
        self.check_is_free(namespace, id).await
    }

    pub(super) async fn bind(&self, volume: &Volume, claim: &str) -> Result<()> {
        let (namespace, id) = parse(claim)?;
        let mut holders = self.registrations().await?;
        holders.retain(|one| one.is_of(&volume.id));
        if !holders.iter().any(|one| one.namespace == namespace && one.id == id) {
            if !holders.is_empty() {
                let (id, holders) = (&volume.id, Registration::list(&holders));
                return refuse(format!("volume {id} is registered as {holders}; deregister that first"));
            }
            if volume.description.binding.nomad_namespace.as_ref().is_some_and(|owner| owner != namespace) {
                return refuse(format!("volume {} belongs to another namespace; name that one", volume.id));
            }
            self.check_is_free(namespace, id).await?;
            self.register(&Specification::new(volume, self.task.plugin_id(), namespace, id)).await?;
        }
        self.evaluate_users(namespace, &[id]).await
    }

    pub(super) async fn adopt(&self, volumes: &[Volume], is_trial: bool) -> Result<Vec<Adoption>> {
        let registered = self.registrations().await?;
        let unknown: Vec<_> = volumes.iter().filter(|it| !registered.iter().any(|one| one.is_of(&it.id))).collect();
        let (mut adoptions, mut done) = (Vec::new(), BTreeSet::new());
        for &volume in &unknown {
            let wanted = last_known_as(volume);
            let outcome = match wanted {
                None => refuse(format!("it has no mark that names its namespace; {BY_HAND}")),
                // A job must not start on the data of a volume that was replaced long ago.
                Some(_) if unknown.iter().filter(|other| last_known_as(other) == wanted).count() > 1 => {
                    refuse(format!("another volume had the same id; choose one, and {BY_HAND}"))
                }
                Some((namespace, id)) => self.adopt_one(volume, namespace, id, is_trial).await,
            };
            let problem = match outcome {
                Err(error @ Error::Denied(_)) => return Err(error),
                outcome => outcome.err().map(|error| error.to_string()),
            };
            done.extend(wanted.filter(|_| problem.is_none() && !is_trial));
            let known_as = wanted.map(|(namespace, id)| format!("{namespace}/{id}"));
            adoptions.push(Adoption {
                volume: volume.id.clone(),
                name: volume.description.name.clone(),
                known_as,
                problem,
            });
        }
        for namespace in done.iter().map(|(namespace, _)| *namespace).collect::<BTreeSet<_>>() {
            let ids: Vec<_> = done.iter().filter(|(its, _)| *its == namespace).map(|(_, id)| *id).collect();
            self.evaluate_users(namespace, &ids).await?;
        }
        Ok(adoptions)
    }

    async fn adopt_one(&self, volume: &Volume, namespace: &str, id: &str, is_trial: bool) -> Result<()> {
        self.check_is_free(namespace, id).await?;
        if is_trial {
            return Ok(());
        }
        self.register(&Specification::new(volume, self.task.plugin_id(), namespace, id)).await
    }

    pub(super) async fn check_is_free(&self, namespace: &str, id: &str) -> Result<()> {
        if namespace.is_empty() || !namespace.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return refuse(format!("{namespace:?} is no name of a namespace; use letters, digits and hyphens"));
        }
        self.check_may_register(namespace).await?;
        let read = Call::get(format!("read the namespace {namespace}"), &["namespace", namespace]);
        if self.api.find::<IgnoredAny>(read).await?.is_none() {
            return refuse(format!(
                "the namespace {namespace} does not exist; run `nomad namespace apply {namespace}`"
            ));
        }
        match self.specification(namespace, id).await? {
            None => Ok(()),
            Some(other) => refuse(format!(
                "{} is taken by the volume {} of the plugin {}; deregister that, or use another id",
                other.label(),
                other.external_id,
                other.plugin_id
            )),
        }
    }
}

/// Its namespace and id. A volume that only an earlier release has mounted has no id noted, and its name stands in.
fn last_known_as(volume: &Volume) -> Option<(&str, &str)> {
    let binding = &volume.description.binding;
    binding.nomad_namespace.as_deref().zip(binding.nomad_id.as_deref().or(volume.description.name.as_deref()))
}

fn parse(claim: &str) -> Result<(&str, &str)> {
    let problem = || Error::CannotRegister(format!("{claim:?} names no Nomad volume; write NAMESPACE/ID"));
    claim.split_once('/').ok_or_else(problem)
}

fn refuse(problem: String) -> Result<()> {
    Err(Error::CannotRegister(problem))
}
