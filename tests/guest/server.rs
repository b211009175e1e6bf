//! The machine as a Hetzner server: a node service with no API, and the volumes that are attached to it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::proto::NodePublishVolumeRequest;
use crate::harness::{Driver, DriverBuilder, GIB, Kind, Reply, Result, Sandbox, Volume, sandbox};
use crate::machine::ScsiDisk;

const LINKS: &str = "/dev/disk/by-id";
pub const SIZE: i64 = GIB;

pub fn on_server(body: impl FnOnce(&mut Driver, &Sandbox) -> Result<()>) -> Result<()> {
    sandbox(|sandbox| body(&mut settings(sandbox, sandbox.free_address()).flags(["--mode", "node"]).start()?, sandbox))
}

fn settings(sandbox: &Sandbox, api: SocketAddr) -> DriverBuilder {
    sandbox
        .driver()
        .flags(["--backend", "hcloud", "--log-level", "trace"])
        .env("HCLOUD_SERVER_ID", "1")
        .env("HCLOUD_VOLUME_DEFAULT_LOCATION", "fsn1")
        .env("HCLOUD_ENDPOINT", format!("http://{api}"))
        .env("STOWAGE_HCLOUD_METADATA_URL", format!("http://{}", sandbox.free_address()))
}

/// The guest cannot run the stand-in. This API answers every request with the one volume, attached to this server.
pub fn with_controller(sandbox: &Sandbox, attached: &CloudVolume) -> Result<DriverBuilder> {
    let (id, address) = (attached.volume.id.parse::<u64>()?, sandbox.free_address());
    let volume =
        json!({"id": id, "name": "data", "size": 1, "location": {"name": "fsn1"}, "server": 1, "status": "available"});
    let (body, listener) = (json!({"volume": volume, "volumes": [volume]}).to_string(), TcpListener::bind(address)?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let _ =
                write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        }
    });
    Ok(settings(sandbox, address).env("HCLOUD_TOKEN", "t".repeat(64)))
}

pub struct CloudVolume {
    pub disk: ScsiDisk,
    pub volume: Volume,
    pub passphrase: Option<String>,
}

impl CloudVolume {
    pub fn detached(kind: Kind) -> Result<Self> {
        ScsiDisk::new(SIZE).map(|disk| Self::on(disk, kind))
    }

    fn on(disk: ScsiDisk, kind: Kind) -> Self {
        Self { volume: Volume::with_id(&disk.serial, kind), disk, passphrase: None }
    }

    pub fn attached(kind: Kind) -> Result<Self> {
        Self::small(kind, SIZE)
    }

    /// Attached.
    pub fn small(kind: Kind, bytes: i64) -> Result<Self> {
        let volume = Self::on(ScsiDisk::new(bytes)?, kind);
        volume.attach()?;
        Ok(volume)
    }

    pub fn with_passphrase(self, passphrase: &str) -> Self {
        Self { passphrase: Some(passphrase.into()), ..self }
    }

    pub fn attach(&self) -> Result<()> {
        self.link_to(&self.disk.attach()?)
    }

    pub fn detach(&self) -> Result<()> {
        self.disk.detach()?;
        Ok(fs::remove_file(self.link())?)
    }

    /// The name of its link, and of its LUKS mapping.
    pub fn name(&self) -> String {
        format!("scsi-0HC_Volume_{}", self.volume.id)
    }

    pub fn link(&self) -> PathBuf {
        Path::new(LINKS).join(self.name())
    }

    /// What udev would do.
    pub fn link_to(&self, device: &Path) -> Result<()> {
        fs::create_dir_all(LINKS)?;
        Ok(symlink(device, self.link())?)
    }

    pub fn request(&self, driver: &Driver, pod: &str) -> NodePublishVolumeRequest {
        let secrets = self.passphrase.iter().map(|passphrase| ("encryption-passphrase".into(), passphrase.clone()));
        NodePublishVolumeRequest {
            staging_target_path: String::new(),
            publish_context: [
                ("devicePath".into(), self.link().display().to_string()),
                ("stowage.csi/never-attached".into(), "true".into()),
            ]
            .into(),
            secrets: secrets.collect(),
            ..driver.publish_request(&self.volume, &driver.target(&self.volume, pod))
        }
    }

    /// Returns the target path.
    pub fn publish(&self, driver: &Driver, pod: &str) -> Reply<PathBuf> {
        driver.call(self.request(driver, pod)).map(|_| driver.target(&self.volume, pod))
    }

    pub fn publish_read_only(&self, driver: &Driver, pod: &str) -> Reply<PathBuf> {
        let request = NodePublishVolumeRequest { readonly: true, ..self.request(driver, pod) };
        driver.call(request).map(|_| driver.target(&self.volume, pod))
    }

    pub fn unpublish(&self, driver: &Driver, pod: &str) -> Reply<()> {
        driver.unpublish(&self.volume, &driver.target(&self.volume, pod))
    }

    /// Leaves it unpublished, holding `label`.
    pub fn fill(&self, driver: &Driver, label: &str) -> Result<()> {
        crate::harness::write_payload(&self.publish(driver, "writer")?, label)?;
        Ok(self.unpublish(driver, "writer")?)
    }
}

/// Whether any block device has a file in sysfs with this content.
pub fn any_device_has(attribute: &str, wanted: impl Fn(&str) -> bool) -> Result<bool> {
    let mut devices = fs::read_dir("/sys/block")?.flatten();
    Ok(devices.any(|device| fs::read_to_string(device.path().join(attribute)).is_ok_and(|text| wanted(text.trim()))))
}
