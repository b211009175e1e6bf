//! A file that gets its name only once it is whole and durable, and never in place of another.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::cli::{bad_arguments, refuse};
use crate::host::{self, files};
use crate::settings::Result;

pub struct ArchiveFile {
    pub file: File,
    draft: PathBuf,
    path: PathBuf,
}

impl ArchiveFile {
    pub fn start(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") || path.is_dir() {
            return bad_arguments(format!("{path:?} names a folder; name a new file in it"));
        }
        check_free(&path)?;
        let draft = path.with_file_name(format!("stowage-{}.partial", host::random_name()?));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft);
        Ok(Self { file: file.map_err(|cause| format!("cannot create {path:?}: {cause}"))?, draft, path })
    }

    pub fn finish(self) -> Result<()> {
        let Self { file, draft, path } = &self;
        file.sync_all().map_err(|cause| format!("cannot write the archive: {cause}"))?;
        match rustix::fs::renameat_with(CWD, draft, CWD, path, RenameFlags::NOREPLACE) {
            // NFS has no such rename.
            Err(Errno::EXIST | Errno::INVAL) => check_free(path).and_then(|()| Ok(files::rename(draft, path)?))?,
            other => other.map_err(|cause| format!("cannot create {path:?}: {cause}"))?,
        }
        Ok(files::sync_parent(path)?)
    }
}

impl Drop for ArchiveFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}

fn check_free(path: &Path) -> Result<()> {
    if files::exists(path)? {
        return refuse(format!("{path:?} exists already; name a new file"));
    }
    Ok(())
}
