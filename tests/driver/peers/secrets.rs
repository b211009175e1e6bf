//! Who is let in, what can be read on the wire, and changing the secret.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use super::cluster::*;
use crate::harness::*;

const NEW_SECRET: &str = "the second secret of the cluster";

#[test]
fn a_caller_with_another_secret_or_none_can_do_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = three(sandbox)?;
        let volume = nodes[0].create_with(on("node-b", "data"))?;
        let stranger = controller(sandbox)?;
        replace(&secret_file(sandbox, "controller"), NEW_SECRET)?;
        let stranger = stranger.start()?;

        stranger.delete(&volume).assert_fails(Code::Unavailable, "another peer secret");
        stranger.list().assert_fails(Code::Unavailable, "another peer secret");
        stranger.create_with(anywhere("more")).assert_fails(Code::Unavailable, "another peer secret");

        let mut plain = TcpStream::connect(ADDRESSES[1])?;
        plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")?;
        let mut reply = Vec::new();
        plain.read_to_end(&mut reply)?;
        const TLS_ALERT: u8 = 21;
        assert!(matches!(reply.first(), None | Some(&TLS_ALERT)), "{reply:?}");
        assert_eq!(stored(&nodes)?, 1);
        Ok(())
    })
}

#[test]
fn a_secret_that_is_short_missing_or_in_utf16_is_refused_at_start() -> Result<()> {
    sandbox(|sandbox| {
        let (status, log) = sandbox.node("none").flags(["--peer-listen", ADDRESSES[0]]).run_to_exit()?;
        assert!(!status.success() && log.contains("--peer-secret-file"), "{log}");
        for (index, secret) in ["hunter2", " \r\n", &format!("{SECRET}\nhunter2")].into_iter().enumerate() {
            let settings = node(sandbox, index)?;
            replace(&secret_file(sandbox, NODES[index]), secret)?;
            let (status, log) = settings.run_to_exit()?;
            assert!(!status.success() && log.contains("too short") && !log.contains("hunter2"), "{log}");
        }
        for mark in ["\u{feff}", ""] {
            let (settings, text) = (node(sandbox, 0)?, format!("{mark}{SECRET}\r\n"));
            let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            std::fs::write(secret_file(sandbox, NODES[0]), utf16)?;
            let (status, log) = settings.run_to_exit()?;
            assert!(!status.success() && log.contains("is not UTF-8"), "{log}");
        }
        Ok(())
    })
}

#[test]
fn the_secret_is_rotated_under_load_with_no_failed_call() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = three(sandbox)?;
        let (rounds, done) = (AtomicUsize::new(0), AtomicBool::new(false));
        let clients = nodes.each_ref().map(Driver::client);
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                while !done.load(SeqCst) {
                    for client in &clients {
                        let volume = client.create_with(anywhere("data"))?;
                        ensure!(client.list()? == [volume.id.as_str()]);
                        client.delete(&volume)?;
                    }
                    rounds.fetch_add(1, SeqCst);
                }
                Ok(())
            });
            let rotated = [&format!("{SECRET}\r\n{NEW_SECRET}\r\n"), NEW_SECRET].into_iter().try_for_each(|secrets| {
                NODES.into_iter().try_for_each(|node| {
                    replace(&secret_file(sandbox, node), secrets)?;
                    let enough = rounds.load(SeqCst) + 2;
                    wait_until("every node has been asked", || Ok(rounds.load(SeqCst) >= enough || load.is_finished()))
                })
            });
            done.store(true, SeqCst);
            load.join().expect("the load does not panic").and(rotated)
        })?;

        controller(sandbox)?.start()?.list().assert_fails(Code::Unavailable, "another peer secret");
        for node in &nodes {
            assert!(!node.log()?.contains("secret of the cluster"));
        }
        Ok(())
    })
}

#[test]
fn removing_a_secret_cuts_off_open_connections_and_a_broken_file_does_not() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, _c] = three(sandbox)?;
        let volume = a.create_with(on("node-b", "data"))?;
        replace(&secret_file(sandbox, "node-b"), "")?;
        a.get(&volume)?;

        replace(&secret_file(sandbox, "node-b"), NEW_SECRET)?;
        a.delete(&volume).assert_fails(Code::Unavailable, "another peer secret");
        assert_eq!(stored(&[b])?, 1);
        Ok(())
    })
}

#[test]
fn nothing_on_the_wire_is_readable() -> Result<()> {
    sandbox(|sandbox| {
        let _nodes = three(sandbox)?;
        let relay = sandbox.free_address();
        let wire = record(TcpListener::bind(relay)?, ADDRESSES[0]);
        let controller = bare_controller(sandbox)?.flags(["--peers", &relay.to_string()]).start()?;
        let volume = controller.create_with(anywhere("payroll"))?;

        let bytes: Vec<u8> = wire.try_iter().flatten().collect();
        assert!(bytes.len() > 1000, "only {} bytes were recorded", bytes.len());
        for word in ["payroll", "node-a", "local.stowage.csi", "HTTP/2", volume.key(), SECRET] {
            assert!(!String::from_utf8_lossy(&bytes).contains(word), "{word}");
        }
        Ok(())
    })
}

/// Passes connections on to `node`, and yields what flows either way.
fn record(listener: TcpListener, node: &'static str) -> mpsc::Receiver<Vec<u8>> {
    let (tape, recorded) = mpsc::channel();
    thread::spawn(move || -> Result<()> {
        loop {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(node)?);
            for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
                let (tape, mut buffer) = (tape.clone(), [0; 4096]);
                thread::spawn(move || -> Result<()> {
                    while let length @ 1.. = from.read(&mut buffer)? {
                        tape.send(buffer[..length].to_vec())?;
                        to.write_all(&buffer[..length])?;
                    }
                    Ok(())
                });
            }
        }
    });
    recorded
}

#[test]
fn a_comment_in_the_secret_file_is_no_secret() -> Result<()> {
    sandbox(|sandbox| {
        let comment = "# the stowage peer secret";
        let (holder, stranger) = (node(sandbox, 0)?, node(sandbox, 1)?);
        replace(&secret_file(sandbox, NODES[0]), &format!("{comment}\n{SECRET}"))?;
        replace(&secret_file(sandbox, NODES[1]), &format!("{comment}\n{NEW_SECRET}"))?;
        let (holder, stranger) = (holder.start()?, stranger.start()?);
        let volume = holder.create_with(on(NODES[0], "data"))?;

        stranger.delete(&volume).assert_fails(Code::Unavailable, NODES[0]);

        Ok(holder.get(&volume).map(drop)?)
    })
}
