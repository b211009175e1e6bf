//! The driver as a process and a gRPC server: its settings, socket, limits, log and end.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use http::uri::PathAndQuery;
use prost::Message;
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use crate::harness::proto::*;
use crate::harness::{Volume, *};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_CALLS_IN_FLIGHT: usize = 256;
const NOBODY: u32 = 65534;

/// What a client sends first: the preface and an empty SETTINGS frame.
const HTTP2_GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

/// Runs a driver that must not start, and checks that it says each of `fragments`.
#[track_caller]
fn assert_refuses_to_start(driver: DriverBuilder, fragments: &[&str]) -> Result<()> {
    let (status, output) = driver.run_to_exit()?;
    assert!(status.code().is_some_and(|code| code != 0) && !output.contains("panicked"), "{status}: {output}");
    assert!(fragments.iter().all(|fragment| output.contains(fragment)), "expected {fragments:?} in: {output}");
    Ok(())
}

#[test]
fn the_version_flag_prints_the_release() -> Result<()> {
    assert_eq!(cmd!(STOWAGE, "--version")?, concat!("stowage ", env!("CARGO_PKG_VERSION")));
    Ok(())
}

#[test]
fn every_spelling_of_an_endpoint_is_served() -> Result<()> {
    sandbox(|sandbox| {
        let absolute = sandbox.path("node-a/run/csi.sock").display().to_string();
        for path in [&absolute, "run/csi.sock", "./run/csi.sock"] {
            for (before, after) in [("unix://", ""), ("unix:", ""), ("", ""), (" UNIX://", " \r\n")] {
                let endpoint = format!("{before}{path}{after}");
                let mut driver = sandbox.driver().endpoint(Some(&endpoint)).start().context(endpoint)?;
                driver.probe()?;
                driver.kill()?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_socket_too_deep_for_an_address_is_served_from_new_folders() -> Result<()> {
    sandbox(|sandbox| {
        let deep = sandbox.path("deep/".repeat(40)).join("csi.sock");
        let shortcut = sandbox.folder("node-a/run")?.join("csi.sock");
        symlink(&deep, shortcut)?;

        sandbox.driver().endpoint(deep.to_str()).start()?.probe()?;
        Ok(())
    })
}

#[test]
fn an_endpoint_that_is_no_unix_socket_is_refused_with_an_example() -> Result<()> {
    sandbox(|sandbox| {
        for (node, endpoint) in [("tcp", "tcp://127.0.0.1:9000"), ("empty", "unix://"), ("folder", "run/")] {
            assert_refuses_to_start(sandbox.node(node).endpoint(Some(endpoint)), &[endpoint, "such as unix:///"])?;
        }
        Ok(())
    })
}

#[test]
fn the_endpoint_can_come_from_either_variable_and_the_flag_wins() -> Result<()> {
    sandbox(|sandbox| {
        for variable in ["CSI_ENDPOINT", "STOWAGE_ENDPOINT"] {
            sandbox.node(variable).endpoint(None).env(variable, "unix://run/csi.sock\n").start()?.probe()?;
        }

        let driver =
            sandbox.driver().env("CSI_ENDPOINT", "other.sock").env("STOWAGE_ENDPOINT", "other.sock").start()?;
        driver.probe()?;
        assert!(!sandbox.path("node-a/other.sock").exists());
        Ok(())
    })
}

#[test]
fn variables_stand_in_for_flags() -> Result<()> {
    sandbox(|sandbox| {
        let pool = sandbox.path("other-pool");
        let driver = sandbox
            .driver()
            .wrapper(["sh", "-c", r#"exec "$0" serve"#])
            .env("STOWAGE_ENDPOINT", "run/csi.sock")
            .env("STOWAGE_BACKEND", "Local")
            .env("STOWAGE_MODE", " ALL\r\n")
            .env("STOWAGE_NODE_ID", "node-z\n")
            .env("STOWAGE_DRIVER_NAME", "other.example.com\r\n")
            .env("STOWAGE_POOL", format!("{}\n", pool.display()))
            .start()?;

        assert_eq!(driver.call(GetPluginInfoRequest {})?.name, "other.example.com");
        assert_eq!(driver.call(NodeGetInfoRequest {})?.node_id, "node-z");
        let volume = driver.create("data", Kind::Directory)?;
        assert!(pool.join("volumes").join(volume.key()).is_dir());
        Ok(())
    })
}

#[test]
fn a_stale_socket_is_replaced_by_one_for_the_owner_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        driver.kill()?;
        fs::set_permissions(driver.socket(), fs::Permissions::from_mode(0o777))?;

        driver.restart()?;

        driver.probe()?;
        assert_eq!(driver.socket().metadata()?.permissions().mode() & 0o777, 0o600);
        Ok(())
    })
}

#[test]
fn a_live_socket_stays_with_its_driver() -> Result<()> {
    sandbox(|sandbox| {
        let first = sandbox.driver().start()?;

        assert_refuses_to_start(sandbox.node("node-b").socket(first.socket()), &["another process", "csi.sock"])?;

        assert_eq!(first.call(NodeGetInfoRequest {})?.node_id, "node-a");
        Ok(())
    })
}

#[test]
fn a_file_in_the_sockets_place_is_kept() -> Result<()> {
    sandbox(|sandbox| {
        let file = sandbox.path("notes");
        fs::write(&file, "kept")?;

        assert_refuses_to_start(sandbox.driver().socket(&file), &["notes", "is not a socket"])?;

        assert_eq!(fs::read_to_string(file)?, "kept");
        Ok(())
    })
}

#[test]
fn grpcio_is_served_with_the_sockets_path_as_authority() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let expected = hex::encode(driver.call(GetPluginInfoRequest {})?.encode_to_vec());
        let script = include_str!("grpcio_client.py");
        let raw = driver.socket().display().to_string();
        let percent_encoded = raw.trim_start_matches('/').replace('/', "%2F");

        // Debian 12's grpcio still sends `localhost` by default, so the other forms are asked for.
        for authority in ["", &raw, &percent_encoded] {
            let answers = cmd!("/usr/bin/python3", "-c", script, raw, authority)?;
            assert_eq!(answers.lines().collect::<Vec<_>>(), [&expected; 3], "authority {authority:?}");
        }
        Ok(())
    })
}

#[test]
fn a_client_that_sends_garbage_loses_only_its_own_connection() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        driver.probe()?;
        let unknown_hpack_index = [HTTP2_GREETING, b"\0\0\x01\x01\x05\0\0\0\x01\xfe"].concat();

        for garbage in [&b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"[..], &unknown_hpack_index] {
            let mut client = UnixStream::connect(driver.socket())?;
            client.write_all(garbage)?;
            client.read_to_end(&mut Vec::new())?;
        }

        driver.probe()?;
        assert!(!driver.log()?.contains("panicked"));
        Ok(())
    })
}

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
fn sigterm_finishes_the_call_in_flight_and_leaves_mounts_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let target = driver.mount(&driver.create("in use", Kind::Ext4)?)?;
        let slow = driver.create("slow", Kind::Ext4)?;
        let mkfs = driver.hold_tool("mkfs.ext4")?;
        let stage = driver.spawn(driver.stage_request(&slow));
        mkfs.wait_until_held()?;

        driver.signal(Signal::TERM)?;
        wait_until("the socket is gone", || Ok(!driver.socket().exists()))?;
        assert!(driver.probe().is_err());
        // Longer than the driver waits for idle clients.
        thread::sleep(Duration::from_secs(2));
        mkfs.release()?;

        stage.wait()?;
        assert!(driver.wait()?.success());
        assert_eq!(mounts_at(&driver.staging(&slow))?.len(), 1);
        assert_eq!(mounts_at(&target)?.len(), 1);
        fs::write(target.join("file"), "still writable")?;
        Ok(())
    })
}

