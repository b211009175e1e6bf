//! The Identity service.

use std::str::FromStr;
use std::sync::Arc;

use tonic::Request;

use super::call::{Answer, Call};
use super::proto::plugin_capability::{self, Type, service, volume_expansion};
use super::proto::*;
use crate::backend::{Backend, BackendKind};
use crate::nomad::Probes;

#[derive(Clone, Debug)]
pub struct DriverName(String);

impl FromStr for DriverName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase();
        let fix = "write a domain name of at most 63 letters, digits, dashes and dots, such as local.stowage.csi";
        (name.len() <= 63 && is_domain_name(&name)).then_some(Self(name)).ok_or(fix)
    }
}

/// Whether `text` is a domain name in lower case. The caller checks its length.
pub fn is_domain_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.split('.').all(|label| {
        label.starts_with(is_plain) && label.ends_with(is_plain) && label.chars().all(|c| is_plain(c) || c == '-')
    })
}

impl DriverName {
    pub fn of_backend(backend: BackendKind) -> Self {
        Self(format!("{backend}.stowage.csi"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub struct Service {
    pub name: String,
    pub backend: Arc<Backend>,
    pub nomad: Option<Probes>,
}

#[tonic::async_trait]
impl identity_server::Identity for Service {
    async fn get_plugin_info(&self, _: Request<GetPluginInfoRequest>) -> Answer<GetPluginInfoResponse> {
        let info = GetPluginInfoResponse { name: self.name.clone(), vendor_version: env!("CARGO_PKG_VERSION").into() };
        Call::new("GetPluginInfo").run(async { Ok(info) }).await
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Answer<GetPluginCapabilitiesResponse> {
        let service = |kind: service::Type| Type::Service(plugin_capability::Service { r#type: kind.into() });
        let online = plugin_capability::VolumeExpansion { r#type: volume_expansion::Type::Online.into() };
        let offered = [
            // The specification has every instance report the same, whichever services it runs.
            Some(service(service::Type::ControllerService)),
            self.backend.features.has_topology.then(|| service(service::Type::VolumeAccessibilityConstraints)),
            Some(Type::VolumeExpansion(online)),
        ];
        let capabilities = offered.into_iter().flatten().map(|kind| PluginCapability { r#type: Some(kind) }).collect();
        Call::new("GetPluginCapabilities").run(async { Ok(GetPluginCapabilitiesResponse { capabilities }) }).await
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Answer<ProbeResponse> {
        let work = async {
            let health = self.backend.check_health();
            let ready = match &self.nomad {
                Some(probes) => probes.answer(health).await?,
                None => health.await.map(|()| true)?,
            };
            Ok(ProbeResponse { ready: Some(ready) })
        };
        Call::new("Probe").run(work).await
    }
}
