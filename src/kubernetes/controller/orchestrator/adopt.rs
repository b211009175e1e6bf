//! Makes a PersistentVolume for each volume that has none, reserved for the claim that the volume was made for.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};

use super::api::Cluster;
use super::claims;
use crate::kubernetes::controller::{Error, Result, pods};
use crate::pool::Key;
use crate::volume::{Adoption, Volume};

pub async fn all(cluster: &Cluster, volumes: &[Volume], is_trial: bool) -> Result<Vec<Adoption>> {
    // A volume that is being provisioned has an order of its name until after it has its PersistentVolume.
    let records = Api::<ConfigMap>::namespaced(cluster.client.clone(), &cluster.settings.namespace);
    let orders = pods::list(&records, ListParams::default(), |record| Some(record.name_any())).await?;
    let (known, classes) = (cluster.known().await?, cluster.classes().await?);
    let keys: BTreeSet<_> = known.iter().filter_map(|it| Key::in_id(it.handle.as_ref()?)).collect();
    let is_known = |volume: &Volume| {
        Key::in_id(volume.id.as_str()).is_some_and(|key| keys.contains(&key))
            || volume.description.name.as_ref().is_some_and(|name| orders.contains(name))
    };
    let strays: Vec<_> = volumes.iter().filter(|volume| !is_known(volume)).collect();

    let mut adoptions = Vec::new();
    for &volume in &strays {
        let (id, claim) = (&volume.id, &volume.description.claim);
        let attempt = async {
            let Some(name) = claim else {
                let fix = format!("give it one with `stowage adopt {id} --claim NAMESPACE/NAME`");
                return Err(Error::unusable(format!("it was made for no claim; {fix}")));
            };
            if strays.iter().filter(|other| other.description.claim == *claim).count() > 1 {
                let fix = format!("if this is the right one, run `stowage adopt {id} --claim {name}`");
                return Err(Error::unusable(format!("several volumes were made for this claim; {fix}")));
            }
            let object = claims::reserve(cluster, volume, &claims::parse(name)?, &known, &classes).await?;
            Ok(cluster.volumes.create(&PostParams { dry_run: is_trial, ..Default::default() }, &object).await?)
        };
        let problem = attempt.await.err().map(|error| error.to_string());
        adoptions.push(Adoption {
            volume: id.clone(),
            name: volume.description.name.clone(),
            known_as: claim.clone(),
            problem,
        });
    }
    Ok(adoptions)
}
