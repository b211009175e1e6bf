//! Thin logical volumes, through the `lvm` program. It needs neither udev nor dmeventd.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::io::Errno;
use serde::Deserialize;

use super::block_device::{self, attribute};
use super::{BlockDevice, Context, Result, Tool, device_mapper, files, loop_device};

const LVM: Tool = Tool { name: "lvm", package: "lvm2" };

/// An archive would gain a file with every volume, and a container has nowhere to keep one.
const SETTINGS: &str = "activation { udev_sync=0 udev_rules=0 monitoring=0 } backup { backup=0 archive=0 }";
const DEVICE_SETTINGS: &str = r#"obtain_device_list_from_udev=0 external_device_info_source="none" hints="none""#;

const COLUMNS: &str = "lv_name,lv_size,pool_lv,segtype,lv_tags,data_percent,metadata_percent,lv_metadata_size,\
                       chunk_size,zero,vg_extent_size,lv_health_status";

/// An idle volume can be deactivated between its activation and its opening.
const OPEN_ATTEMPTS: usize = 5;

/// `GROUP/NAME`, which is safe as an argument.
#[derive(Clone, Debug, PartialEq)]
pub struct LogicalVolume {
    pub group: String,
    pub name: String,
}

impl FromStr for LogicalVolume {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, &'static str> {
        let is_name = |name: &str| {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+_.-".contains(&byte));
            is_plain && (1..=127).contains(&name.len()) && !name.starts_with(['-', '.'])
        };
        match text.trim().trim_start_matches("/dev/").split_once('/') {
            Some((group, name)) if is_name(group) && is_name(name) => {
                Ok(Self { group: group.into(), name: name.into() })
            }
            _ => Err("write the volume group and the thin pool as `lvs` shows them, such as vg0/thin"),
        }
    }
}

impl fmt::Display for LogicalVolume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.group, self.name)
    }
}

/// One line of `lvs`. A figure that does not apply, or that only an active volume has, is zero.
#[derive(Deserialize)]
pub struct Row {
    #[serde(rename = "lv_name")]
    pub name: String,
    #[serde(rename = "lv_size", deserialize_with = "figure")]
    pub bytes: u64,
    #[serde(rename = "pool_lv")]
    pub thin_pool: String,
    #[serde(rename = "segtype")]
    pub kind: String,
    #[serde(rename = "lv_tags")]
    tags: String,
    #[serde(deserialize_with = "figure")]
    pub data_percent: f64,
    #[serde(deserialize_with = "figure")]
    pub metadata_percent: f64,
    #[serde(rename = "lv_metadata_size", deserialize_with = "figure")]
    pub metadata_bytes: u64,
    #[serde(rename = "chunk_size", deserialize_with = "figure")]
    pub chunk_bytes: u64,
    #[serde(rename = "vg_extent_size", deserialize_with = "figure")]
    pub extent_bytes: u64,
    zero: String,
    /// Empty while all is well.
    #[serde(rename = "lv_health_status")]
    pub health: String,
}

fn figure<'de, D: serde::Deserializer<'de>, T: FromStr<Err: fmt::Display> + Default>(
    deserializer: D,
) -> std::result::Result<T, D::Error> {
    match String::deserialize(deserializer)?.as_str() {
        "" => Ok(T::default()),
        text => text.parse().map_err(serde::de::Error::custom),
    }
}

impl Row {
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.tags.split(',')
    }

    /// Whether a thin pool clears each chunk before it gives it out.
    pub fn zeroes(&self) -> bool {
        self.zero == "zero"
    }
}

pub fn report(group: &str) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Output {
        report: [Section; 1],
    }
    #[derive(Deserialize)]
    struct Section {
        #[serde(alias = "seg")]
        lv: Vec<Row>,
    }
    let options = ["lvs", "--config", &settings()?, "--reportformat=json", "--units=b", "--nosuffix", "-o", COLUMNS];
    let Output { report: [section] } =
        serde_json::from_slice(&LVM.output(&options, group)?).doing(|| "read what lvs printed".into())?;
    Ok(section.lv)
}

