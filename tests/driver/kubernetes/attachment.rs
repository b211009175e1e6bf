//! The attacher's job. No backend attaches volumes, so a stand-in answers the CSI calls; the API server is real.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use kube::config::Kubeconfig;
use serde_json::{Value, json};
use stowage::proto::controller_service_capability::{Rpc, Type, rpc};
use stowage::proto::*;
use stowage::sidecars;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::harness::{ApiServer, Capability, Kind, Mode, Reply, Result, block_on, sandbox};

const DRIVER: &str = "disks.example.com";
const FINALIZER: &str = "external-attacher/disks-example-com";

const OBJECTS: &str = "
apiVersion: v1
kind: Secret
metadata: {name: cloud}
stringData: {token: hush-hush}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  mountOptions: [noatime]
  csi:
    driver: disks.example.com
    volumeHandle: disk-7
    fsType: xfs
    readOnly: true
    volumeAttributes: {tier: fast}
    controllerPublishSecretRef: {namespace: default, name: cloud}
";

const CSI_NODE: &str = "
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: worker}
spec:
  drivers: [{name: disks.example.com, nodeID: server-42}]
";

#[derive(Default)]
struct Calls {
    refuses: bool,
    attached: Vec<ControllerPublishVolumeRequest>,
    detached: Vec<ControllerUnpublishVolumeRequest>,
}

#[derive(Clone, Default)]
struct StandIn(Arc<Mutex<Calls>>);

impl StandIn {
    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.0.lock().expect("no call has panicked")
    }

    fn accept(&self) -> Reply<MutexGuard<'_, Calls>> {
        Some(self.calls()).filter(|calls| !calls.refuses).ok_or_else(|| Status::unavailable("the server is locked"))
    }

    async fn answer(self, request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let method = request.uri().path().rsplit('/').next().unwrap_or_default().to_owned();
        Ok(match method.as_str() {
            "GetPluginCapabilities" => unary(request, |()| Ok(GetPluginCapabilitiesResponse::default())).await,
            "ControllerGetCapabilities" => {
                let attach = Type::Rpc(Rpc { r#type: rpc::Type::PublishUnpublishVolume.into() });
                let capability = ControllerServiceCapability { r#type: Some(attach) };
                unary(request, |()| Ok(ControllerGetCapabilitiesResponse { capabilities: vec![capability] })).await
            }
            "ControllerPublishVolume" => {
                let attach = |call| {
                    self.accept()?.attached.push(call);
                    Ok(ControllerPublishVolumeResponse { publish_context: [("lun".into(), "3".into())].into() })
                };
                unary(request, attach).await
            }
            "ControllerUnpublishVolume" => {
                unary(request, |call| self.accept().map(|mut calls| calls.detached.push(call))).await
            }
            _ => Status::unimplemented(method).into_http(),
        })
    }

    /// Serves at `address`, and runs the sidecars' jobs as its client until the test ends.
    async fn start(self, address: SocketAddr, api: &ApiServer) -> Result<()> {
        let service = service_fn(move |request| self.clone().answer(request));
        tokio::spawn(Server::builder().serve_with_incoming(service, TcpIncoming::bind(address)?));
        let csi = Endpoint::from_shared(format!("http://{address}"))?.connect_lazy();
        let config = Kubeconfig::read_from(api.kubeconfig())?;
        let client = kube::Config::from_custom_kubeconfig(config, &Default::default()).await?.try_into()?;
        let settings = sidecars::Settings { driver: DRIVER.into(), namespace: "default".into(), identity: "a".into() };
        tokio::spawn(async { sidecars::run(client, csi, settings, pending()).await.expect("the jobs start") });
        Ok(())
    }
}

async fn unary<In, Out>(request: http::Request<Body>, handle: impl Fn(In) -> Reply<Out>) -> http::Response<Body>
where
    In: prost::Message + Default + 'static,
    Out: prost::Message + 'static,
{
    let service = service_fn(|call: Request<In>| std::future::ready(handle(call.into_inner()).map(Response::new)));
    Grpc::new(ProstCodec::default()).unary(service, request).await
}

fn attach(api: &ApiServer, name: &str, attacher: &str) -> Result<()> {
    api.apply(json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": { "name": name },
        "spec": { "attacher": attacher, "nodeName": "worker", "source": { "persistentVolumeName": "disk" } },
    }))
}

fn wait_for_error(api: &ApiServer, field: &str, fragment: &str) -> Result<Value> {
    api.wait_for("volumeattachment/ours", &format!("has an {field} about {fragment}"), |found| {
        found["status"][field]["message"].as_str().is_some_and(|message| message.contains(fragment))
    })
}

#[test]
fn a_volume_is_attached_and_is_detached_even_after_its_node_is_gone() -> Result<()> {
    sandbox(|sandbox| {
        let api = ApiServer::start(sandbox)?;
        let driver = StandIn::default();
        block_on(driver.clone().start(sandbox.free_address(), &api))?;
        api.apply(OBJECTS)?;
        attach(&api, "theirs", "other.example.com")?;
        attach(&api, "ours", DRIVER)?;

        wait_for_error(&api, "attachError", "worker")?;
        driver.calls().refuses = true;
        api.apply(CSI_NODE)?;
        // The finalizer comes before the call, since a failed call may have attached the volume all the same.
        assert_eq!(wait_for_error(&api, "attachError", "locked")?["metadata"]["finalizers"], json!([FINALIZER]));
        api.wait_for_event("ours", "FailedAttachVolume")?;
        driver.calls().refuses = false;

        let found =
            api.wait_for("volumeattachment/ours", "is attached", |found| found["status"]["attached"] == true)?;
        assert_eq!(found["status"], json!({ "attached": true, "attachmentMetadata": { "lun": "3" } }));
        let request = ControllerPublishVolumeRequest {
            volume_id: "disk-7".into(),
            node_id: "server-42".into(),
            volume_capability: Some(Kind::Xfs.capability().mode(Mode::SingleNodeWriter).mount_flags(&["noatime"])),
            // The driver does not advertise PUBLISH_READONLY.
            readonly: false,
            secrets: [("token".into(), "hush-hush".into())].into(),
            volume_context: [("tier".into(), "fast".into())].into(),
        };
        assert_eq!(driver.calls().attached.last(), Some(&request));
        let theirs = api.get("volumeattachment/theirs")?;
        assert_eq!(
            (&theirs["status"], &theirs["metadata"]["finalizers"]),
            (&json!({ "attached": false }), &Value::Null)
        );
        api.delete("volumeattachment/theirs")?;

        driver.calls().refuses = true;
        for object in ["pv/disk", "csinode/worker", "volumeattachment/ours"] {
            api.delete(object)?;
        }
        assert_eq!(wait_for_error(&api, "detachError", "locked")?["status"]["attached"], true);
        assert_eq!(api.get("pv/disk")?["metadata"]["finalizers"], json!([FINALIZER]));
        driver.calls().refuses = false;

        api.wait_until_gone("volumeattachment/ours")?;
        api.wait_until_gone("pv/disk")?;
        let ControllerPublishVolumeRequest { volume_id, node_id, secrets, .. } = request;
        assert_eq!(
            driver.calls().detached.last(),
            Some(&ControllerUnpublishVolumeRequest { volume_id, node_id, secrets })
        );
        Ok(())
    })
}
