//! Reading and changing the finalizers and annotations of any object.
//!
//! A change fails with a conflict unless the object is still the version that the caller decided on.

use std::fmt::Debug;

use kube::api::{Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Result;

pub trait Object: Resource + Clone + DeserializeOwned + Debug + Send + 'static {}
impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Object for K {}

/// An empty annotation counts as none.
pub fn annotation<'a>(object: &'a impl Resource, name: &str) -> Option<&'a str> {
    object.annotations().get(name).map(String::as_str).filter(|value| !value.is_empty())
}

pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|present| present == finalizer)
}

/// Gives the object as it is afterwards.
pub async fn add_finalizer<K: Object>(api: &Api<K>, object: &K, finalizer: &str) -> Result<K> {
    if has_finalizer(object, finalizer) {
        return Ok(object.clone());
    }
    let finalizers = [object.finalizers(), &[finalizer.to_owned()]].concat();
    patch(api, object, json!({ "finalizers": finalizers })).await
}

/// Succeeds too if the object is gone.
pub async fn remove_finalizer<K: Object>(api: &Api<K>, object: &K, finalizer: &str) -> Result<()> {
    if !has_finalizer(object, finalizer) {
        return Ok(());
    }
    let others: Vec<_> = object.finalizers().iter().filter(|present| *present != finalizer).collect();
    match patch(api, object, json!({ "finalizers": others })).await {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

/// `None` removes the annotation. Gives the object as it is afterwards.
pub async fn annotate<K: Object>(api: &Api<K>, object: &K, name: &str, value: Option<&str>) -> Result<K> {
    patch(api, object, json!({ "annotations": { name: value } })).await
}

async fn patch<K: Object>(api: &Api<K>, object: &K, mut metadata: Value) -> Result<K> {
    metadata["resourceVersion"] = json!(object.resource_version());
    merge(api, &object.name_any(), json!({ "metadata": metadata })).await
}

/// Sends a JSON merge patch. It holds for any version of the object, unless `change` names one.
pub async fn merge<K: Object>(api: &Api<K>, name: &str, change: Value) -> Result<K> {
    Ok(api.patch(name, &PatchParams::default(), &Patch::Merge(change)).await?)
}

/// For the name of an object that must be found again from its content.
pub fn short_hash(content: &Value) -> String {
    crate::volume::digest(&content.to_string())[..24].to_owned()
}
