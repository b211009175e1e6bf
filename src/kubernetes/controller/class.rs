//! A StorageClass's parameters, split into those for the driver and those for Kubernetes.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, SecretReference};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;

use super::secrets::{self, Strings, Tokens};
use super::{Error, Result};
use crate::volume::ORCHESTRATOR_PREFIX;

const SECRET_USES: [&str; 7] = [
    "provisioner",
    "controller-publish",
    "controller-expand",
    "controller-modify",
    "node-stage",
    "node-publish",
    "node-expand",
];

pub struct Parameters {
    pub for_driver: Strings,
    pub fs_type: Option<String>,
    secrets: Strings,
}

impl Parameters {
    pub fn of(class: &StorageClass) -> Result<Self> {
        let mut parsed = Self { for_driver: Strings::new(), fs_type: None, secrets: Strings::new() };
        let refuse = |problem: String| Err(Error::unusable(format!("StorageClass {} {problem}", class.name_any())));
        for (key, value) in class.parameters.clone().unwrap_or_default() {
            let reserved = key.strip_prefix(ORCHESTRATOR_PREFIX);
            if reserved.unwrap_or(&key).eq_ignore_ascii_case("fstype") {
                if parsed.fs_type.replace(value.trim().to_lowercase()).is_some() {
                    return refuse(format!("names the filesystem twice; keep only {ORCHESTRATOR_PREFIX}fstype"));
                }
            } else if reserved.is_some_and(names_a_secret) {
                parsed.secrets.insert(key, value);
            } else if reserved.is_some() {
                return refuse(format!(
                    "has the unknown parameter {key}; remove it, or follow {ORCHESTRATOR_PREFIX} with fstype, or with \
                     USE-secret-name or USE-secret-namespace, where USE is one of: {}",
                    SECRET_USES.join(", ")
                ));
            } else {
                parsed.for_driver.insert(key, value);
            }
        }
        Ok(parsed)
    }

    /// The Secret for one of [`SECRET_USES`], or else the class's default one.
    pub fn secret(&self, usage: &str, volume: &str, claim: &PersistentVolumeClaim) -> Result<Option<SecretReference>> {
        let in_namespace = Strings::from([
            ("pv.name".into(), volume.into()),
            ("pvc.namespace".into(), claim.namespace().unwrap_or_default()),
        ]);
        let mut in_name = in_namespace.clone();
        in_name.insert("pvc.name".into(), claim.name_any());
        let annotations = claim.annotations().iter();
        in_name.extend(annotations.map(|(key, value)| (format!("pvc.annotations['{key}']"), value.clone())));
        let tokens = Tokens { in_name, in_namespace };
        match secrets::reference(&self.secrets, &format!("{usage}-secret"), &tokens)? {
            None => secrets::reference(&self.secrets, "secret", &tokens),
            own => Ok(own),
        }
    }
}

fn names_a_secret(key: &str) -> bool {
    let stem = key.strip_suffix("-name").or(key.strip_suffix("-namespace")).unwrap_or_default();
    stem == "secret" || stem.strip_suffix("-secret").is_some_and(|usage| SECRET_USES.contains(&usage))
}
