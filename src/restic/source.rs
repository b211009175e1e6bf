//! A volume's files, or its device, in the order and the form in which restic stores them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rustic_core::repofile::{Metadata, Node, NodeType};
use rustix::fs::{FileType, Statx, Timespec};
use rustix::io::Errno;

use super::adapter::Watch;
use super::nodes::{self, FILES, IMAGE, MANIFEST, Manifest};
use crate::archive::Nesting;
use crate::host::Context;
use crate::host::tree::{self, Attributes, Entry, Special, Step, Walk};
use crate::volume::{Format, Recipe, Result};

/// A folder comes before its entries, and those come in the order of their names.
pub struct Item {
    /// How many folders it lies in.
    pub depth: usize,
    pub node: Node,
    pub content: Option<Content>,
}

impl Item {
    pub fn is_manifest(&self) -> bool {
        self.depth == 0 && self.node.name == MANIFEST
    }
}

pub struct Source {
    /// The root folder or the image.
    first: Option<Item>,
    files: Option<Files>,
    manifest: Option<Manifest>,
    watch: Arc<Watch>,
}

struct Files {
    walk: Walk,
    nesting: Nesting,
    /// Hard links are told by device and inode. The devices are numbered as they are met, since their own numbers differ
    /// from one snapshot to the next.
    devices: Vec<(u32, u32)>,
    instant: SystemTime,
    is_on_nfs: bool,
    watch: Arc<Watch>,
}

impl Source {
    pub fn new(data: Option<(Format, File)>, instant: SystemTime, recipe: Recipe, watch: Arc<Watch>) -> Result<Self> {
        let (first, files) = match data {
            None => (None, None),
            Some((Format::Image, image)) => (Some(image_item(image, instant, &watch)?), None),
            Some((Format::Files, root)) => {
                Files::start(&root, instant, watch.clone()).map(|(top, all)| (Some(top), Some(all)))?
            }
        };
        Ok(Self { first, files, manifest: Some(Manifest { recipe, ..Manifest::default() }), watch })
    }

    pub fn next(&mut self) -> Result<Option<Item>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        while let Some((files, manifest)) = self.files.as_mut().zip(self.manifest.as_mut())
            && let Some(step) = files.walk.step().doing(|| format!("list {:?}", files.walk.describe(".")))?
        {
            let Step::Found(name) = step else { continue };
            match files.item(&name, manifest) {
                Err(error) if is_gone(&error, files.is_on_nfs) => {}
                Ok(None) => {}
                item => return Ok(item.doing(|| format!("back up {:?}", files.walk.describe(&name)))?),
            }
        }
        self.files = None;
        let Some(manifest) = self.manifest.take() else { return Ok(None) };
        let json = serde_json::to_vec_pretty(&manifest)?;
        Ok(Some(lone_file(MANIFEST, json.len() as u64, Metadata::default(), Cursor::new(json), &self.watch)))
    }
}

impl Files {
    fn start(root: &File, instant: SystemTime, watch: Arc<Watch>) -> Result<(Item, Self)> {
        let start = || -> io::Result<_> {
            let top = Entry::open(root.as_fd(), ".")?;
            let (attributes, mut nesting) = (top.attributes()?, Nesting::default());
            nesting.enter(0, &attributes)?;
            let is_on_nfs = rustix::fs::fstatfs(root)?.f_type == libc::NFS_SUPER_MAGIC;
            Ok((
                attributes,
                Self { walk: Walk::by_name(top)?, nesting, devices: Vec::new(), instant, is_on_nfs, watch },
            ))
        };
        let (attributes, files) = start().doing(|| "open the volume's folder".into())?;
        let node = Node::new_node(FILES.as_ref(), NodeType::Dir, nodes::metadata(&attributes)?);
        Ok((Item { depth: 0, node, content: None }, files))
    }

