//! A volume's files, or its device, in the order and the form in which `rustic_core` stores them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rustic_core::repofile::{Metadata, Node, NodeType};
use rustic_core::{ReadSource, ReadSourceEntry, RusticResult};
use rustix::fs::{FileType, Statx, Timespec};
use rustix::io::Errno;

use super::adapter::Watch;
use super::nodes::{self, FILES, IMAGE, MANIFEST, Manifest};
use crate::archive::Nesting;
use crate::host::tree::contents::BUFFER;
use crate::host::tree::{self, Attributes, Entry, Special, Step, Walk};
use crate::host::{self, Context};
use crate::volume::{Format, Mutex, Recipe, Result};

type Item = ReadSourceEntry<Box<dyn Read + Send>>;

/// It can be read once.
pub struct Source {
    entries: Mutex<Option<Entries>>,
    pub tally: Arc<Tally>,
}

/// What a source has given so far.
#[derive(Default)]
pub struct Tally {
    pub entries: AtomicU64,
    /// A file with several names counts once.
    pub bytes: AtomicU64,
}

pub struct Entries {
    /// The root folder or the image.
    first: Option<Item>,
    files: Option<Files>,
    manifest: Option<Manifest>,
    watch: Arc<Watch>,
    tally: Arc<Tally>,
    linked: BTreeSet<(u64, u64)>,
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
        let (manifest, tally) = (Some(Manifest { recipe, ..Manifest::default() }), Arc::<Tally>::default());
        let entries = Entries { first, files, manifest, watch, tally: tally.clone(), linked: BTreeSet::new() };
        Ok(Self { entries: Mutex::new(Some(entries)), tally })
    }
}

impl ReadSource for Source {
    type Open = Box<dyn Read + Send>;
    type Iter = std::iter::Flatten<std::option::IntoIter<Entries>>;

    fn size(&self) -> RusticResult<Option<u64>> {
        Ok(None)
    }

    fn entries(&self) -> Self::Iter {
        self.entries.lock().take().into_iter().flatten()
    }
}

impl Iterator for Entries {
    type Item = RusticResult<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = self.advance().map_err(|error| self.watch.raise(error)).ok()??;
        let Metadata { size, links, device_id, inode, .. } = item.node.meta;
        // The manifest comes last, and is none of the volume's data.
        let counts = self.manifest.is_some() && (links < 2 || self.linked.insert((device_id, inode)));
        self.tally.bytes.fetch_add(if counts { size } else { 0 }, Relaxed);
        self.tally.entries.fetch_add(1, Relaxed);
        Some(Ok(item))
    }
}

impl Entries {
    fn advance(&mut self) -> Result<Option<Item>> {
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
        Ok(Some(lone_file(MANIFEST, json.len() as u64, Metadata::default(), Box::new(Cursor::new(json)))))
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
        Ok((Item { path: Path::new("/").join(FILES), node, open: None }, files))
    }

