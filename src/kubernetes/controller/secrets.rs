//! The Secrets that a class names for CSI calls, with the templates of
//! <https://kubernetes-csi.github.io/docs/secrets-and-credentials-storage-class.html>.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Secret, SecretReference};
use kube::{Api, Client};

use super::{Error, Result};
use crate::volume::ORCHESTRATOR_PREFIX;

pub type Strings = BTreeMap<String, String>;

/// What `${token}` may stand for. A namespace has fewer tokens, so that a claim's owner cannot choose it.
pub struct Tokens {
    pub in_name: Strings,
    pub in_namespace: Strings,
}

/// Resolves `csi.storage.k8s.io/<stem>-name` and `-namespace`, where `stem` is such as `provisioner-secret`.
pub fn reference(parameters: &Strings, stem: &str, tokens: &Tokens) -> Result<Option<SecretReference>> {
    let keys = ["name", "namespace"].map(|part| format!("{ORCHESTRATOR_PREFIX}{stem}-{part}"));
    match keys.each_ref().map(|key| parameters.get(key)) {
        [None, None] => Ok(None),
        [Some(name), Some(namespace)] => Ok(Some(SecretReference {
            name: Some(resolve(&keys[0], name, &tokens.in_name)?),
            namespace: Some(resolve(&keys[1], namespace, &tokens.in_namespace)?),
        })),
        _ => Err(Error::unusable(format!("the class sets only one of {} and {}; set both", keys[0], keys[1]))),
    }
}

/// The content of a Secret. It is read for each call and never cached.
pub async fn load(client: &Client, reference: Option<&SecretReference>) -> Result<Strings> {
    let Some(SecretReference { name: Some(name), namespace: Some(namespace) }) = reference else {
        return Ok(Strings::new());
    };
    if !is_object_name(name) || !is_object_name(namespace) {
        return Err(Error::unusable(format!("{namespace:?} and {name:?} cannot name a Secret; correct the reference")));
    }
    let secret = Api::<Secret>::namespaced(client.clone(), namespace).get(name).await?;
    let as_text = |(key, value): (String, k8s_openapi::ByteString)| match String::from_utf8(value.0) {
        Ok(text) => Ok((key, text)),
        Err(_) => Err(Error::unusable(format!("{key} in Secret {namespace}/{name} is not text; encode it"))),
    };
    secret.data.into_iter().flatten().map(as_text).collect()
}

fn resolve(key: &str, template: &str, tokens: &Strings) -> Result<String> {
    let (mut resolved, mut rest) = (String::new(), template.trim());
    while let Some((before, (token, after))) =
        rest.split_once("${").and_then(|(before, open)| Some((before, open.split_once('}')?)))
    {
        let Some(value) = tokens.get(token) else {
            let known = tokens.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            return Err(Error::unusable(format!("{key} uses ${{{token}}}, which has no value; use one of {known}")));
        };
        resolved.extend([before, value]);
        rest = after;
    }
    resolved.push_str(rest);
    if !is_object_name(&resolved) {
        return Err(Error::unusable(format!("{key} gives {resolved:?}; use lower-case letters, digits and dashes")));
    }
    Ok(resolved)
}

/// Whether `text` can name an object, and so is safe in the path of a request.
pub fn is_object_name(text: &str) -> bool {
    text.len() <= 253 && crate::csi::is_domain_name(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_resolves_only_to_a_valid_name() {
        let tokens = Strings::from([("pvc.name".into(), "data".into()), ("note".into(), "a/b".into())]);
        assert_eq!(resolve("key", " ${pvc.name}-${pvc.name}.key\n", &tokens).ok().as_deref(), Some("data-data.key"));
        for template in ["", "${note}", "${pv.name}", "${pvc.name", "Data"] {
            assert!(resolve("key", template, &tokens).is_err(), "{template}");
        }
    }
}