/// The host's own filter applies as well.
fn settings() -> Result<String> {
    let names = files::names_in(Path::new("/sys/class/block"))?;
    let accepted = names.iter().filter(|name| may_be_physical(name)).map(|name| format!(r#""a|^/dev/{name}$|","#));
    Ok(format!(r#"{SETTINGS} devices {{ {DEVICE_SETTINGS} filter=[{}"r|.*|"] }}"#, accepted.collect::<String>()))
}

/// LVM reads every device that it may. A volume's can hang with its pool, and its workload could forge a group on it.
/// Opening a DRBD device promotes it.
fn may_be_physical(device: &str) -> bool {
    let disk = block_device::whole_disk(device);
    let is_mapping = attribute(&disk, "dm/name").is_ok_and(|name| name.starts_with("stowage"))
        || attribute(&disk, "dm/uuid").is_ok_and(|uuid| uuid.starts_with("LVM-"));
    // The kernel shows a file that has no name as `#` and a number.
    let is_own =
        |file: PathBuf| file.ends_with("image") || file.starts_with("/dev") || file.to_string_lossy().contains("/#");
    let is_image = disk.starts_with("loop") && loop_device::backing_file(&disk).is_none_or(is_own);
    let is_plain = device.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    is_plain && !is_mapping && !is_image && !disk.starts_with("drbd")
}

/// Changes to one volume. `lvm` is left to finish if stowage is killed, since it may have suspended the whole thin pool.
/// It keeps `lock` open until then.
pub struct Changes<'a> {
    pub volume: &'a LogicalVolume,
    pub lock: &'a File,
}

impl Changes<'_> {
    pub fn create(&self, thin_pool: &LogicalVolume, bytes: u64, tags: &[String]) -> Result<()> {
        self.create_as(&["--thin", &format!("--virtualsize={bytes}b")], tags, thin_pool)
    }

    pub fn snapshot(&self, origin: &LogicalVolume, tags: &[String]) -> Result<()> {
        let outcome = self.create_as(&["--snapshot"], tags, origin);
        origin.remove_device_files();
        outcome
    }

    /// The host does not activate it at boot, so nothing there scans what a workload has written.
    fn create_as(&self, how: &[&str], tags: &[String], subject: &LogicalVolume) -> Result<()> {
        let name = format!("--name={}", self.volume.name);
        let tags = tags.iter().flat_map(|tag| ["--addtag", tag]);
        let options: Vec<_> = how.iter().copied().chain([&name, "--setactivationskip=y"]).chain(tags).collect();
        self.run("lvcreate", &options, subject)
    }

    pub fn extend(&self, bytes: u64) -> Result<()> {
        self.run("lvextend", &[&format!("--size={bytes}b")], self.volume)
    }

    pub fn remove(&self) -> Result<()> {
        self.run("lvremove", &[], self.volume)
    }

    fn run(&self, command: &str, options: &[&str], subject: &LogicalVolume) -> Result<()> {
        let settings = settings()?;
        let outcome = LVM.run_to_end(
            self.lock,
            &[&[command, "--config", &settings, "--yes"], options].concat(),
            subject.to_string(),
        );
        self.volume.remove_device_files();
        outcome
    }
}

impl LogicalVolume {
    /// Device-mapper's name for it.
    pub fn mapping_name(&self) -> String {
        format!("{}-{}", self.group.replace('-', "--"), self.name.replace('-', "--"))
    }

    /// The kernel's name for its device, such as `dm-3`, while it is active.
    pub fn device_name(&self) -> Result<Option<String>> {
        device_mapper::find(&self.mapping_name())
    }

    /// The kernel deactivates it again with its last user, so a kill leaves nothing active.
    pub fn activate(&self) -> Result<BlockDevice> {
        let mut last = Ok(());
        for _ in 0..OPEN_ATTEMPTS {
            if let Some(device) = self.open_if_active()? {
                device_mapper::remove_when_closed(&self.mapping_name())?;
                self.remove_device_files();
                return Ok(device);
            }
            let options = ["lvchange", "--config", &settings()?, "--activate=y", "--ignoreactivationskip"];
            last = LVM.run(&options, self.to_string());
        }
        last.and_then(|()| Err(Errno::NXIO).doing(|| format!("activate {self}")))
    }

    pub fn open_if_active(&self) -> Result<Option<BlockDevice>> {
        device_mapper::open(&self.mapping_name())
    }

    /// Resumes it, and the thin pool under it, if a command that was killed has left either suspended.
    pub fn refresh(&self) -> Result<()> {
        LVM.run(&["lvchange", "--config", &settings()?, "--refresh"], self.to_string())
    }

    /// LVM would remove these at a deactivation of its own. Left behind, they would lead to the next device of that number.
    fn remove_device_files(&self) {
        let _ = fs::remove_file(Path::new("/dev").join(self.to_string()));
        let _ = fs::remove_file(Path::new("/dev/mapper").join(self.mapping_name()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_an_option_or_a_path() {
        assert_eq!(" /dev/vg-0/thin\n".parse::<LogicalVolume>().unwrap().mapping_name(), "vg--0-thin");
        for bad in ["vg", "vg/", "/thin", "-f/thin", "vg/--force", "../thin", "vg/a/b", "vg/a b", "vg/a\"b"] {
            assert!(bad.parse::<LogicalVolume>().is_err(), "{bad}");
        }
    }
}
