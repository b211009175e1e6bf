//! What can go wrong in a syscall or a tool, and what the operator can do about it.

use std::io;

use rustix::io::Errno;

use super::files::DESCRIPTORS;
use super::privileges;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {cause}{}", remedy(cause))]
    Io { action: String, cause: io::Error },
    #[error("{tool} is not installed; install the package {package}")]
    MissingTool { tool: &'static str, package: &'static str },
    #[error("{tool} failed ({status}): {output}")]
    Tool { tool: &'static str, status: std::process::ExitStatus, output: String },
    #[error("{filesystem} refuses the mount flag {name:?}; correct or remove it")]
    RefusedFlag { filesystem: &'static str, name: String },
    #[error(
        "the pool's filesystem ignores the parameters uid, gid and mode, and gave the volume uid {uid}, gid {gid} and \
         mode {mode:04o}; remove them, and on SMB mount the share with uid, gid, file_mode and dir_mode instead"
    )]
    IgnoredOwner { uid: u32, gid: u32, mode: u32 },
}

impl Error {
    pub fn is_lost_server(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if is_lost_server(cause))
    }

    /// Whether an open file will never answer again. After a timeout it may, so that does not count here.
    pub(super) fn is_lost_for_good(&self) -> bool {
        matches!(self.errno(), Some(Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE))
    }

    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Io { cause, .. } => Errno::from_io_error(cause),
            Self::MissingTool { .. } | Self::Tool { .. } | Self::RefusedFlag { .. } | Self::IgnoredOwner { .. } => None,
        }
    }
}

/// Whether a network filesystem has lost its server, which says nothing about the file that was asked for.
pub fn is_lost_server(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::NOTCONN | Errno::CONNABORTED | Errno::TIMEDOUT | Errno::HOSTDOWN))
}

/// Converts the return value of a libc call, which is negative if the call has set `errno`.
pub(super) fn checked(result: impl TryInto<usize>) -> rustix::io::Result<usize> {
    result.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

fn remedy(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        Some(Errno::PERM | Errno::ACCESS) if !privileges::missing().is_empty() => {
            "; run stowage as root, or in a privileged container"
        }
        Some(Errno::PERM | Errno::ACCESS) => {
            "; root was refused, so if the pool is on NFS its export squashes root (root_squash or all_squash): export \
             it with no_root_squash, and otherwise look at the server's permissions or the node's security policy"
        }
        Some(Errno::NOSPC | Errno::DQUOT) => "; free some space or grow the disk",
        Some(Errno::FBIG) => "; ask for a smaller volume",
        Some(Errno::ROFS) => "; mount the filesystem read-write, and look for disk errors in the kernel log",
        Some(Errno::BUSY) => "; stop whatever is using it, then retry",
        Some(Errno::IO) => "; look for disk errors in the kernel log",
        _ => "",
    }
}

/// Says what a failed syscall was for. The action completes "cannot ...".
pub trait Context<T> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Io { action: with_real_path(action()), cause: cause.into() })
    }
}

/// Replaces `/proc/self/fd/N`, which means nothing to a reader, with the real path.
fn with_real_path(action: String) -> String {
    let resolved = action.split_once(DESCRIPTORS).and_then(|(before, rest)| {
        let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let real = std::fs::read_link(&action[before.len()..action.len() - after.len()]).ok()?;
        Some(format!("{before}{}{}", real.display(), with_real_path(after.to_owned())))
    });
    resolved.unwrap_or(action)
}

#[cfg(test)]
mod tests {
    use crate::host::files;

    #[test]
    fn an_error_names_the_folder_and_not_its_descriptor() {
        let folder = tempfile::tempdir().unwrap();
        let open = std::fs::File::open(folder.path()).unwrap();
        let (through, real) = (files::path_through(&open), folder.path().canonicalize().unwrap());

        let error = files::rename(&through.join("a"), &through.join("b")).unwrap_err().to_string();

        assert!(error.starts_with(&format!("cannot move {:?} to {:?}: ", real.join("a"), real.join("b"))), "{error}");
    }
}
