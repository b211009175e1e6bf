//! The pods that use a claim.

use k8s_openapi::api::core::v1::{Pod, Volume};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::Result;
use super::metadata::Object;

const PAGE_SIZE: u32 = 100;

/// The pods of a namespace that have not ended. One that has ended holds no volume.
pub async fn living(client: &Client, namespace: &str) -> Result<Vec<Pod>> {
    let living = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    list(&Api::namespaced(client.clone(), namespace), living, Some).await
}

/// Reads page by page, and holds only what `keep` returns.
pub async fn list<K: Object, V>(
    api: &Api<K>,
    parameters: ListParams,
    mut keep: impl FnMut(K) -> Option<V>,
) -> Result<Vec<V>> {
    let (mut kept, mut parameters) = (Vec::new(), parameters.limit(PAGE_SIZE));
    loop {
        let page = api.list(&parameters).await?;
        kept.extend(page.items.into_iter().filter_map(&mut keep));
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// The names of its claims, with those of its ephemeral volumes.
pub fn claims(pod: &Pod) -> Vec<String> {
    let claim = |volume: &Volume| match &volume.persistent_volume_claim {
        Some(source) => Some(source.claim_name.clone()),
        None => volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name)),
    };
    pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten()).filter_map(claim).collect()
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

pub fn label(pod: &Pod) -> String {
    format!("pod {}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}
