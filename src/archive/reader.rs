//! Reading and verifying a stream from stowage or from another tar.

use std::io::{self, Read};

use tar::{EntryType, Header};

use super::acl::Names;
use super::decode::{self, Extensions};
use super::pax::Records;
use super::{BLOCK, Block, Checksum, Fault, LABEL, Member, SEAL, check_extension_size};
use crate::host::tree::contents::is_zero;

pub struct Reader<R> {
    input: R,
    pub checksum: Checksum,
    label: Option<Vec<u8>>,
    /// The first block, if it held no label.
    unread: Option<Block>,
    has_member: bool,
    /// The records that apply to every member from here on.
    global: Records,
    names: Names,
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R) -> io::Result<Self> {
        let mut start = Vec::new();
        input.by_ref().take(BLOCK as u64).read_to_end(&mut start)?;
        let first = Block::try_from(&start[..]).ok().filter(|block| is_zero(block) || header(block).is_ok());
        let unrecognised = if start.is_empty() { Fault::Cut } else { Fault::NotTar };
        let first = first.ok_or_else(|| Fault::of_start(&start).unwrap_or(unrecognised))?;
        let (checksum, global, names) = (Checksum::new(), Records::default(), Names::default());
        let mut reader = Self { input, checksum, label: None, unread: Some(first), has_member: false, global, names };
        reader.checksum.add(&first);
        if let Some(global) = header(&first).ok().filter(|header| header.entry_type() == EntryType::XGlobalHeader) {
            reader.label = reader.comment(global)?.strip_prefix(LABEL.as_bytes()).map(<[u8]>::to_vec);
            reader.unread = None;
        }
        Ok(reader)
    }

    /// `None` if stowage did not write the stream.
    pub fn label(&self) -> Option<&[u8]> {
        self.label.as_deref()
    }

    /// `None` once the stream has ended and proved whole. For a file, the caller must [`Self::fill`] all its extents.
    pub fn next_member(&mut self) -> io::Result<Option<Member>> {
        let mut extensions = Extensions::default();
        loop {
            let block = self.unread.take().map_or_else(|| self.block(), Ok)?;
            if is_zero(&block) {
                // A file that a crash has left as zeros would pass for an empty tar.
                return if self.has_member { self.check_end().map(|()| None) } else { Err(Fault::Empty.into()) };
            }
            let header = header(&block)?;
            match header.entry_type() {
                EntryType::XGlobalHeader => drop(self.comment(header)?),
                EntryType::XHeader => extensions.records = Records::parse(&self.extension(header)?)?,
                EntryType::GNULongName => extensions.long_name = Some(self.extension(header)?),
                EntryType::GNULongLink => extensions.long_link = Some(self.extension(header)?),
                kind if kind.as_byte() == decode::VOLUME_LABEL => extensions = Extensions::default(),
                _ => return self.member(header, extensions).map(Some),
            }
        }
    }

    fn member(&mut self, header: &Header, mut extensions: Extensions) -> io::Result<Member> {
        self.has_member = true;
        extensions.records.inherit(&self.global);
        let mut member = decode::member(header, &extensions, || self.block())?;
        if self.label.is_none() {
            decode::adapt(&mut member.attributes, header, &extensions.records, &mut self.names)?;
        }
        Ok(member)
    }

    pub fn fill(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        match self.input.read_exact(buffer) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Fault::Cut.into()),
            outcome => outcome.map(|()| self.checksum.add(buffer)),
        }
    }

    fn block(&mut self) -> io::Result<Block> {
        let (mut block, padding) = ([0; BLOCK], self.checksum.padding());
        self.fill(&mut block[..padding])?;
        self.fill(&mut block).map(|()| block)
    }

    fn extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let size = header.entry_size().map_err(|_| decode::BAD_NUMBER)?;
        check_extension_size(size)?;
        let mut bytes = vec![0; size as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Also keeps the records that apply to later members.
    fn comment(&mut self, global: &Header) -> io::Result<Vec<u8>> {
        let records = Records::parse(&self.extension(global)?)?;
        self.global.update_global(&records)?;
        Ok(records.get("comment").unwrap_or_default().to_vec())
    }

    /// Reads what follows the end mark's first block. Only zeros and a seal pass, as more members would be silently
    /// lost.
    fn check_end(&mut self) -> io::Result<()> {
        if !is_zero(&self.block()?) {
            return Err(Fault::Corrupt("a header is blank").into());
        }
        let (mut needs_seal, mut block) = (self.label.is_some(), Vec::new());
        loop {
            block.clear();
            if self.input.by_ref().take(BLOCK as u64).read_to_end(&mut block)? == 0 {
                return if needs_seal { Err(Fault::Cut.into()) } else { Ok(()) };
            }
            match &block {
                block if is_zero(block) => {}
                block if *block == self.checksum.seal() => needs_seal = false,
                block if needs_seal && block.len() < BLOCK => return Err(Fault::Cut.into()),
                block if needs_seal || block.starts_with(SEAL.as_bytes()) => {
                    return Err(Fault::Corrupt("its checksum does not match").into());
                }
                _ => return Err(Fault::Corrupt("data follows its end").into()),
            }
            self.checksum.add(&block);
        }
    }
}

pub fn header(block: &Block) -> Result<&Header, Fault> {
    let header = Header::from_byte_slice(block);
    let mut expected = header.clone();
    expected.set_cksum();
    let is_sound = header.cksum().is_ok_and(|sum| expected.cksum().ok() == Some(sum));
    if is_sound { Ok(header) } else { Err(Fault::Corrupt("a header's checksum does not match")) }
}
