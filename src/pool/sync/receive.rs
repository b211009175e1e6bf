//! The side that keeps the copy. Nothing else may write to it meanwhile.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::chunks::{self, BATCH_STEPS, CHUNK, Digest, ZEROS};
use super::proto::step::Kind;
use super::proto::{Open, Span, Step, Wanted, frame};
use super::tree::Tree;
use super::wire::{Wire, out_of_step};
use crate::host::tree::contents::{BUFFER, Reserve, clear_range};
use crate::host::tree::{self, Attributes, Neighbours};
use crate::host::{Context, image, space};
use crate::volume::Result;

#[derive(Clone, Copy)]
pub struct ReceiveOptions {
    pub neighbours: Neighbours,
    /// Whether what is written is also read back from the disk. Without that, only a later pass verifies it.
    pub reads_back: bool,
}

/// Durable on return. `is_blank` says that `file` is known to hold only zeros.
pub fn receive_file(wire: &mut Wire, file: &File, is_blank: bool, options: ReceiveOptions) -> Result<()> {
    let own = file.try_clone().doing(writing)?;
    let mut receiver = Receiver::new(Target::File(Some((own, is_blank))), options);
    tree::while_writing_back(file, || receiver.run(wire))?;
    Ok(file.sync_all().doing(writing)?)
}

/// Fills the empty `root`, durably. Files of an `earlier` copy are taken over and brought up to date.
pub fn receive_tree(wire: &mut Wire, root: &File, earlier: Option<File>, options: ReceiveOptions) -> Result<()> {
    let mut tree = Tree::new(root, earlier).doing(writing)?;
    Receiver::new(Target::Tree(&mut tree), options).run(wire)?;
    Ok(tree.finish().doing(writing)?)
}

fn writing() -> String {
    "write the copy".into()
}

enum Target<'a> {
    /// With whether it is blank, until it is opened.
    File(Option<(File, bool)>),
    Tree(&'a mut Tree),
}

struct OpenFile {
    file: Rc<File>,
    is_blank: bool,
    is_device: bool,
    /// The part that no span has reached yet.
    rest: Range<u64>,
}

/// Neighbouring chunks whose bytes are on their way.
struct Run {
    file: Rc<File>,
    offset: u64,
    length: usize,
    digests: Vec<Digest>,
}

/// What is left to do of a batch once it has been compared.
#[derive(Default)]
struct Awaited {
    runs: Vec<Run>,
    wanted: Vec<u32>,
    chunk_count: u32,
    offered_bytes: u64,
    /// A write would change a file's time and clear its setuid bit, so attributes come last.
    closed: Vec<(OpenFile, Attributes)>,
}

struct Receiver<'a> {
    target: Target<'a>,
    open: Option<OpenFile>,
    buffer: Vec<u8>,
    reserve: Option<Reserve>,
    reads_back: bool,
}

impl<'a> Receiver<'a> {
    fn new(target: Target<'a>, ReceiveOptions { neighbours, reads_back }: ReceiveOptions) -> Self {
        let reserve = (neighbours == Neighbours::Some).then(Reserve::default);
        Self { target, open: None, buffer: vec![0; BUFFER], reserve, reads_back }
    }

    fn run(&mut self, wire: &mut Wire) -> Result<()> {
        let mut earlier = None;
        loop {
            let batch = match wire.receive()? {
                frame::Kind::Batch(batch) if batch.steps.len() <= BATCH_STEPS => batch,
                _ => return Err(out_of_step()),
            };
            let mut awaited = Awaited::default();
            batch.steps.into_iter().try_for_each(|step| self.step(step, &mut awaited)).doing(writing)?;
            wire.send(frame::Kind::Wanted(Wanted { chunks: std::mem::take(&mut awaited.wanted) }))?;
            earlier.take().map_or(Ok(()), |earlier| self.fill(wire, earlier))?;
            if batch.is_last {
                let is_whole = self.open.is_none() && !matches!(self.target, Target::File(Some(_)));
                return if is_whole { self.fill(wire, awaited) } else { Err(out_of_step()) };
            }
            earlier = Some(awaited);
        }
    }

