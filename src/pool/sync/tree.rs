//! Builds a tree anew, and links in the files of an earlier copy. So what the source has lost needs no search.
//!
//! Every call takes a descriptor and one plain name, and follows no symlink, so nothing that a peer sends can lead out.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::{io, mem};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};

use super::attributes::plain_name;
use super::proto::step::Kind;
use super::proto::{Leave, Link, Special};
use super::receive::misplaced;
use crate::host::tree::entry::{open_directory, unless_gone};
use crate::host::tree::{self, Attributes, Flush, Inode, drop_acls};

pub struct Tree {
    pub root: OwnedFd,
    directory: OwnedFd,
    /// `None` once the root has been left.
    depth: Option<usize>,
    /// The deepest directory of the earlier copy on the way to the current one, and its depth.
    earlier: Option<(OwnedFd, usize)>,
    /// The files with several names that have been taken over. Two of their names may now be two files.
    taken: HashSet<u64>,
    flush: Flush,
}

impl Tree {
    pub fn new(root: &File, earlier: Option<File>) -> io::Result<Self> {
        drop_acls(root.as_fd())?;
        Ok(Self {
            root: root.try_clone()?.into(),
            directory: root.try_clone()?.into(),
            depth: Some(0),
            earlier: earlier.map(|folder| (folder.into(), 0)),
            taken: HashSet::new(),
            flush: Flush::new(root.as_fd())?,
        })
    }

    pub fn step(&mut self, step: Kind) -> io::Result<()> {
        let depth = self.depth.ok_or_else(misplaced)?;
        match step {
            Kind::Enter(name) => self.enter(plain_name(&name)?, depth),
            Kind::Leave(leave) => self.leave(leave, depth),
            Kind::Special(special) => self.special(special),
            Kind::Link(link) => self.link(&link),
            Kind::Open(_) | Kind::Span(_) | Kind::Close(_) => Err(misplaced()),
        }
    }

    /// Also says whether the file is new.
    pub fn open(&mut self, name: &[u8]) -> io::Result<(File, bool)> {
        let name = plain_name(name)?;
        let is_new = !self.take_over(name)?;
        let creation = if is_new { OFlags::CREATE | OFlags::EXCL } else { OFlags::empty() };
        let flags = creation | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok((fs::openat(&self.directory, name, flags, Mode::RUSR | Mode::WUSR)?.into(), is_new))
    }

    pub fn close(&self, file: &File, attributes: &Attributes, is_new: bool) -> io::Result<()> {
        if !is_new {
            attributes.remove_other_extended(file.as_fd())?;
        }
        attributes.apply(Inode::Open(file.as_fd()))?;
        Ok(self.flush.add(file.try_clone()?.into())?)
    }

    pub fn finish(self) -> io::Result<()> {
        self.depth.map_or_else(|| Ok(self.flush.finish(self.root.as_fd())?), |_| Err(misplaced()))
    }

    fn take_over(&mut self, name: &OsStr) -> io::Result<bool> {
        let Some((earlier, _)) = self.earlier.as_ref().filter(|(_, depth)| Some(*depth) == self.depth) else {
            return Ok(false);
        };
        let Some(found) = unless_gone(fs::statat(earlier, name, AtFlags::SYMLINK_NOFOLLOW))? else { return Ok(false) };
        let is_free = FileType::from_raw_mode(found.st_mode) == FileType::RegularFile
            && (found.st_nlink == 1 || self.taken.insert(found.st_ino));
        // A filesystem without hard links gets the file again.
        Ok(is_free && fs::linkat(earlier, name, &self.directory, name, AtFlags::empty()).is_ok())
    }

    fn enter(&mut self, name: &OsStr, depth: usize) -> io::Result<()> {
        fs::mkdirat(&self.directory, name, Mode::RWXU)?;
        (self.directory, self.depth) = (open_directory(&self.directory, name)?, Some(depth + 1));
        if let Some((earlier, reached)) = self.earlier.as_mut().filter(|(_, reached)| *reached == depth)
            && let Ok(below) = open_directory(earlier, name)
        {
            (*earlier, *reached) = (below, depth + 1);
        }
        Ok(())
    }

    /// Attributes come last, so that no entry inherits an ACL or disturbs a time.
    fn leave(&mut self, Leave { attributes }: Leave, depth: usize) -> io::Result<()> {
        if let Some(attributes) = attributes {
            Attributes::try_from(attributes)?.apply(Inode::Open(self.directory.as_fd()))?;
        }
        self.depth = depth.checked_sub(1);
        let Some(above) = self.depth else { return Ok(()) };
        if let Some((earlier, reached)) = self.earlier.as_mut().filter(|(_, reached)| *reached == depth) {
            (*earlier, *reached) = (open_directory(earlier, "..".as_ref())?, above);
        }
        let parent = open_directory(&self.directory, "..".as_ref())?;
        Ok(self.flush.add(mem::replace(&mut self.directory, parent))?)
    }

    fn special(&self, Special { name, attributes, target, device }: Special) -> io::Result<()> {
        let (name, attributes) = (plain_name(&name)?, Attributes::try_from(attributes.ok_or_else(misplaced)?)?);
        let special = match attributes.kind {
            FileType::Symlink => tree::Special::Symlink(OsStr::from_bytes(&target).into()),
            _ => tree::Special::Node(device),
        };
        Ok(special.make(self.directory.as_fd(), name, &attributes)?)
    }

    fn link(&self, Link { name, path }: &Link) -> io::Result<()> {
        let (first_name, folders) = path.split_last().ok_or_else(misplaced)?;
        let descend = |parent, name: &Vec<u8>| io::Result::Ok(open_directory(&parent, plain_name(name)?)?);
        let folder = folders.iter().try_fold(self.root.try_clone()?, descend)?;
        Ok(fs::linkat(folder, plain_name(first_name)?, &self.directory, plain_name(name)?, AtFlags::empty())?)
    }
}
