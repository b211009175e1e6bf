//! Building a tree or an image from an archive that anyone may have made.
//!
//! Every call takes a descriptor and one plain name, and follows no symlink. So nothing in an archive can lead out.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

use super::nesting::Nesting;
use super::{Content, Fault, Layout, Member, Reader};
use crate::host::tree::contents::{BUFFER, Neighbours, Reserve, nonzero_runs, steps};
use crate::host::tree::entry::{self, create_file, open_directory, unless_gone};
use crate::host::tree::{Attributes, Flush, Inode, Special, drop_acls, while_writing_back};
use crate::host::{Context, Result};

/// Puts all members below `destination`, durably. Nothing else may write there. If two members have the same name, the
/// later one wins, and an absolute name counts from `destination`, as in tar.
pub fn unpack(archive: &mut Reader<impl Read>, destination: BorrowedFd, neighbours: Neighbours) -> Result<()> {
    let mut tree = TreeBuild::start(destination, neighbours).doing(|| "start filling the volume".to_owned())?;
    while let Some(mut member) = next_member(archive)? {
        let path = member.path.clone();
        make_relative(&mut member.path);
        if let Content::HardLink(target) = &mut member.content {
            make_relative(target);
        }
        tree.add(member, Zeros::AsHoles, |piece| archive.fill(piece))
            .doing(|| format!("import {:.200}", format!("{path:?}")))?;
    }
    tree.finish().doing(|| "finish filling the volume".to_owned())
}

fn make_relative(path: &mut PathBuf) {
    if let Ok(relative) = path.strip_prefix("/") {
        *path = relative.into();
    }
}

/// Writes the archive's only member over a file or a block device that holds zeros, durably.
pub fn unpack_image(archive: &mut Reader<impl Read>, image: &File, length: u64, neighbours: Neighbours) -> Result<()> {
    let (importing, no_image) = (|| "import the image".to_owned(), Fault::Corrupt("it does not hold just the image"));
    let layout = match next_member(archive)? {
        Some(Member { content: Content::File(layout), .. }) if layout.length == length => layout,
        _ => return Err(no_image).doing(importing),
    };
    let fill = || Filler::new(neighbours).fill(image, &layout, Zeros::AsHoles, |piece| archive.fill(piece));
    while_writing_back(image, fill).doing(importing)?;
    if next_member(archive)?.is_some() {
        return Err(no_image).doing(importing);
    }
    image.sync_all().doing(importing)
}

fn next_member(archive: &mut Reader<impl Read>) -> Result<Option<Member>> {
    archive.next_member().doing(|| "import".to_owned())
}

/// What becomes of a file's blocks of zeros.
#[derive(Clone, Copy, PartialEq)]
pub enum Zeros {
    AsHoles,
    Written,
}

pub struct Filler {
    buffer: Vec<u8>,
    reserve: Option<Reserve>,
}

impl Filler {
    pub fn new(neighbours: Neighbours) -> Self {
        Self { buffer: vec![0; BUFFER], reserve: (neighbours == Neighbours::Some).then(Reserve::default) }
    }

    fn check_reserve(&mut self, near: impl AsFd, bytes: usize) -> io::Result<()> {
        self.reserve.as_mut().map_or(Ok(()), |reserve| reserve.check(near, bytes))
    }

    /// `supply` fills a buffer with the file's next bytes.
    pub fn fill(
        &mut self,
        file: &File,
        layout: &Layout,
        zeros: Zeros,
        mut supply: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        for (offset, size) in layout.extents.iter().cloned().flat_map(steps) {
            self.check_reserve(file, size)?;
            let piece = &mut self.buffer[..size];
            supply(piece)?;
            if zeros == Zeros::Written {
                file.write_all_at(piece, offset)?;
                continue;
            }
            for run in nonzero_runs(piece) {
                file.write_all_at(&piece[run.clone()], offset + run.start as u64)?;
            }
        }
        Ok(())
    }
}

pub struct TreeBuild<'fd> {
    root: BorrowedFd<'fd>,
    /// The directory of the last level.
    directory: OwnedFd,
    /// The directories that are open, from the root down.
    levels: Vec<Level>,
    nesting: Nesting,
    filler: Filler,
    flush: Flush,
}

struct Level {
    name: OsString,
    /// Applied on leaving, so that no entry inherits an ACL or disturbs a time.
    attributes: Attributes,
}

impl Level {
    /// Saves the directory's attributes, because an archive may return to a directory that it had finished.
    fn open(name: &OsStr, directory: BorrowedFd) -> io::Result<Self> {
        let attributes = Attributes::read(Inode::Open(directory), entry::stat(directory)?)?;
        drop_acls(directory)?;
        Ok(Self { name: name.to_owned(), attributes })
    }
}

