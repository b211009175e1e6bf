//! How a real server treats callers that behave like no release of stowage.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::sign::CertifiedKey;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;

use super::authority::{Signer, Trust};
use super::keyring::PeerKey;
use super::link::{Credentials, Link};
use super::proto::Question;
use super::protocol::{Message, Offer, VERSION};
use super::server::{Host, serve};
use super::stream::Offered;
use super::{Keyring, Responder, tls};
use crate::backend::local;
use crate::host::Namespace;
use crate::volume::{ContentSource, NodeLabel};

fn keyring(secret: &str) -> Arc<Keyring> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, secret).unwrap();
    Keyring::load(file.path().into()).unwrap().into()
}

/// A greeting needs no pool, so this node has none that can be opened.
async fn server(trust: Trust) -> (SocketAddr, Arc<Keyring>) {
    let (keyring, node) = (keyring("the secret of the cluster"), NodeLabel::parse("a").unwrap());
    let pool = local::pool("/dev/null/pool".into(), node, Namespace::default());
    let (node, responder) =
        (pool.node().clone(), Some(Responder::new(crate::pool::Pools::alone(pool), keyring.clone()).into()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(serve(
        listener,
        keyring.clone(),
        Host { driver: "driver".into(), node, responder },
        trust,
        Default::default(),
        std::future::pending(),
    ));
    (address, keyring)
}

#[tokio::test]
async fn a_question_of_a_later_version_is_refused_with_both_versions() {
    let (address, keyring) = server(Trust::AllPeers).await;
    let link = Link::new(address, "driver".into(), Credentials { keyring, signer: None });
    let hello = |version| Question { version, ..link.question(None, br#""hello""#.into()) };

    assert_eq!(link.exchange(hello(VERSION)).await.unwrap().outcome, br#"{"Ok":null}"#);
    let refusal = link.exchange(hello(VERSION + 1)).await.unwrap_err();
    assert_eq!(refusal, format!("it speaks peer protocol {VERSION} and not {}; upgrade it", VERSION + 1));
}

#[tokio::test]
async fn a_controllers_signature_is_good_only_on_its_own_connection() {
    let signer = Arc::new(Signer(Arc::into_inner(keyring("the secret of the controller")).unwrap()));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, signer.public_keys()).unwrap();
    let (address, keyring) = server(Trust::KeysIn(file.path().into(), Default::default())).await;
    let link = |signer| Link::new(address, "driver".into(), Credentials { keyring: keyring.clone(), signer });
    let (controller, node) = (link(Some(signer)), link(None));
    let question = controller.question(None, br#""jobs""#.into());
    let signed = controller.signed(question.clone(), &controller.connect_for_transfer().await.unwrap());

    assert_eq!(controller.exchange(question).await.unwrap().outcome, br#"{"Ok":[]}"#);
    let repeated = String::from_utf8(node.exchange(signed).await.unwrap().outcome).unwrap();
    assert!(repeated.contains("has another key"), "{repeated}");
}

#[tokio::test]
async fn a_node_pod_with_no_key_file_offers_no_contents() {
    let (address, keyring) = server(Trust::Unset).await;
    let link = Link::new(address, "driver".into(), Credentials { keyring, signer: None });
    let offer = Offer(Offered::Copy(ContentSource::Volume("any".parse().unwrap())));

    assert_eq!(link.ask(None, &Message::Jobs).await.unwrap().get(), "[]");
    let refusal = link.ask(None, &offer.into()).await.unwrap_err().to_string();
    assert!(refusal.contains("--controller-key-file"), "{refusal}");
}

#[tokio::test]
async fn the_public_key_without_the_secret_opens_no_connection() {
    let (address, keys) = server(Trust::AllPeers).await;
    let is_admitted = async |key: &PeerKey| {
        let socket = TcpStream::connect(address).await.unwrap();
        let connecting =
            TlsConnector::from(tls::client(key).unwrap()).connect(key.name.clone().try_into().unwrap(), socket);
        // In TLS 1.3 the client finishes first. A server that accepts it goes on to send its HTTP/2 settings.
        connecting.await.unwrap().read_u8().await.is_ok()
    };
    let (real, other) = (keys.keys().remove(0), keyring("some other long secret").keys().remove(0));
    let pair = CertifiedKey::new(real.pair.cert.clone(), other.pair.key.clone()).into();

    assert!(is_admitted(&real).await);
    assert!(!is_admitted(&PeerKey { pair, ..real }).await);
}
