//! The side that has the data. A workload may be changing it, and the copy is then of no one instant.

use std::ffi::OsStr;
use std::fs::File;
use std::mem;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use prost::Message;
use rustix::fs::FileType;

use super::chunks::{self, BATCH_BYTES, BATCH_STEPS};
use super::proto::step::Kind;
use super::proto::{Batch, Leave, Link, Open, Span, Special, Step, frame};
use super::wire::{Wire, out_of_step};
use crate::host::Context;
use crate::host::image::DataMap;
use crate::host::tree::contents::{BUFFER, read_padded};
use crate::host::tree::entry::unless_gone;
use crate::host::tree::{self, Attributes, Entry, FirstPaths, Walk};
use crate::volume::Result;

pub fn send_file(wire: &mut Wire, file: &File) -> Result<()> {
    let mut sender = Sender::new(wire);
    sender.file(OsStr::new(""), file, None)?;
    sender.offer(true)
}

/// Mount points are sent empty.
pub fn send_tree(wire: &mut Wire, root: &File) -> Result<()> {
    let (mut sender, mut linked) = (Sender::new(wire), FirstPaths::default());
    let top = || Entry::open(root.as_fd(), ".");
    let mut walk = top().and_then(Walk::new).doing(|| "open the volume's folder".into())?;
    while let Some(step) = walk.step().doing(|| format!("list {:?}", walk.describe(".")))? {
        match step {
            tree::Step::Found(name) => sender.entry(&mut walk, &mut linked, &name)?,
            tree::Step::Left(name) => {
                let found = walk.open(&name).map(|found| found.filter(Entry::is_directory));
                let attributes = found.and_then(|found| found.map(|entry| entry.attributes()).transpose());
                sender.leave(attributes.doing(|| format!("examine {:?}", walk.describe(&name)))?)?;
            }
        }
    }
    sender.leave(Some(top().and_then(|top| top.attributes()).doing(|| "examine the volume's folder".into())?))?;
    sender.offer(true)
}

/// The data of a batch, kept so that what is sent is what the digests were made of.
struct Held {
    data: Vec<u8>,
    chunks: Vec<Range<usize>>,
}

impl Held {
    fn new() -> Self {
        Self { data: vec![0; BATCH_BYTES], chunks: Vec::new() }
    }

    fn length(&self) -> usize {
        self.chunks.last().map_or(0, |chunk| chunk.end)
    }
}

struct Sender<'a> {
    wire: &'a mut Wire,
    steps: Vec<Step>,
    step_bytes: usize,
    held: Held,
    /// The batch that awaits its answer.
    offered: Option<Held>,
}

impl<'a> Sender<'a> {
    fn new(wire: &'a mut Wire) -> Self {
        Self { wire, steps: Vec::new(), step_bytes: 0, held: Held::new(), offered: None }
    }

    fn entry(&mut self, walk: &mut Walk, linked: &mut FirstPaths, name: &OsStr) -> Result<()> {
        let reading = |walk: &Walk| format!("read {:?}", walk.describe(name));
        let Some(entry) = walk.open(name).doing(|| reading(walk))? else { return Ok(()) };
        let sent_name = name.as_bytes().to_vec();
        if walk.is_mount_point(&entry) {
            let end = Leave { attributes: Some(Attributes::basic(entry.stat).into()) };
            let steps = match entry.is_directory() {
                true => [Kind::Enter(sent_name), Kind::Leave(end)],
                false => [Kind::Open(Open { name: sent_name, length: 0 }), Kind::Close(end)],
            };
            return steps.into_iter().try_for_each(|step| self.push(step));
        }
        if entry.is_directory() {
            let entered = unless_gone(walk.enter(name, entry)).doing(|| reading(walk))?;
            return entered.map_or(Ok(()), |()| self.push(Kind::Enter(sent_name)));
        }
        if let Some(first) = linked.get(&entry) {
            let path = first.iter().map(|part| part.as_bytes().to_vec()).collect();
            return self.push(Kind::Link(Link { name: sent_name, path }));
        }
        linked.insert(&entry, walk, name);
        let attributes = entry.attributes().doing(|| reading(walk))?;
        if entry.kind() == FileType::RegularFile {
            return self.file(name, &entry.read().doing(|| reading(walk))?.into(), Some(attributes));
        }
        let (target, device) = match tree::Special::of(&entry).doing(|| reading(walk))? {
            tree::Special::Symlink(target) => (target.into_encoded_bytes(), 0),
            tree::Special::Node(device) => (Vec::new(), device),
        };
        self.push(Kind::Special(Special { name: sent_name, attributes: Some(attributes.into()), target, device }))
    }

    fn file(&mut self, name: &OsStr, file: &File, attributes: Option<Attributes>) -> Result<()> {
        let map = DataMap::of(file)?;
        self.push(Kind::Open(Open { name: name.as_bytes().into(), length: map.file_bytes }))?;
        for (offset, size) in map.pieces() {
            let start = self.held.length();
            let data = read_padded(file, offset, &mut self.held.data[start..start + size]);
            let data = data.doing(|| format!("read the volume's data {name:?}"))?;
            let digests = chunks::split(size).flat_map(|chunk| chunks::digest(&data[chunk])).collect();
            self.held.chunks.extend(chunks::split(size).map(|chunk| start + chunk.start..start + chunk.end));
            self.push(Kind::Span(Span { offset, length: size as u32, digests }))?;
        }
        self.push(Kind::Close(Leave { attributes: attributes.map(Into::into) }))
    }

    fn leave(&mut self, attributes: Option<Attributes>) -> Result<()> {
        self.push(Kind::Leave(Leave { attributes: attributes.map(Into::into) }))
    }

    /// Leaves room for one more span.
    fn push(&mut self, kind: Kind) -> Result<()> {
        let step = Step { kind: Some(kind) };
        self.step_bytes += step.encoded_len();
        self.steps.push(step);
        let is_full = self.steps.len() == BATCH_STEPS || self.held.length().max(self.step_bytes) + BUFFER > BATCH_BYTES;
        if is_full { self.offer(false) } else { Ok(()) }
    }

    fn offer(&mut self, is_last: bool) -> Result<()> {
        self.step_bytes = 0;
        self.wire.send(frame::Kind::Batch(Batch { steps: mem::take(&mut self.steps), is_last }))?;
        let mut spare = match self.offered.take() {
            Some(earlier) => supply(self.wire, &earlier).map(|()| earlier)?,
            None => Held::new(),
        };
        if is_last {
            return supply(self.wire, &self.held);
        }
        spare.chunks.clear();
        self.offered = Some(mem::replace(&mut self.held, spare));
        Ok(())
    }
}

fn supply(wire: &mut Wire, held: &Held) -> Result<()> {
    let frame::Kind::Wanted(wanted) = wire.receive()? else { return Err(out_of_step()) };
    let chunk = |index: Option<&u32>| held.chunks.get(*index? as usize);
    for run in wanted.chunks.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
        let (first, last) = chunk(run.first()).zip(chunk(run.last())).ok_or_else(out_of_step)?;
        held.data[first.start..last.end].chunks(BUFFER).try_for_each(|piece| wire.send_data(piece))?;
    }
    wire.advance(held.length() as u64)
}