    fn step(&mut self, step: Step, awaited: &mut Awaited) -> io::Result<()> {
        match (step.kind.ok_or_else(misplaced)?, self.open.take(), &mut self.target) {
            (Kind::Open(Open { name, length }), None, target) => {
                let (file, is_blank) = match target {
                    Target::File(file) => file.take().ok_or_else(misplaced)?,
                    Target::Tree(tree) => tree.open(&name)?,
                };
                self.reserve.iter_mut().try_for_each(|reserve| reserve.check(&file, 0))?;
                let (is_device, found) = (!file.metadata()?.is_file(), (&file).seek(SeekFrom::End(0))?);
                if found < length || found > length && !is_device {
                    file.set_len(length)?;
                }
                self.open = Some(OpenFile { file: file.into(), is_blank, is_device, rest: 0..length });
            }
            (Kind::Span(span), Some(mut open), _) => {
                open.compare(&span, &mut self.buffer, awaited)?;
                self.open = Some(open);
            }
            (Kind::Close(close), Some(open), _) => {
                open.clear(open.rest.clone())?;
                awaited.closed.extend(close.attributes.map(Attributes::try_from).transpose()?.map(|it| (open, it)));
            }
            (other, None, Target::Tree(tree)) => {
                self.reserve.iter_mut().try_for_each(|reserve| reserve.check(tree.root.as_fd(), 0))?;
                tree.step(other)?;
            }
            _ => return Err(misplaced()),
        }
        Ok(())
    }

    fn fill(&mut self, wire: &mut Wire, Awaited { runs, closed, offered_bytes, .. }: Awaited) -> Result<()> {
        for Run { file, offset, length, .. } in &runs {
            wire.receive_data(&mut self.buffer[..*length])?;
            self.reserve.iter_mut().try_for_each(|reserve| reserve.check(file, *length)).doing(writing)?;
            file.write_all_at(&self.buffer[..*length], *offset).doing(writing)?;
        }
        if self.reads_back {
            self.read_back(&runs).doing(|| "verify the copy".into())?;
        }
        if let Target::Tree(tree) = &self.target {
            closed.iter().try_for_each(|(open, it)| tree.close(&open.file, it, open.is_blank)).doing(writing)?;
        }
        wire.advance(offered_bytes)
    }

    fn read_back(&mut self, runs: &[Run]) -> io::Result<()> {
        let range = |run: &Run| run.offset..run.offset + run.length as u64;
        runs.iter().try_for_each(|run| tree::start_writing(&run.file, range(run)))?;
        for run in runs {
            tree::write_and_forget(&run.file, range(run))?;
            run.file.read_exact_at(&mut self.buffer[..run.length], run.offset)?;
            if !chunks::split(run.length).map(|chunk| chunks::digest(&self.buffer[chunk])).eq(run.digests.clone()) {
                return Err(io::Error::other(
                    "the disk returns other data than it was given; check it, and the memory",
                ));
            }
        }
        Ok(())
    }
}

impl OpenFile {
    fn compare(&mut self, span: &Span, buffer: &mut [u8], awaited: &mut Awaited) -> io::Result<()> {
        let (length, (digests, _)) = (span.length as usize, span.digests.as_chunks());
        let end = span.offset.checked_add(span.length.into()).filter(|end| *end <= self.rest.end);
        let is_sound = span.offset >= self.rest.start && digests.len() == length.div_ceil(CHUNK);
        let (end, found) = end.filter(|_| is_sound).zip(buffer.get_mut(..length)).ok_or_else(misplaced)?;
        self.clear(self.rest.start..span.offset)?;
        self.rest.start = end;
        if !self.is_blank {
            self.file.read_exact_at(found, span.offset)?;
        }
        let mut continues_run = false;
        for (chunk, &wanted) in chunks::split(length).zip(digests) {
            let differs = wanted != if self.is_blank { ZEROS } else { chunks::digest(&found[chunk.clone()]) };
            let (offset, is_sent) = (span.offset + chunk.start as u64, differs && wanted != ZEROS);
            if is_sent {
                awaited.wanted.push(awaited.chunk_count);
                match awaited.runs.last_mut().filter(|_| continues_run) {
                    Some(run) => {
                        run.length += chunk.len();
                        run.digests.push(wanted);
                    }
                    None => {
                        let (file, length) = (self.file.clone(), chunk.len());
                        awaited.runs.push(Run { file, offset, length, digests: vec![wanted] });
                    }
                }
            } else if differs {
                space::clear(&self.file, offset..offset + chunk.len() as u64)?;
            }
            continues_run = is_sent;
            awaited.chunk_count += 1;
        }
        awaited.offered_bytes += length as u64;
        Ok(())
    }

    /// Reserved space that was never written stays reserved.
    fn clear(&self, hole: Range<u64>) -> io::Result<()> {
        if self.is_blank || hole.is_empty() {
            return Ok(());
        }
        if self.is_device {
            return clear_range(&self.file, hole, || Ok(()));
        }
        image::for_each_piece(&self.file, hole, |piece| space::clear(&self.file, piece))
    }
}

pub(super) fn misplaced() -> io::Error {
    io::Error::other("the other node sent a step that is out of place")
}