impl<'fd> TreeBuild<'fd> {
    pub fn start(root: BorrowedFd<'fd>, neighbours: Neighbours) -> io::Result<Self> {
        let (flush, levels) = (Flush::new(root)?, vec![Level::open(".".as_ref(), root)?]);
        let (directory, mut nesting) = (root.try_clone_to_owned()?, Nesting::default());
        nesting.enter(0, &levels[0].attributes)?;
        Ok(Self { root, directory, levels, nesting, filler: Filler::new(neighbours), flush })
    }

    pub fn add(
        &mut self,
        Member { path, content, attributes }: Member,
        zeros: Zeros,
        supply: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.filler.check_reserve(self.root, attributes.weight())?;
        let names = plain_names(&path)?;
        let name = match &content {
            Content::Directory => {
                self.make_way_for_directory(&names)?;
                self.go_to(&names)?;
                self.nesting.enter(names.len(), &attributes)?;
                self.levels[names.len()].attributes = attributes;
                return Ok(());
            }
            // Tar writes this for a file that it is given twice.
            Content::HardLink(target) if plain_names(target)? == names => return Ok(()),
            _ => self.free_name(&names)?,
        };
        let special = match content {
            Content::File(layout) => {
                let file = File::from(create_file(&self.directory, name)?);
                self.filler.fill(&file, &layout, zeros, supply)?;
                if zeros == Zeros::AsHoles {
                    file.set_len(layout.length)?;
                }
                attributes.apply(Inode::Open(file.as_fd()))?;
                return Ok(self.flush.add(file.into())?);
            }
            Content::HardLink(target) => return self.link(target, name),
            Content::Symlink(target) => Special::Symlink(target.into()),
            Content::Special(device) => Special::Node(device),
            Content::Directory => return Ok(()),
        };
        Ok(special.make(self.directory.as_fd(), name, &attributes)?)
    }

    /// Goes to the parent of a member that is not a directory, and removes any entry of the same name.
    fn free_name<'a>(&mut self, names: &[&'a OsStr]) -> io::Result<&'a OsStr> {
        let (name, folders) = names.split_last().ok_or(Fault::Corrupt("a file has no name"))?;
        self.go_to(folders)?;
        match unless_gone(fs::unlinkat(&self.directory, *name, AtFlags::empty())) {
            // Like tar, this fails unless the directory is empty.
            Err(Errno::ISDIR) => fs::unlinkat(&self.directory, *name, AtFlags::REMOVEDIR)?,
            outcome => _ = outcome?,
        }
        Ok(name)
    }

    /// Removes any entry of that name that is not a directory.
    fn make_way_for_directory(&mut self, names: &[&OsStr]) -> io::Result<()> {
        let Some((name, folders)) = names.split_last() else { return Ok(()) };
        self.go_to(folders)?;
        match fs::unlinkat(&self.directory, *name, AtFlags::empty()) {
            Err(Errno::ISDIR | Errno::NOENT) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn link(&self, target: PathBuf, name: &OsStr) -> io::Result<()> {
        let mut folders = plain_names(&target)?;
        let first_name = folders.pop().unwrap_or_default();
        let folder = folders.iter().try_fold(self.root.try_clone_to_owned()?, |parent, name| descend(&parent, name))?;
        Ok(fs::linkat(folder, first_name, &self.directory, name, AtFlags::empty())?)
    }

    /// Makes the directories that are missing.
    fn go_to(&mut self, names: &[&OsStr]) -> io::Result<()> {
        let shared = self.levels[1..].iter().zip(names).take_while(|(level, name)| level.name == **name).count();
        while self.levels.len() > shared + 1 {
            let parent = open_directory(&self.directory, "..".as_ref())?;
            self.apply_postponed()?;
            self.flush.add(mem::replace(&mut self.directory, parent))?;
        }
        for name in &names[shared..] {
            self.filler.check_reserve(self.root, 0)?;
            match fs::mkdirat(&self.directory, *name, Mode::from_raw_mode(0o755)) {
                Ok(()) | Err(Errno::EXIST) => self.directory = descend(&self.directory, name)?,
                Err(errno) => return Err(errno.into()),
            }
            let level = Level::open(name, self.directory.as_fd())?;
            self.nesting.enter(self.levels.len(), &level.attributes)?;
            self.levels.push(level);
        }
        Ok(())
    }

    fn apply_postponed(&mut self) -> rustix::io::Result<()> {
        self.levels.pop().map_or(Ok(()), |level| level.attributes.apply(Inode::Open(self.directory.as_fd())))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.go_to(&[])?;
        self.apply_postponed()?;
        Ok(self.flush.finish(self.root)?)
    }
}

fn plain_names(path: &Path) -> std::result::Result<Vec<&OsStr>, Fault> {
    let plain = path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) => Ok(name),
        Component::ParentDir => Err(Fault::Escape("a name has .. in it")),
        _ => Err(Fault::Escape("a name is absolute")),
    });
    plain.collect()
}

fn descend(parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    match open_directory(parent, name) {
        Err(Errno::NOTDIR | Errno::LOOP) => Err(Fault::Escape("a name goes through a symlink or a file").into()),
        outcome => Ok(outcome?),
    }
}
