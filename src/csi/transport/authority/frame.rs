//! The HTTP/2 frame header (RFC 9113, section 4.1).

use bytes::{BufMut, BytesMut};

/// The largest payload that the server accepts, which is the protocol's default.
pub const MAX_FRAME_BYTES: usize = 1 << 14;

pub const HEADERS: u8 = 0x1;
pub const CONTINUATION: u8 = 0x9;

pub const END_STREAM: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;
pub const PADDED: u8 = 0x8;
pub const PRIORITY: u8 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl Head {
    pub const BYTES: usize = 9;

    pub fn parse(bytes: [u8; Self::BYTES]) -> Self {
        let [high, middle, low, kind, flags, stream @ ..] = bytes;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        // The stream's top bit is reserved, and receivers must ignore it.
        Self { length, kind, flags, stream: u32::from_be_bytes(stream) & (u32::MAX >> 1) }
    }

    pub fn write(self, output: &mut BytesMut) {
        output.put_uint(self.length as u64, 3);
        output.put_slice(&[self.kind, self.flags]);
        output.put_u32(self.stream);
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}
