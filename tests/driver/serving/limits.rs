//! How large a call may be, how many may run, and how long one may take to arrive.

use http::uri::PathAndQuery;
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::lines_about;
use crate::harness::proto::*;
use crate::harness::*;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_CALLS_IN_FLIGHT: usize = 256;

#[test]
fn a_message_at_the_size_limit_is_served_and_one_byte_more_is_refused() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let request_of = |bytes: usize| {
            let mut request = NewVolume::new("data", Kind::Directory).request;
            request.secrets.insert("filler".into(), "x".repeat(bytes));
            let overhead = request.encoded_len() - bytes;
            request.secrets.insert("filler".into(), "x".repeat(bytes - overhead));
            assert_eq!(request.encoded_len(), bytes);
            request
        };

        driver.call(request_of(MAX_MESSAGE_BYTES + 1)).assert_fails(Code::OutOfRange, &MAX_MESSAGE_BYTES.to_string());
        assert!(driver.list()?.is_empty());

        driver.call(request_of(MAX_MESSAGE_BYTES))?;
        Ok(())
    })
}

/// A `NodeGetInfo` call that stays in flight because its message is held back.
struct OpenCall {
    message: mpsc::Sender<NodeGetInfoRequest>,
    reply: JoinHandle<Reply<NodeGetInfoResponse>>,
}

impl OpenCall {
    fn start(client: &Client) -> Self {
        let (message, body) = mpsc::channel(1);
        let mut grpc = Grpc::new(client.channel());
        let call = async move {
            grpc.ready().await.map_err(|error| tonic::Status::from_error(error.into()))?;
            let path = PathAndQuery::from_static("/csi.v1.Node/NodeGetInfo");
            let request = tonic::Request::new(ReceiverStream::new(body));
            Ok(grpc.client_streaming(request, path, ProstCodec::default()).await?.into_inner())
        };
        block_on(async { Self { message, reply: tokio::spawn(call) } })
    }

    fn finish(self) -> Reply<NodeGetInfoResponse> {
        // A call that was refused no longer takes a message.
        let _ = self.message.try_send(NodeGetInfoRequest {});
        drop(self.message);
        block_on(self.reply).expect("the call's task does not panic")
    }
}

/// Opens more calls than the limit allows, on one connection, and returns those that were let in.
fn saturate(client: &Client) -> Result<Vec<OpenCall>> {
    const EXCESS: usize = 20;
    let calls: Vec<_> = (0..MAX_CALLS_IN_FLIGHT + EXCESS).map(|_| OpenCall::start(client)).collect();
    wait_until("the excess is refused", || Ok(calls.iter().filter(|call| call.reply.is_finished()).count() >= EXCESS))?;
    let (refused, admitted): (Vec<_>, Vec<_>) = calls.into_iter().partition(|call| call.reply.is_finished());
    assert_eq!(admitted.len(), MAX_CALLS_IN_FLIGHT);
    for call in refused {
        call.finish().assert_fails(Code::ResourceExhausted, "256 calls");
    }
    Ok(admitted)
}

#[test]
fn calls_past_the_limit_are_refused_while_probes_and_earlier_calls_go_on() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let admitted = saturate(&driver)?;

        let other_connection = Client::new(driver.socket(), driver.kubelet());
        other_connection.create("data", Kind::Directory).assert_fails(Code::ResourceExhausted, "256 calls");
        assert_eq!(lines_about(&driver.log()?, "CreateVolume").len(), 1);
        other_connection.probe()?;
        for flood in (0..2000).map(|_| driver.spawn(NodeGetInfoRequest {})).collect::<Vec<_>>() {
            flood.wait().assert_fails(Code::ResourceExhausted, "256 calls");
        }

        for call in admitted {
            assert_eq!(call.finish()?.node_id, "node-a");
        }
        assert!(driver.list()?.is_empty());
        Ok(())
    })
}

#[test]
fn callers_that_hang_up_give_their_places_back() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let admitted = saturate(&driver)?;

        admitted.iter().for_each(|call| call.reply.abort());

        wait_until("there is room again", || Ok(driver.list().is_ok()))
    })
}

#[test]
fn a_request_that_never_arrives_is_ended_and_logged() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let _half_sent = OpenCall::start(&driver);

        wait_until("the call is ended", || Ok(driver.log()?.contains("did not arrive")))?;

        let log = driver.log()?;
        assert!(matches!(lines_about(&log, "NodeGetInfo")[..], [line] if line.contains("DeadlineExceeded")), "{log}");
        assert!(driver.terminate()?.success());
        Ok(())
    })
}