#[test]
fn silent_clients_do_not_keep_the_driver_from_ending() -> Result<()> {
    sandbox(|sandbox| {
        for signal in [Signal::TERM, Signal::INT] {
            let mut driver = sandbox.driver().start()?;
            let _mute = UnixStream::connect(driver.socket())?;
            let mut deaf = UnixStream::connect(driver.socket())?;
            deaf.write_all(HTTP2_GREETING)?;
            driver.probe()?;

            driver.signal(signal)?;

            assert!(driver.wait()?.success());
            assert!(!driver.socket().exists());
        }
        Ok(())
    })
}

fn lines_about<'a>(log: &'a str, method: &str) -> Vec<&'a str> {
    let is_about = |line: &&str| line.replace('"', "").split(' ').any(|field| field == format!("method={method}"));
    log.lines().filter(is_about).collect()
}

#[test]
fn each_call_is_one_log_line_with_its_code() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        driver.probe()?;
        let before = driver.log()?.len();

        driver.create("two\nlines", Kind::Directory)?;
        driver.get(&Volume::with_id("missing", Kind::Directory)).assert_fails(Code::NotFound, "missing");
        driver.delete(&Volume::with_id("two\nlines", Kind::Directory)).assert_fails(Code::InvalidArgument, "");

        let log = &driver.log()?[before..];
        assert_eq!(log.lines().count(), 3, "{log}");
        for (method, code) in
            [("CreateVolume", "Ok"), ("ControllerGetVolume", "NotFound"), ("DeleteVolume", "InvalidArgument")]
        {
            assert!(matches!(lines_about(log, method)[..], [line] if line.contains(&format!("code={code}"))), "{log}");
        }
        Ok(())
    })
}

