//! The socket file, and the clients that connect to it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use prost::Message;

use super::{HTTP2_GREETING, assert_refuses_to_start};
use crate::harness::proto::*;
use crate::harness::*;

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
