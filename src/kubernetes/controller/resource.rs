//! Lets a struct with only the fields that stowage reads stand for a kind of object.

/// For a kind that has the struct's name, no namespace, and the version `v1`. The struct needs a field `metadata`.
macro_rules! cluster_resource {
    ($kind:ident, $group:expr, $api_version:expr, $plural:literal) => {
        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &str = $api_version;
            const GROUP: &str = $group;
            const KIND: &str = stringify!($kind);
            const VERSION: &str = "v1";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = k8s_openapi::ClusterResourceScope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
pub(super) use cluster_resource;
