//! Undoes the compression of an archive. Its first bytes say which it has, as they do for tar.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;

use super::reader::header;
use super::{BLOCK, Block, Fault};

/// The most history that a stream may have a decoder keep: 128 MiB, which every level of zstd and xz keeps to.
const MAX_WINDOW_LOG: u32 = 27;
/// That, and room for the decoder's own tables.
const MAX_XZ_KIB: u32 = (1 << (MAX_WINDOW_LOG - 10)) + 1024;

#[derive(Clone, Copy)]
enum Method {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

impl Method {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            // A member's name may start like any of the others.
            _ if <&Block>::try_from(start).is_ok_and(|block| header(block).is_ok()) => None,
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(Self::Xz),
            // The second is a frame to skip, which pzstd starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// Decodes one compressed stream, and takes no byte beyond it.
enum Decoder<R: BufRead> {
    Gzip(GzDecoder<R>),
    Bzip2(BzDecoder<R>),
    Xz(Box<XzReader<R>>),
    Zstd(zstd::Decoder<'static, R>),
}

impl<R: BufRead> Decoder<R> {
    fn new(method: Method, input: R) -> io::Result<Self> {
        Ok(match method {
            Method::Gzip => Self::Gzip(GzDecoder::new(input)),
            Method::Bzip2 => Self::Bzip2(BzDecoder::new(input)),
            Method::Xz => Self::Xz(XzReader::new_mem_limit(input, false, MAX_XZ_KIB).into()),
            Method::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Self::Zstd(decoder)
            }
        })
    }

    fn output(&mut self) -> &mut dyn Read {
        match self {
            Self::Gzip(decoder) => decoder,
            Self::Bzip2(decoder) => decoder,
            Self::Xz(decoder) => decoder,
            Self::Zstd(decoder) => decoder,
        }
    }

    fn into_input(self) -> R {
        match self {
            Self::Gzip(decoder) => decoder.into_inner(),
            Self::Bzip2(decoder) => decoder.into_inner(),
            Self::Xz(decoder) => decoder.into_inner(),
            Self::Zstd(decoder) => decoder.finish(),
        }
    }
}

/// Any number of streams, as parallel compressors write, and then zeros, as bsdtar writes to a pipe.
struct Streams<R: BufRead> {
    method: Method,
    /// `None` at the end of the input.
    current: Option<Decoder<R>>,
}

impl<R: BufRead> Streams<R> {
    fn decode(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = self.current.as_mut().filter(|_| !buffer.is_empty()) {
            if let count @ 1.. = decoder.output().read(buffer)? {
                return Ok(count);
            }
            if let Some(mut input) = self.current.take().map(Decoder::into_input)
                && has_more_than_zeros(&mut input)?
            {
                self.current = Some(Decoder::new(self.method, input)?);
            }
        }
        Ok(0)
    }
}

impl<R: BufRead> Read for Streams<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decode(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Fault::Cut.into(),
            _ => Fault::Undecodable(error.to_string()).into(),
        })
    }
}

/// Skips the zeros.
fn has_more_than_zeros(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let ahead = input.fill_buf()?;
        match ahead.iter().take_while(|byte| **byte == 0).count() {
            0 => return Ok(!ahead.is_empty()),
            zeros => input.consume(zeros),
        }
    }
}

/// Input that is not compressed passes as it is. A stream's own checksum is verified when its end is read.
pub fn decompress(mut input: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut start = Vec::new();
    input.by_ref().take(BLOCK as u64).read_to_end(&mut start)?;
    let method = Method::of(&start);
    let input = Cursor::new(start).chain(input);
    Ok(match method {
        Some(method) => Box::new(Streams { method, current: Some(Decoder::new(method, BufReader::new(input))?) }),
        None => Box::new(input),
    })
}
