//! Ends a pod through the Eviction API, so that disruption budgets hold.

use http::StatusCode;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use crate::kubernetes::controller::{Result, pods};

/// Returns what is in the way. With `dry_run` it changes nothing.
pub async fn evict(client: &Client, pod: &Pod, dry_run: bool) -> Result<Option<String>> {
    let label = pods::label(pod);
    if !pod.owner_references().iter().any(|owner| owner.controller == Some(true)) {
        return Ok(Some(format!("nothing would start {label} again, so it is not evicted; delete it yourself")));
    }
    // A StatefulSet's next pod has the same name.
    let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
    let parameters = EvictParams {
        delete_options: Some(DeleteParams { preconditions, dry_run, ..Default::default() }),
        post_options: PostParams { dry_run, ..Default::default() },
    };
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    match api.evict(&pod.name_any(), &parameters).await {
        Ok(_) => Ok(None),
        Err(kube::Error::Api(status))
            if status.code == StatusCode::NOT_FOUND || status.code == StatusCode::CONFLICT =>
        {
            Ok(None)
        }
        Err(kube::Error::Api(status)) if status.code == StatusCode::TOO_MANY_REQUESTS => {
            let cause = status.details.iter().flat_map(|details| &details.causes).next();
            Ok(Some(format!("{label} cannot be evicted yet: {}", cause.map_or(&status.message, |it| &it.message))))
        }
        Err(error) => Err(error.into()),
    }
}
