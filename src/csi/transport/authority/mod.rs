//! Replaces the `:authority` of each request in the bytes that a client sends.
//!
//! Python's grpcio and the kubelet's plugin watcher send the socket's path there, raw or percent-encoded. The `h2`
//! crate resets such a stream before any service sees it, and has no setting to allow it.

mod block;
mod frame;
#[cfg(test)]
mod tests;

use bytes::BytesMut;
use loona_hpack::Decoder;
use loona_hpack::decoder::DecoderError;

use block::{Block, MAX_BLOCK_BYTES};
pub use frame::MAX_FRAME_BYTES;
use frame::{CONTINUATION, END_HEADERS, HEADERS, Head};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The size of HPACK table that the server allows, which is the protocol's default.
const MAX_TABLE_BYTES: usize = 4096;

/// A fault after which the connection cannot go on.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("a frame is larger than {MAX_FRAME_BYTES} bytes")]
    FrameTooLarge,
    #[error("the headers of a call are larger than {MAX_BLOCK_BYTES} bytes")]
    BlockTooLarge,
    #[error("a HEADERS frame is too short for its padding or priority")]
    Truncated,
    #[error("the frames of a header block are out of order")]
    OutOfOrder,
    #[error("a header block cannot be decoded: {0}")]
    Compression(#[from] DecoderError),
}

/// Rewrites header blocks and passes everything else through, for the server to judge.
pub struct Rewriter {
    state: State,
    /// What has arrived of the frame header or payload that `state` waits for.
    gathered: Vec<u8>,
    unfinished: Option<Block>,
    decoder: Decoder<'static>,
}

#[derive(Clone, Copy)]
enum State {
    Passing { remaining: usize },
    Head,
    Fragment(Head),
}

impl Rewriter {
    pub fn new() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE_BYTES);
        Self { state: State::Passing { remaining: PREFACE.len() }, gathered: Vec::new(), unfinished: None, decoder }
    }

    /// Takes at least one byte from the front of a non-empty `input`, and returns how many.
    ///
    /// A step ends with its frame at the latest, which bounds what it adds to `output`.
    pub fn step(&mut self, input: &[u8], output: &mut BytesMut) -> Result<usize, Malformed> {
        let wanted = match self.state {
            State::Passing { remaining } => remaining,
            State::Head => Head::BYTES - self.gathered.len(),
            State::Fragment(head) => head.length - self.gathered.len(),
        };
        let taken = &input[..wanted.min(input.len())];
        if let State::Passing { remaining } = &mut self.state {
            *remaining -= taken.len();
            output.extend_from_slice(taken);
        } else {
            self.gathered.extend_from_slice(taken);
        }
        while let Some(next) = self.next_state(output)? {
            self.state = next;
            self.gathered.clear();
        }
        Ok(taken.len())
    }

    /// Acts on the current state if it has all its bytes.
    fn next_state(&mut self, output: &mut BytesMut) -> Result<Option<State>, Malformed> {
        match (self.state, self.gathered.first_chunk()) {
            (State::Passing { remaining: 0 }, _) => Ok(Some(State::Head)),
            (State::Head, Some(&head)) => self.begin_frame(Head::parse(head), output).map(Some),
            (State::Fragment(head), _) if self.gathered.len() == head.length => {
                self.add_fragment(head, output).map(|()| Some(State::Head))
            }
            _ => Ok(None),
        }
    }

    fn begin_frame(&self, head: Head, output: &mut BytesMut) -> Result<State, Malformed> {
        let continued_stream = (head.kind == CONTINUATION).then_some(head.stream);
        if continued_stream != self.unfinished.as_ref().map(|block| block.stream) {
            Err(Malformed::OutOfOrder)
        } else if !matches!(head.kind, HEADERS | CONTINUATION) {
            head.write(output);
            Ok(State::Passing { remaining: head.length })
        } else if head.length > MAX_FRAME_BYTES {
            Err(Malformed::FrameTooLarge)
        } else {
            Ok(State::Fragment(head))
        }
    }

    fn add_fragment(&mut self, head: Head, output: &mut BytesMut) -> Result<(), Malformed> {
        let block = match self.unfinished.take() {
            Some(block) => block.extend(&self.gathered)?,
            None => Block::start(head, &self.gathered)?,
        };
        if head.has(END_HEADERS) {
            return block.rewrite(&mut self.decoder, output);
        }
        self.unfinished = Some(block);
        Ok(())
    }
}
