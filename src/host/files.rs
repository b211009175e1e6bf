//! Small file operations, and the order of fsyncs that makes them survive a power cut.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use super::{Context, Progress, Result, tree};

pub(super) const DESCRIPTORS: &str = "/proc/self/fd/";

/// Refuses a symlink.
pub fn open_folder(path: &Path) -> Result<File> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    File::options().read(true).custom_flags(flags).open(path).doing(|| format!("open {path:?}"))
}

/// A path that leads to this very file, even a symlink, whatever has since been renamed or unmounted. It lasts while
/// the file is open.
pub fn path_through(file: impl AsFd) -> PathBuf {
    format!("{DESCRIPTORS}{}", file.as_fd().as_raw_fd()).into()
}

/// Makes a folder that only root can enter, unless it exists. Its parent must exist.
pub fn make_private_folder(path: &Path) -> Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other.doing(|| format!("create {path:?}")),
    }
}

/// Like [`make_private_folder`], and a folder that it makes is durable.
pub fn make_lasting_folder(path: &Path) -> Result<()> {
    if exists(path)? { Ok(()) } else { make_private_folder(path).and_then(|()| sync_parent(path)) }
}

pub fn exists(path: &Path) -> Result<bool> {
    Ok(absent_as_none(fs::symlink_metadata(path)).doing(|| format!("look for {path:?}"))?.is_some())
}

/// Whether the folder is in the kernel's cache. This cannot hang, but `false` does not prove the folder absent.
pub fn is_cached_folder(path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).is_ok()
}

/// NFS goes on believing that a name is absent until its folder is opened again.
pub fn revalidate(folder: &Path) {
    let _ = File::open(folder);
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    absent_as_none(fs::read(path)).doing(|| format!("read {path:?}"))
}

/// A file that a person writes, such as a secret, without the byte order mark that an editor may add.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    // UTF-16 with no byte order mark is valid UTF-8, in which every other byte is zero.
    let text = String::from_utf8(fs::read(path)?).ok().filter(|text| !text.contains('\0'));
    let text =
        text.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text; save it as that"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The names in a folder that are valid UTF-8, in no order.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
    let names = list().doing(|| format!("list {folder:?}"))?;
    Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect())
}

/// Makes the content durable. The name is durable once its folder is synced.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        file.write_all(content)?;
        file.sync_all()
    };
    write().doing(|| format!("write {path:?}"))
}

/// After a crash the file holds the old content or the new. The caller must be the only writer.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("new");
    write(&draft, content)?;
    rename(&draft, path)?;
    sync_parent(path)
}

/// Like [`replace`], but false if the file exists, and safe among several writers where there are hard links.
pub fn create_whole(path: &Path, content: &[u8]) -> Result<bool> {
    let draft = path.with_added_extension(super::random_name()?);
    let linked = write(&draft, content).and_then(|()| match fs::hard_link(&draft, path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(_) => rename(&draft, path).map(|()| true),
    });
    let _ = fs::remove_file(&draft);
    sync_parent(path).and(linked)
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).doing(|| format!("move {from:?} to {to:?}"))
}

pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).doing(|| format!("sync {path:?}"))
}

/// Flushes the whole filesystem that holds `file`.
pub fn sync_filesystem(file: impl AsFd) -> Result<()> {
    rustix::fs::syncfs(file).doing(|| "flush the volume's filesystem".into())
}

pub fn sync_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), sync)
}

/// Removes a file, or a folder with all in it. One that is missing is no error.
pub fn remove(path: &Path) -> Result<()> {
    remove_reporting(path, &Progress::default())
}

/// Like [`remove`]. `progress` counts the entries below `path`, and cancelling it fails the removal with `ECANCELED`.
pub fn remove_reporting(path: &Path, progress: &Progress) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    tree::remove(File::open(parent).doing(|| format!("open {parent:?}"))?.as_fd(), name, progress)
}

pub fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Like [`names_in`], but a folder that does not exist has none.
pub fn names_if_any(folder: &Path) -> Result<Vec<String>> {
    match names_in(folder) {
        Err(error) if error.errno() == Some(rustix::io::Errno::NOENT) => Ok(Vec::new()),
        other => other,
    }
}

/// Few network filesystems have `O_TMPFILE`. There the file has a name for a moment.
pub fn nameless_file(folder: &File) -> Result<File> {
    let (folder, mut options) = (path_through(folder), File::options());
    options.read(true).write(true).mode(0o600);
    let made = match options.clone().custom_flags(libc::O_TMPFILE).open(&folder) {
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            let path = folder.join(format!(".doctor-{}", super::random_name()?));
            options.create_new(true).open(&path).and_then(|file| fs::remove_file(&path).map(|()| file))
        }
        other => other,
    };
    made.doing(|| format!("make a file in {folder:?}"))
}

/// Removes the files of a folder that have not been modified for this long.
pub fn remove_older_than(folder: &Path, age: Duration) -> Result<()> {
    let is_old = |path: &PathBuf| {
        path.metadata().and_then(|it| it.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|it| it > age))
    };
    names_if_any(folder)?.into_iter().map(|name| folder.join(name)).filter(is_old).try_for_each(|path| remove(&path))
}
