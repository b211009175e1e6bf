//! The attacher's job, in the real binary and against a real API server. A stand-in answers its CSI calls, so that the
//! test can read each request whole, and refuse it.

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::harness::proto::controller_service_capability::{Rpc, Type, rpc};
use crate::harness::proto::*;
use crate::harness::{ApiServer, Capability, Driver, Kind, Mode, Reply, Result, Sandbox, block_on, sandbox};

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

    /// Starts a controller whose jobs call this stand-in.
    ///
    /// The jobs find the driver by the path of its socket. With `hcloud`, the binary listens there, calls Hetzner's API
    /// to check its token, and starts the jobs even if it gets no answer. The sockets are exchanged during that call.
    fn start_controller(self, sandbox: &Sandbox, api: &ApiServer) -> Result<Driver> {
        let [endpoint, stand_in, displaced] = ["csi.sock", "stand-in.sock", "real.sock"].map(|name| sandbox.path(name));
        let incoming = UnixListenerStream::new(block_on(async { UnixListener::bind(&stand_in) })?);
        let service = service_fn(move |request| self.clone().answer(request));
        thread::spawn(|| block_on(Server::builder().serve_with_incoming(service, incoming)));

        let cloud = TcpListener::bind(sandbox.free_address())?;
        let url = format!("http://{}", cloud.local_addr()?);
        let controller = sandbox
            .node("controller")
            .socket(&displaced)
            .endpoint(Some(&format!("unix://{}", endpoint.display())))
            .flags(["--backend=hcloud", "--mode=controller", "--kubernetes", "--driver-name", DRIVER])
            .env("KUBECONFIG", api.kubeconfig())
            .env("HCLOUD_TOKEN", "unused")
            .env("HCLOUD_ENDPOINT", &url)
            .env("STOWAGE_HCLOUD_METADATA_URL", &url);
        thread::spawn(move || {
            let _token_check = cloud.accept().expect("the controller checks its token");
            fs::rename(&endpoint, displaced).expect("the controller listens");
            fs::rename(stand_in, endpoint).expect("the stand-in listens");
        });
        controller.start()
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
        let _controller = driver.clone().start_controller(sandbox, &api)?;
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
