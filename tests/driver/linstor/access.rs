//! Reaching the controller: several addresses, TLS and credentials.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use super::cluster::*;
use crate::harness::*;

const SECRET: &str = "sandboxOnlySecretThatNoLogMayHold";

/// Makes a certificate for the loopback address and its key, and gives their files. With no issuer it is an authority.
fn certify(sandbox: &Sandbox, name: &str, issuer: Option<&[PathBuf; 2]>) -> Result<[PathBuf; 2]> {
    let [certificate, key] = ["crt", "key"].map(|ending| sandbox.path(format!("{name}.{ending}")));
    let mut command = Command::new("openssl");
    command.args("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
    command.args(["-subj", &format!("/CN={name}"), "-out"]).arg(&certificate).arg("-keyout").arg(&key);
    if let Some([certificate, key]) = issuer {
        command.arg("-CA").arg(certificate).arg("-CAkey").arg(key);
        command.args(["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]);
    }
    run(&mut command).map(|_| [certificate, key])
}

fn talkative(cluster: &Cluster) -> DriverBuilder {
    cluster.process("n1", r#""$0" serve --backend linstor --node-id n1 --log-level trace"#)
}

#[test]
fn the_controller_that_answers_is_found_among_several() -> Result<()> {
    in_cluster(|cluster| {
        let live = cluster.url.replace("http://", "linstor://");
        let list = format!(" {}, {live},{}\r\n", cluster.sandbox.free_address(), cluster.url);
        let driver = ready(cluster.settings("n1").env("LS_CONTROLLERS", list))?;

        driver.create_with(wish("data", Kind::Block))?;
        cluster.inject("GET .*", json!({"status": 503}))?;

        assert_eq!(driver.list()?, ["data"]);
        Ok(())
    })
}

#[test]
fn a_driver_starts_without_a_controller_and_says_which_it_tried() -> Result<()> {
    in_cluster(|cluster| {
        let dead = cluster.sandbox.free_address().to_string();
        let driver = ready(talkative(cluster).env("LS_CONTROLLERS", format!("http://admin:{SECRET}@{dead}")))?;

        let failure = driver.list().assert_fails(Code::Unavailable, &dead);

        driver.probe()?;
        assert!(!failure.message().contains(SECRET) && !driver.log()?.contains(SECRET));
        Ok(())
    })
}

#[test]
fn tls_needs_the_right_authority_and_a_client_certificate() -> Result<()> {
    sandbox(|sandbox| {
        let (own, [strange, _]) = (certify(sandbox, "own", None)?, certify(sandbox, "strange", None)?);
        let (root, server, key_file) = (own[0].clone(), sandbox.path("server.pem"), sandbox.path("crlf.key"));
        let issue =
            |name| certify(sandbox, name, Some(&own))?.iter().map(|file| Ok(fs::read_to_string(file)?)).collect();
        let (client, served): (Result<Vec<_>>, Result<Vec<_>>) = (issue("client"), issue("server"));
        let client = client?;
        let (certificate, key) = (&client[0], &client[1]);
        fs::write(&server, served?.concat())?;
        fs::write(&key_file, key.replace('\n', "\r\n"))?;
        let cluster =
            Cluster::start_with(sandbox, &["--tls".as_ref(), server.as_ref(), "--client-ca".as_ref(), root.as_ref()])?;
        // The variables alone make it https.
        let anonymous = talkative(&cluster).env("LS_CONTROLLERS", cluster.secure_url.replace("https://", ""));
        let known = anonymous.clone().env("LS_USER_CERTIFICATE", certificate).env("LS_USER_KEY_FILE", key_file);
        let list = |settings| {
            let mut driver = ready(settings)?;
            let outcome = driver.list();
            ensure!(!driver.log()?.contains(key.lines().nth(1).context("no key")?), "the key is in the log");
            driver.terminate().map(|_| outcome)
        };

        list(known.clone().env("LS_ROOT_CA_FILE", &root))??;
        list(known.env("LS_ROOT_CA", fs::read_to_string(strange)?))?.assert_fails(Code::Unavailable, "certificate");
        list(anonymous.env("LS_ROOT_CA_FILE", &root))?.assert_fails(Code::Unavailable, "LS_CONTROLLERS");
        Ok(())
    })
}

#[test]
fn a_password_is_sent_and_never_logged() -> Result<()> {
    sandbox(|sandbox| {
        let cluster = Cluster::start_with(sandbox, &["--basic", &format!("admin:{SECRET}")].map(OsStr::new))?;
        let with = |password| ready(talkative(&cluster).env("LS_USERNAME", "admin").env("LS_PASSWORD", password));

        let mut wrong = with(format!("{SECRET}-wrong"))?;
        let failure = wrong.list().assert_fails(Code::FailedPrecondition, "LS_PASSWORD");
        assert!(wrong.probe().is_err());
        wrong.terminate()?;
        let driver = with(format!("{SECRET}\n"))?;
        driver.filled(wish("data", Kind::Ext4))?;

        // The second is the start of the header's value.
        for secret in [SECRET, "YWRtaW46c2FuZGJveE9ubHlT"] {
            assert!(!driver.log()?.contains(secret) && !failure.message().contains(secret));
        }
        Ok(())
    })
}

#[test]
fn a_token_is_read_again_when_its_file_changes_and_never_logged() -> Result<()> {
    sandbox(|sandbox| {
        let cluster = Cluster::start_with(sandbox, &["--bearer", SECRET].map(OsStr::new))?;
        let file = sandbox.path("token");
        fs::write(&file, format!("{SECRET}-expired"))?;
        let driver = ready(talkative(&cluster).env("LS_BEARER_TOKEN_FILE", &file))?;
        driver.list().assert_fails(Code::FailedPrecondition, "token");

        fs::write(&file, format!("{SECRET}\r\n"))?;

        driver.create_with(wish("data", Kind::Block))?;
        assert!(!driver.log()?.contains(SECRET));
        Ok(())
    })
}
