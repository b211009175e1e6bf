//! Asks the API server whether this controller may do all that a move needs.

use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;

use super::api::Cluster;
use crate::kubernetes::controller::{Error, Result};

/// Only ConfigMaps are needed in the controller's namespace alone.
const NEEDED: [(&str, &[&str]); 5] = [
    ("pods", &["list"]),
    ("pods/eviction", &["create"]),
    ("persistentvolumes", &["get", "create", "patch", "delete"]),
    ("persistentvolumeclaims", &["get", "patch"]),
    ("configmaps", &["get", "create", "delete"]),
];

pub async fn check(cluster: &Cluster) -> Result<()> {
    let each = NEEDED.iter().flat_map(|(resource, verbs)| verbs.iter().map(move |verb| (*verb, *resource)));
    let asked: Vec<_> = each.map(|(verb, resource)| lacking(cluster, verb, resource)).collect();
    let missing: Vec<_> = try_join_all(asked).await?.into_iter().flatten().collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::unusable(format!(
        "to move volumes, the controller needs the right to {}; upgrade the chart, or add that to its roles",
        missing.join(", ")
    )))
}

async fn lacking(cluster: &Cluster, verb: &str, path: &str) -> Result<Option<String>> {
    let (resource, subresource) = path.split_once('/').map_or((path, None), |(whole, part)| (whole, Some(part)));
    let attributes = ResourceAttributes {
        verb: Some(verb.into()),
        resource: Some(resource.into()),
        subresource: subresource.map(Into::into),
        namespace: (resource == "configmaps").then(|| cluster.settings.namespace.clone()),
        ..Default::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let answer = Api::all(cluster.client.clone()).create(&PostParams::default(), &review).await?;
    Ok((!answer.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {path}")))
}