    /// Sockets are left out, and so is all that other mounts hold.
    fn item(&mut self, name: &OsStr, manifest: &mut Manifest) -> io::Result<Option<Item>> {
        let Some(entry) = self.walk.open(name)? else { return Ok(None) };
        let is_mount_point = self.walk.is_mount_point(&entry);
        if entry.kind() == FileType::Socket || is_mount_point && !entry.is_directory() {
            return Ok(None);
        }
        let path: PathBuf = ["/", FILES].map(OsStr::new).into_iter().chain(self.walk.trail()).chain([name]).collect();
        let attributes = if is_mount_point { Attributes::basic(entry.stat) } else { entry.attributes()? };
        let (mut meta, stat, mut open) = (nodes::metadata(&attributes).map_err(io::Error::other)?, entry.stat, None);
        if !entry.is_directory() {
            let device = (stat.stx_dev_major, stat.stx_dev_minor);
            self.devices.extend(Some(device).filter(|device| !self.devices.contains(device)));
            meta.device_id = 1 + self.devices.iter().position(|known| *known == device).unwrap_or_default() as u64;
            (meta.inode, meta.links, meta.ctime) = (stat.stx_ino, stat.stx_nlink.into(), settled(&stat, self.instant));
        }
        let kind = match entry.kind() {
            FileType::Directory => {
                self.nesting.enter(self.walk.trail().count() + 1, &attributes)?;
                if !is_mount_point {
                    self.walk.enter(name, entry)?;
                }
                NodeType::Dir
            }
            FileType::RegularFile => {
                meta.size = stat.stx_size;
                manifest.sparse.extend((entry.used_bytes() < stat.stx_size).then_some(stat.stx_ino));
                let (is_on_nfs, shown) = (self.is_on_nfs, self.walk.describe(name));
                let opener = move || match entry.read().map_err(io::Error::from) {
                    Err(error) if is_gone(&error, is_on_nfs) => Ok(None),
                    other => other.map(|file| Some(file.into())),
                };
                open = Some(Content::boxed(Box::new(opener), stat.stx_size, shown, is_on_nfs, &self.watch));
                NodeType::File
            }
            kind => match (Special::of(&entry)?, kind) {
                (Special::Symlink(target), _) => NodeType::from_link(target.as_ref()),
                (Special::Node(device), FileType::BlockDevice) => NodeType::Dev { device },
                (Special::Node(device), FileType::CharacterDevice) => NodeType::Chardev { device },
                (Special::Node(_), _) => NodeType::Fifo,
            },
        };
        Ok(Some(Item { path, node: Node::new_node(name, kind, meta), open }))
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
    Ok(lone_file(IMAGE, size, meta, Content::boxed(Box::new(|| Ok(Some(image))), size, IMAGE.into(), false, watch)))
}

/// Unless it is given a change time, it is read every time.
fn lone_file(name: &str, size: u64, meta: Metadata, content: Box<dyn Read + Send>) -> Item {
    let time = meta.ctime.or_else(|| Some(Timestamp::now()));
    let meta =
        Metadata { mode: Some(0o600), mtime: time, atime: time, ctime: time, uid: Some(0), gid: Some(0), size, ..meta };
    Item {
        path: Path::new("/").join(name),
        node: Node::new_node(name.as_ref(), NodeType::File, meta),
        open: Some(content),
    }
}

type Opener = Box<dyn FnOnce() -> io::Result<Option<File>> + Send>;

/// Opens its file at the first read, which an unchanged file never gets.
struct Content {
    opener: Option<Opener>,
    file: Option<BufReader<io::Take<File>>>,
    size: u64,
    shown: PathBuf,
    is_on_nfs: bool,
    watch: Arc<Watch>,
}

impl Content {
    fn boxed(opener: Opener, size: u64, shown: PathBuf, is_on_nfs: bool, watch: &Arc<Watch>) -> Box<dyn Read + Send> {
        Box::new(Self {
            opener: Some(opener).filter(|_| size > 0),
            file: None,
            size,
            shown,
            is_on_nfs,
            watch: watch.clone(),
        })
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(open) = self.opener.take() {
            let capacity = self.size.min(BUFFER as u64) as usize;
            self.file = open()?.map(|file| BufReader::with_capacity(capacity, file.take(self.size)));
        }
        match self.file.as_mut().map_or(Ok(0), |file| file.read(buffer)) {
            Err(error) if is_gone(&error, self.is_on_nfs) => Ok(0),
            other => other.and_then(|length| self.watch.progress.advance(length as u64).map(|()| length)),
        }
    }
}

impl Read for Content {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_read(buffer).map_err(|cause| match cause.kind() {
            io::ErrorKind::Interrupted => cause,
            _ => io::Error::other(
                self.watch.raise(host::Error::Io { action: format!("read {:?}", self.shown), cause }.into()),
            ),
        })
    }
}
