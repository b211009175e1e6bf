//! The socket file: taking its place safely, and giving it up.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fs, io};

use rustix::fs::{AtFlags, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::Stream;

use super::{Endpoint, Error};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
const OPEN_FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// A socket that only its owner may connect to. Dropping it removes the file, unless another has taken its place.
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    place: Place,
    file_id: (u64, u64),
}

impl Listener {
    /// Listens on `endpoint`, making its folder if need be. See [`Self::bind_in`].
    pub fn bind(endpoint: &Endpoint) -> Result<Self, Error> {
        let (folder, name) = endpoint.folder_and_name();
        fs::create_dir_all(folder).map_err(failed("make the folder", folder))?;
        let dir = rustix::fs::open(folder, OPEN_FOLDER, Mode::empty()).map_err(failed("open the folder", folder))?;
        Self::bind_in(dir, name)
    }

    /// Listens on the file `name` in `dir`, which may lie in another mount namespace. Needs a Tokio runtime.
    ///
    /// A socket that nobody answers on is replaced. Any other file is left alone, and is an error.
    pub fn bind_in(dir: OwnedFd, name: &str) -> Result<Self, Error> {
        let place = Place { dir, name: name.to_owned() };
        let path = place.path_for_people();
        let _lock = place.lock().map_err(failed("lock the folder of", &path))?;
        match place.stat().map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Ok(FileType::Socket) => match place.connect() {
                // `AGAIN` comes from a listener whose backlog is full.
                Ok(()) | Err(Errno::AGAIN) => return Err(Error::InUse { path }),
                Err(Errno::CONNREFUSED) => place.remove().map_err(failed("remove the stale socket", &path))?,
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(failed("examine", &path)(errno)),
            },
            Ok(_) => return Err(Error::NotASocket { path }),
            Err(Errno::NOENT) => {}
            Err(errno) => return Err(failed("examine", &path)(errno)),
        }
        let socket = place.listen().map_err(failed("listen on", &path))?;
        let file_id = place.file_id().map_err(failed("examine", &path))?;
        Ok(Self { socket, place, file_id })
    }
}

impl Stream for Listener {
    type Item = io::Result<UnixStream>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.socket.poll_accept(context).map_ok(|(stream, _)| stream).map(Some)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The socket is still open here, so its inode number cannot have been reused.
        if self.place.file_id() == Ok(self.file_id)
            && let Err(error) = self.place.remove()
        {
            tracing::warn!(path = ?self.place.path_for_people(), %error, "cannot remove the socket");
        }
    }
}

/// A name in an open folder.
#[derive(Debug)]
struct Place {
    dir: OwnedFd,
    name: String,
}

impl Place {
    /// A socket address holds 108 bytes. This path is short however deep the folder lies.
    fn folder(&self) -> PathBuf {
        crate::host::files::path_through(&self.dir)
    }

    fn address(&self) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new(self.folder().join(&self.name))
    }

    fn path_for_people(&self) -> PathBuf {
        fs::read_link(self.folder()).unwrap_or_default().join(&self.name)
    }

    /// Without this, two drivers that start together could each take the other's new socket for the stale one.
    fn lock(&self) -> Result<OwnedFd, Errno> {
        let lock = rustix::fs::openat(&self.dir, ".", OPEN_FOLDER, Mode::empty())?;
        rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
        Ok(lock)
    }

    fn stat(&self) -> Result<rustix::fs::Stat, Errno> {
        rustix::fs::statat(&self.dir, &self.name, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn file_id(&self) -> Result<(u64, u64), Errno> {
        self.stat().map(|stat| (stat.st_dev, stat.st_ino))
    }

    fn connect(&self) -> Result<(), Errno> {
        rustix::net::connect(new_socket()?, &self.address()?)
    }

    fn remove(&self) -> Result<(), Errno> {
        match rustix::fs::unlinkat(&self.dir, &self.name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            outcome => outcome,
        }
    }

    fn listen(&self) -> io::Result<UnixListener> {
        let socket = new_socket()?;
        // Linux gives the file the socket's own mode, so it is never open to others, even for an instant.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &self.address()?)?;
        rustix::net::listen(&socket, BACKLOG)?;
        UnixListener::from_std(socket.into())
    }
}

fn new_socket() -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

fn failed<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause: cause.into() }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};

    use super::*;

    fn bind(path: &Path) -> Result<Listener, Error> {
        Listener::bind(&path.to_str().unwrap().parse()?)
    }

    #[tokio::test]
    async fn a_socket_deep_in_missing_folders_is_private_and_goes_with_its_listener() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("deep/".repeat(40)).join("csi.sock");

        let listener = bind(&path).unwrap();
        let file = path.metadata().unwrap();
        assert!(file.file_type().is_socket());
        assert_eq!(file.permissions().mode() & 0o777, 0o600);

        drop(listener);
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn a_listener_leaves_its_successors_socket_alone() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("csi.sock");
        let first = bind(&path).unwrap();
        assert!(matches!(bind(&path), Err(Error::InUse { .. })));

        fs::remove_file(&path).unwrap();
        let _second = bind(&path).unwrap();
        drop(first);

        UnixStream::connect(&path).await.unwrap();
    }

    #[tokio::test]
    async fn a_name_too_long_for_any_address_is_refused_with_the_fix() {
        let root = tempfile::tempdir().unwrap();
        let message = bind(&root.path().join("n".repeat(120))).unwrap_err().to_string();
        assert!(message.contains("shorter name"), "{message}");
    }
}
