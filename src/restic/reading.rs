//! Reads a backup: all of it into a volume, one file, or one folder's names. Nothing in it is trusted.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustic_core::repofile::{BlobType, Node, NodeType};

use super::fetch::{Blobs, Piece, Place, Plan};
use super::nodes::{self, FILES, IMAGE, MANIFEST, Manifest};
use super::opening::Opened;
use super::protocol::FileInfo;
use crate::archive::{Content, Filler, Layout, Member, TreeBuild, Zeros};
use crate::host::tree::{Neighbours, while_writing_back};
use crate::host::{Context, Progress};
use crate::volume::{Backup, BackupError, BackupId, Error, Format, Result, Size};

pub struct Reading<'a> {
    backup: Backup,
    blobs: Blobs,
    top: Vec<Node>,
    progress: &'a Progress,
}

impl<'a> Reading<'a> {
    /// A lock keeps a prune from failing the read. It goes on without one, as it must when a dead cluster has left the
    /// repository locked, or its key may only read.
    pub fn of(repository: &'a Opened, id: &BackupId) -> Result<Self> {
        let _ = repository.lock(false, Duration::ZERO);
        let (stored, blobs) = (repository.backup(id)?, Blobs::of(repository)?);
        let (top, progress) = (blobs.tree(stored.snapshot.tree)?.nodes, &repository.adapter.watch.progress);
        Ok(Self { backup: stored.backup, blobs, top, progress })
    }

    fn top(&self, name: &str) -> Option<&Node> {
        self.top.iter().find(|node| node.name == name)
    }

    fn malformed(&self) -> Error {
        BackupError::Damaged(format!("backup {} is malformed", self.backup.id)).into()
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let mut json = Vec::new();
        self.write_file(self.top(MANIFEST).ok_or_else(|| self.malformed())?, &mut json)?;
        serde_json::from_slice(&json).map_err(|_| self.malformed())
    }

    /// `target` is an empty root folder, or a file or a device of zeros. Durable on return.
    pub fn restore(&self, target: &File, neighbours: Neighbours) -> Result<()> {
        let manifest = self.manifest()?;
        self.progress.begin(self.backup.data_bytes.0);
        match (self.backup.format, self.top(FILES), self.top(IMAGE)) {
            (Format::Files, Some(root), _) if root.is_dir() => self.restore_files(root, &manifest, target, neighbours),
            // The volume had never held anything.
            (Format::Files, None, None) => Ok(()),
            (Format::Image, _, Some(image)) => self.restore_image(image, target, neighbours),
            _ => Err(self.malformed()),
        }
    }

    fn restore_image(&self, image: &Node, target: &File, neighbours: Neighbours) -> Result<()> {
        let (places, action) = (self.places(image)?, || "restore the image".to_owned());
        let layout = Layout::dense(length(&places));
        if layout.length != self.backup.of.size_bytes.0 {
            return Err(self.malformed());
        }
        self.blobs.stream::<(), _>(
            |plan| places.into_iter().map(Piece::Blob).try_for_each(plan),
            |stream| {
                let supply =
                    |piece: &mut [u8]| stream.fill(piece).and_then(|()| self.progress.advance(piece.len() as u64));
                let fill = || Filler::new(neighbours).fill(target, &layout, Zeros::AsHoles, supply);
                Ok(while_writing_back(target, fill).and_then(|()| target.sync_all()).doing(action)?)
            },
        )
    }

    fn restore_files(&self, root: &Node, manifest: &Manifest, target: &File, neighbours: Neighbours) -> Result<()> {
        self.blobs.stream(
            |plan| self.plan_files(root, manifest, plan),
            |stream| {
                let mut tree =
                    TreeBuild::start(target.as_fd(), neighbours).doing(|| "start filling the volume".into())?;
                while let Some(piece) = stream.next_piece()? {
                    let Piece::Note((member, zeros)) = piece else { return Err(self.malformed()) };
                    let supply =
                        |piece: &mut [u8]| stream.fill(piece).and_then(|()| self.progress.advance(piece.len() as u64));
                    let path = member.path.clone();
                    tree.add(member, zeros, supply).doing(|| format!("restore {:.200}", format!("{path:?}")))?;
                }
                Ok(tree.finish().doing(|| "finish filling the volume".into())?)
            },
        )
    }