#[test]
fn secrets_and_mount_flag_values_reach_no_log_and_no_error() -> Result<()> {
    const SECRET: &str = "hunter2";
    sandbox(|sandbox| {
        let driver = sandbox.driver().env("STOWAGE_LOG_LEVEL", "debug").start()?;
        let secrets = || BTreeMap::from([("password".to_owned(), SECRET.to_owned())]);
        let mut errors = Vec::new();

        for kind in [Kind::Directory, Kind::Ext4, Kind::Xfs] {
            let mut new = NewVolume::new(&format!("{kind:?}"), kind);
            new.request.secrets = secrets();
            let volume = driver.create_with(new.clone())?;
            errors.push(driver.create_with(new.clone().size(-1)).assert_fails(Code::InvalidArgument, ""));

            for flag in [format!("password={SECRET}"), format!("noatime,commit={SECRET}")] {
                let volume = volume.clone().mount_flags(&[&flag]);
                let target = driver.target(&volume, "pod");
                let stage = NodeStageVolumeRequest { secrets: secrets(), ..driver.stage_request(&volume) };
                let publish =
                    NodePublishVolumeRequest { secrets: secrets(), ..driver.publish_request(&volume, &target) };
                errors.extend(driver.create_with(new.clone().mount_flags(&[&flag])).err());
                errors.extend(driver.call(stage).err());
                errors.extend(driver.call(publish).err());
                driver.unmount(&volume)?;
            }
            driver.call(CreateSnapshotRequest { secrets: secrets(), ..snapshot_request(&volume.id, &volume) })?;
            driver.call(DeleteVolumeRequest { volume_id: volume.id, secrets: secrets() })?;
        }

        let said = format!("{errors:#?}\n{}", driver.log()?);
        assert!(said.contains("password"), "a refused flag is named: {said}");
        assert!(!said.contains(SECRET), "{said}");
        Ok(())
    })
}

/// A driver that runs as `nobody`, in a folder of its own.
fn unprivileged(sandbox: &Sandbox) -> Result<DriverBuilder> {
    for folder in ["node-a", "node-a/run"] {
        chown(sandbox.folder(folder)?, Some(NOBODY), Some(NOBODY))?;
    }
    // The binary may lie where only root can look, so it is opened first.
    let script =
        format!(r#"exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups /proc/self/fd/3 "$@" 3<"$0""#);
    Ok(sandbox.driver().wrapper(["sh", "-c", &script]))
}

#[test]
fn without_root_the_driver_says_what_it_lacks_and_makes_nothing() -> Result<()> {
    sandbox(|sandbox| {
        assert_refuses_to_start(unprivileged(sandbox)?, &["CAP_SYS_ADMIN", "root"])?;

        assert!(!sandbox.path("node-a/pool").exists());
        Ok(())
    })
}

#[test]
fn a_controller_needs_no_root() -> Result<()> {
    sandbox(|sandbox| {
        let driver = unprivileged(sandbox)?.flags(["--mode", "controller"]).start()?;

        let volume = driver.create("data", Kind::Ext4)?;

        assert_eq!(driver.list()?, [volume.id]);
        Ok(())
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

#[test]
fn a_call_that_reaches_no_handler_is_one_log_line() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().flags(["--mode", "node"]).start()?;

        driver.list().assert_fails(Code::Unimplemented, "");
        driver.unstage(&Volume::with_id(&"x".repeat(2 << 20), Kind::Directory)).expect_err("it is too large");

        let log = driver.log()?;
        for method in ["ListVolumes", "NodeUnstageVolume"] {
            assert!(matches!(lines_about(&log, method)[..], [line] if line.contains("call refused")), "{log}");
        }
        Ok(())
    })
}
