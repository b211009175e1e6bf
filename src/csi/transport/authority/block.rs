//! One header block: gathered from a HEADERS frame and its CONTINUATION frames, then written out anew.

use bytes::BytesMut;
use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;

use super::Malformed;
use super::frame::{CONTINUATION, END_HEADERS, END_STREAM, HEADERS, Head, MAX_FRAME_BYTES, PADDED, PRIORITY};

/// The limit on a block, both as sent and as decoded. It lies above the server's own limit of 16 KiB, which fails one
/// call and not the whole connection.
pub const MAX_BLOCK_BYTES: usize = 1 << 16;

const PRIORITY_BYTES: usize = 5;
const LITERAL_WITHOUT_INDEXING: u8 = 0;

pub struct Block {
    pub stream: u32,
    flags: u8,
    priority: Vec<u8>,
    compressed: Vec<u8>,
}

impl Block {
    /// Starts from a HEADERS frame, and drops its padding (RFC 9113, section 6.2).
    pub fn start(head: Head, mut payload: &[u8]) -> Result<Self, Malformed> {
        if head.has(PADDED) {
            let (&padding, rest) = payload.split_first().ok_or(Malformed::Truncated)?;
            payload = &rest[..rest.len().checked_sub(padding.into()).ok_or(Malformed::Truncated)?];
        }
        let priority_bytes = if head.has(PRIORITY) { PRIORITY_BYTES } else { 0 };
        let (priority, fragment) = payload.split_at_checked(priority_bytes).ok_or(Malformed::Truncated)?;
        let flags = head.flags & (END_STREAM | PRIORITY);
        Ok(Self { stream: head.stream, flags, priority: priority.to_vec(), compressed: fragment.to_vec() })
    }

    pub fn extend(mut self, fragment: &[u8]) -> Result<Self, Malformed> {
        if self.compressed.len() + fragment.len() > MAX_BLOCK_BYTES {
            return Err(Malformed::BlockTooLarge);
        }
        self.compressed.extend_from_slice(fragment);
        Ok(self)
    }

    /// Writes the block with a harmless `:authority`. Every field becomes a plain literal, so the server's HPACK
    /// table stays empty and need not follow the client's.
    pub fn rewrite(self, decoder: &mut Decoder<'_>, output: &mut BytesMut) -> Result<(), Malformed> {
        let mut payload = self.priority;
        decoder.decode_with_cb(&self.compressed, |name, value| {
            // One byte can stand for a whole table entry, so stop copying at the limit.
            if payload.len() <= MAX_BLOCK_BYTES {
                payload.push(LITERAL_WITHOUT_INDEXING);
                put_string(&mut payload, &name);
                put_string(&mut payload, if *name == *b":authority" { b"localhost" } else { &value });
            }
        })?;
        if payload.len() > MAX_BLOCK_BYTES {
            return Err(Malformed::BlockTooLarge);
        }

        let (mut kind, mut flags, mut rest) = (HEADERS, self.flags, payload.as_slice());
        while flags & END_HEADERS == 0 {
            let (fragment, later) = rest.split_at(rest.len().min(MAX_FRAME_BYTES));
            let end = if later.is_empty() { END_HEADERS } else { 0 };
            Head { length: fragment.len(), kind, flags: flags | end, stream: self.stream }.write(output);
            output.extend_from_slice(fragment);
            (kind, flags, rest) = (CONTINUATION, end, later);
        }
        Ok(())
    }
}

/// A string without Huffman coding (RFC 7541, section 5.2).
fn put_string(output: &mut Vec<u8>, text: &[u8]) {
    output.extend(encode_integer(text.len(), 7));
    output.extend_from_slice(text);
}