    /// Sockets are left out, and so is all that other mounts hold.
    fn item(&mut self, name: &OsStr, manifest: &mut Manifest) -> io::Result<Option<Item>> {
        let Some(entry) = self.walk.open(name)? else { return Ok(None) };
        let is_mount_point = self.walk.is_mount_point(&entry);
        if entry.kind() == FileType::Socket || is_mount_point && !entry.is_directory() {
            return Ok(None);
        }
        let depth = self.walk.trail().count() + 1;
        let attributes = if is_mount_point { Attributes::basic(entry.stat) } else { entry.attributes()? };
        let (mut meta, stat, mut content) = (nodes::metadata(&attributes).map_err(io::Error::other)?, entry.stat, None);
        if !entry.is_directory() {
            let device = (stat.stx_dev_major, stat.stx_dev_minor);
            self.devices.extend(Some(device).filter(|device| !self.devices.contains(device)));
            meta.device_id = 1 + self.devices.iter().position(|known| *known == device).unwrap_or_default() as u64;
            (meta.inode, meta.links, meta.ctime) = (stat.stx_ino, stat.stx_nlink.into(), settled(&stat, self.instant));
        }
        let kind = match entry.kind() {
            FileType::Directory => {
                self.nesting.enter(depth, &attributes)?;
                if !is_mount_point {
                    self.walk.enter(name, entry)?;
                }
                NodeType::Dir
            }
            FileType::RegularFile => {
                meta.size = stat.stx_size;
                manifest.sparse.extend((entry.used_bytes() < stat.stx_size).then_some(stat.stx_ino));
                content = Some(Content {
                    unopened: Some(entry).filter(|_| stat.stx_size > 0),
                    data: Box::new(io::empty()),
                    shown: self.walk.describe(name),
                    is_on_nfs: self.is_on_nfs,
                    watch: self.watch.clone(),
                });
                NodeType::File
            }
            kind => match (Special::of(&entry)?, kind) {
                (Special::Symlink(target), _) => NodeType::from_link(target.as_ref()),
                (Special::Node(device), FileType::BlockDevice) => NodeType::Dev { device },
                (Special::Node(device), FileType::CharacterDevice) => NodeType::Chardev { device },
                (Special::Node(_), _) => NodeType::Fifo,
            },
        };
        Ok(Some(Item { depth, node: Node::new_node(name, kind, meta), content }))
    }
}

/// Whether a workload has deleted the entry meanwhile, which the driver then sees as a change. On any other filesystem
/// than NFS, a stale handle means damage.
fn is_gone(error: &io::Error, is_on_nfs: bool) -> bool {
    matches!((Errno::from_io_error(error), is_on_nfs), (Some(Errno::NOENT), _) | (Some(Errno::STALE), true))
}

/// A file whose change time is the same in the next backup is not read again. Another write within the same tick would
/// keep that time, so a file that changed just before the instant gets one that will never match.
fn settled(stat: &Statx, instant: SystemTime) -> Option<Timestamp> {
    let changed = nodes::timestamp(Timespec { tv_sec: stat.stx_ctime.tv_sec, tv_nsec: stat.stx_ctime.tv_nsec.into() });
    let tick = if stat.stx_ctime.tv_nsec == 0 { Duration::from_secs(2) } else { tree::TIMESTAMP_GRAIN };
    changed.filter(|changed| SystemTime::from(*changed) + tick <= instant).or_else(|| Some(Timestamp::now()))
}

/// Only an image that is a file has times that show whether it has changed.
fn image_item(image: File, instant: SystemTime, watch: &Arc<Watch>) -> Result<Item> {
    let measure = || io::Result::Ok((tree::entry::stat(image.as_fd())?, (&image).seek(SeekFrom::End(0))?));
    let (stat, size) = measure().and_then(|it| (&image).rewind().map(|()| it)).doing(|| "measure the image".into())?;
    let meta = match Attributes::basic(stat).kind {
        FileType::RegularFile => {
            Metadata { inode: stat.stx_ino, ctime: settled(&stat, instant), ..Metadata::default() }
        }
        _ => Metadata::default(),
    };
    Ok(lone_file(IMAGE, size, meta, image, watch))
}

/// Unless it is given a change time, it is read every time.
fn lone_file(name: &str, size: u64, meta: Metadata, data: impl Read + Send + 'static, watch: &Arc<Watch>) -> Item {
    let time = meta.ctime.or_else(|| Some(Timestamp::now()));
    let meta =
        Metadata { mode: Some(0o600), mtime: time, atime: time, ctime: time, uid: Some(0), gid: Some(0), size, ..meta };
    let (data, watch) = (Box::new(data.take(size)), watch.clone());
    let content = Content { unopened: None, data, shown: name.into(), is_on_nfs: false, watch };
    Item { depth: 0, node: Node::new_node(name.as_ref(), NodeType::File, meta), content: Some(content) }
}

/// Opens its file at the first read, which an unchanged file never gets.
pub struct Content {
    unopened: Option<Entry>,
    data: Box<dyn Read + Send>,
    pub shown: PathBuf,
    is_on_nfs: bool,
    watch: Arc<Watch>,
}

impl Content {
    fn try_read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(entry) = self.unopened.take() {
            self.data = Box::new(File::from(entry.read()?).take(entry.stat.stx_size));
        }
        self.data.read(buffer)
    }
}

impl Read for Content {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.try_read(buffer) {
            Err(error) if is_gone(&error, self.is_on_nfs) => Ok(0),
            other => other.and_then(|length| self.watch.progress.advance(length as u64).map(|()| length)),
        }
    }
}