    fn plan_files(&self, root: &Node, manifest: &Manifest, plan: &mut Plan<(Member, Zeros)>) -> Result<()> {
        let (mut folder, mut first_paths) = (PathBuf::new(), BTreeMap::new());
        let mut levels = vec![vec![root.clone()].into_iter()];
        while let Some(level) = levels.last_mut() {
            let Some(node) = level.next() else {
                levels.pop();
                folder.pop();
                continue;
            };
            let name = node.name();
            if matches!(name.as_bytes(), b"" | b"." | b"..") || name.as_bytes().contains(&b'/') {
                return Err(self.malformed());
            }
            let path = if levels.len() == 1 { ".".into() } else { folder.join(name) };
            let (attributes, mut places) = (nodes::attributes(&node).ok_or_else(|| self.malformed())?, Vec::new());
            // In a torn backup, an inode may have been another file by the time that its second name was read.
            let (meta, blobs) = (&node.meta, node.content.as_ref().map(|ids| (ids.len(), ids.first().copied())));
            let inode = (meta.links > 1 && !node.is_dir()).then_some((meta.device_id, meta.inode, meta.mtime, blobs));
            let content = match (inode.map(|inode| first_paths.entry(inode)), &node.node_type) {
                (Some(Entry::Occupied(first)), _) => Content::HardLink(PathBuf::clone(first.get())),
                (_, NodeType::Socket) => continue,
                (first, kind) => {
                    first.map(|first| first.or_insert(path.clone()));
                    match kind {
                        NodeType::Dir => {
                            levels.push(self.children(&node)?.into_iter());
                            folder.clone_from(&path);
                            Content::Directory
                        }
                        NodeType::File => {
                            places = self.places(&node)?;
                            Content::File(Layout::dense(length(&places)))
                        }
                        NodeType::Symlink { .. } => Content::Symlink(kind.to_link().into()),
                        NodeType::Dev { device } | NodeType::Chardev { device } => Content::Special(*device),
                        NodeType::Fifo | NodeType::Socket => Content::Special(0),
                    }
                }
            };
            let zeros = if manifest.sparse.contains(&meta.inode) { Zeros::AsHoles } else { Zeros::Written };
            plan(Piece::Note((Member { path, content, attributes }, zeros)))?;
            places.into_iter().map(Piece::Blob).try_for_each(&mut *plan)?;
        }
        Ok(())
    }

    fn children(&self, folder: &Node) -> Result<Vec<Node>> {
        Ok(self.blobs.tree(folder.subtree.ok_or_else(|| self.malformed())?)?.nodes)
    }

    fn places(&self, file: &Node) -> Result<Vec<Place>> {
        file.content.iter().flatten().map(|id| self.blobs.place(BlobType::Data, **id)).collect()
    }

    fn write_file(&self, file: &Node, out: &mut impl Write) -> Result<()> {
        let places = self.places(file)?;
        self.blobs.stream::<(), _>(
            |plan| places.into_iter().map(Piece::Blob).try_for_each(plan),
            |stream| {
                while let Some(Piece::Blob(blob)) = stream.next_piece()? {
                    out.write_all(&blob).doing(|| "pass the file on".into())?;
                }
                Ok(())
            },
        )
    }

    /// A name may be given as it is, or as it is listed. `None` for the root of a backup that has no root folder.
    fn find(&self, path: &str) -> Result<Option<Node>> {
        let mut found = self.top(FILES).cloned();
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let within = match &found {
                Some(folder) if folder.is_dir() => self.children(folder)?,
                Some(_) => Vec::new(),
                None => self.top(IMAGE).cloned().into_iter().collect(),
            };
            let named = within
                .iter()
                .find(|node| *node.name() == *name)
                .or_else(|| within.iter().find(|node| node.name == name));
            found = Some(
                named.cloned().ok_or_else(|| BackupError::NoFile { id: self.backup.id.clone(), path: path.into() })?,
            );
        }
        Ok(found)
    }

    pub fn list(&self, path: &str) -> Result<Vec<FileInfo>> {
        let nodes = match self.find(path)? {
            Some(folder) if folder.is_dir() => self.children(&folder)?,
            found => found.or(self.top(IMAGE).cloned()).into_iter().collect(),
        };
        let describe = |node: Node| {
            let attributes = nodes::attributes(&node).ok_or_else(|| self.malformed())?;
            let kind = node.node_type.to_string().split(':').next().unwrap_or_default().into();
            let (mode, modified) = (format!("{:04o}", attributes.mode.bits()), node.meta.mtime.unwrap_or_default());
            let (uid, gid, size_bytes) = (attributes.owner, attributes.group, Size(node.meta.size));
            Ok(FileInfo { name: node.name, kind, mode, uid, gid, size_bytes, modified })
        };
        nodes.into_iter().map(describe).collect()
    }

    pub fn dump(&self, path: &str, mut out: File) -> Result<()> {
        let problem = || format!("{path:?} is not a regular file; name one, or restore the backup as a new volume");
        self.write_file(&self.find(path)?.filter(Node::is_file).ok_or_else(|| Error::Unsupported(problem()))?, &mut out)
    }
}

fn length(places: &[Place]) -> u64 {
    places.iter().map(|place| u64::from(place.plain_bytes)).sum()
}
