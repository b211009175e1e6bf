//! Real servers for a repository, behind a proxy that can fail or hold any request.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::harness::*;

pub const SECRET: &str = "the-secret-of-the-server";

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    Unavailable,
    /// The server never sees the request.
    LostRequest,
    /// The server carries the request out.
    LostAnswer,
    CutAnswer,
    /// Until the rule says otherwise.
    Hold,
}

/// It is given a request's first line.
type Rule = Box<dyn FnMut(&str) -> Fault + Send>;

pub struct Server {
    pub repository: Repository,
    rule: Arc<Mutex<Rule>>,
    _process: Process,
}

impl Server {
    /// SeaweedFS, with the bucket `bucket`.
    pub fn s3(sandbox: &Sandbox) -> Result<Self> {
        let (keys, folder) = (json!([{ "accessKey": "key", "secretKey": SECRET }]), sandbox.folder("weed")?);
        let users =
            json!({ "identities": [{ "name": "test", "credentials": keys, "actions": ["Read", "Write", "List"] }] });
        fs::write(folder.join("s3.json"), users.to_string())?;
        // Its sockets have fixed names in /tmp, so it gets one of its own, which may hide the program.
        let script = r#"exec 3<"$(command -v weed)"; mount --bind . /tmp; cd /tmp
            exec /proc/self/fd/3 -logtostderr server -ip=127.0.0.1 -dir=. -s3 -s3.config=s3.json \
                -master.peers=none -master.volumeSizeLimitMB=64 -volume.max=20 -volume.minFreeSpace=0"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", script]).current_dir(&folder);
        let mut server = Self::start(sandbox, &mut command, "127.0.0.1:8333".parse()?, "s3:http://{}/bucket/prefix")?;
        cmd!("sh", "-c", "echo s3.bucket.create -name bucket | weed -logtostderr shell -master=127.0.0.1:9333")?;
        server.repository.credentials =
            vec![("AWS_ACCESS_KEY_ID", "key".into()), ("AWS_SECRET_ACCESS_KEY", SECRET.into())];
        Ok(server)
    }

    /// Rclone's REST server, on the sandbox's folder `repository`.
    pub fn rest(sandbox: &Sandbox) -> Result<Self> {
        let (mut command, address) = (Command::new("rclone"), sandbox.free_address());
        command.args(["serve", "restic", "--config=", "--user=user", "--pass", SECRET, "--addr", &address.to_string()]);
        command.arg("--cache-objects=false").arg(sandbox.folder("repository")?);
        let mut server = Self::start(sandbox, &mut command, address, "rest:http://{}/")?;
        server.repository.credentials =
            vec![("RESTIC_REST_USERNAME", "user".into()), ("RESTIC_REST_PASSWORD", SECRET.into())];
        Ok(server)
    }

    fn start(sandbox: &Sandbox, command: &mut Command, address: SocketAddr, form: &str) -> Result<Self> {
        let log = File::create(sandbox.path("server.log"))?;
        let _process = Process::spawn(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))?;
        wait_until("the repository's server listens", || Ok(TcpStream::connect(address).is_ok()))?;
        let proxy = TcpListener::bind(sandbox.free_address())?;
        let repository = Repository::at(sandbox, &form.replace("{}", &proxy.local_addr()?.to_string()))?;
        let rule = Arc::new(Mutex::new(Box::new(|_: &str| Fault::None) as Rule));
        let shared = rule.clone();
        thread::spawn(move || {
            for (client, rule) in proxy.incoming().flatten().map(|client| (client, shared.clone())) {
                thread::spawn(move || relay(client, address, &rule));
            }
        });
        Ok(Self { repository, rule, _process })
    }

    pub fn set_rule(&self, rule: impl FnMut(&str) -> Fault + Send + 'static) {
        *self.rule.lock().expect("no rule has panicked") = Box::new(rule);
    }

    pub fn mend(&self) {
        self.set_rule(|_| Fault::None);
    }

    /// Runs `begin`, and returns once a request that starts with `start` is held. [`Self::mend`] lets it go.
    pub fn hold<T>(&self, start: &'static str, begin: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_held = Arc::new(AtomicBool::new(false));
        let seen = is_held.clone();
        self.set_rule(move |request| {
            seen.fetch_or(request.starts_with(start), SeqCst);
            if request.starts_with(start) { Fault::Hold } else { Fault::None }
        });
        let begun = begin()?;
        wait_until(&format!("the server gets {start}"), || Ok(is_held.load(SeqCst))).map(|()| begun)
    }
}

/// One request for each connection, so that the rule sees each.
fn relay(mut client: TcpStream, server: SocketAddr, rule: &Mutex<Rule>) -> Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let head: Vec<_> = (&mut reader).lines().map_while(|line| line.ok()).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let request = head.first().context("no request")?;
    let fault = loop {
        let fault = rule.lock().expect("no rule has panicked")(request);
        match fault {
            Fault::Hold => thread::sleep(Duration::from_millis(10)),
            Fault::LostRequest => return Ok(()),
            Fault::Unavailable => return Ok(client.write_all(b"HTTP/1.1 503 Busy\r\nConnection: close\r\n\r\n")?),
            fault => break fault,
        }
    };
    let (mut server, mut start) = (TcpStream::connect(server)?, [0; 4096]);
    server.write_all(&[head.join("\r\n").as_bytes(), b"\r\nConnection: close\r\n\r\n", &body].concat())?;
    let length = server.read(&mut start)?;
    match fault {
        Fault::LostAnswer => {}
        Fault::CutAnswer => client.write_all(&start[..length - 3])?,
        _ => drop(std::io::copy(&mut start[..length].chain(server), &mut client)?),
    }
    Ok(())
}
