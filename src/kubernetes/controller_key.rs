//! The ConfigMap from which node pods learn the controller's public key. They can mount it, and cannot change it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt};

/// `owner` is the nodes' Service. The key goes with it, so that a later install does not start with a wrong one.
pub async fn publish(
    maps: &Api<ConfigMap>,
    service: &str,
    owner: Option<OwnerReference>,
    keys: &str,
) -> kube::Result<()> {
    let (name, data) = (format!("{service}-controller-key"), Some(BTreeMap::from([("key".into(), keys.into())])));
    if let Some(found) = maps.get_opt(&name).await? {
        let is_owned = owner.iter().all(|owner| found.owner_references().iter().any(|it| it.uid == owner.uid));
        if found.data == data && is_owned {
            return Ok(());
        }
        // The controller may not update ConfigMaps. Nodes keep the last key while there is none.
        let preconditions = Some(Preconditions { uid: found.uid(), resource_version: None });
        maps.delete(&name, &DeleteParams { preconditions, ..DeleteParams::default() }).await?;
    }
    let owner_references = owner.map(|it| vec![OwnerReference { controller: None, block_owner_deletion: None, ..it }]);
    let metadata = ObjectMeta { name: Some(name), owner_references, ..ObjectMeta::default() };
    maps.create(&PostParams::default(), &ConfigMap { metadata, data, ..ConfigMap::default() }).await.map(drop)
}
