//! What can be wrong with a stream.

use std::io;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the input is not a tar archive; give what `stowage volume export` or `tar -c` wrote")]
    NotTar,
    #[error("the input starts with zeros, or is an archive with no member; check what wrote it, or use another backup")]
    Empty,
    #[error("the input is compressed twice, or not with gzip, zstd, xz or bzip2; pipe it through `{0} -dc`")]
    Compressed(&'static str),
    #[error(
        "the archive cannot be decompressed ({0}); copy it again, or if that takes over 128 MiB of memory, decompress \
         it first"
    )]
    Undecodable(String),
    #[error(
        "an ACL in the archive names {0:?}, whose id the archive does not give; make it with bsdtar, or with \
         `tar --xattrs` in place of --acls"
    )]
    NameInAcl(String),
    #[error("the archive is cut short; check that the command that wrote it succeeded, and copy it again")]
    Cut,
    #[error("the archive is corrupt ({0}); copy it again, or use another backup")]
    Corrupt(&'static str),
    #[error("the archive has {0}, which stowage does not read; make it with `tar --format=posix --xattrs -S -c`")]
    Unsupported(&'static str),
    #[error("{0}, which no import takes; remove some")]
    Excess(&'static str),
    #[error("{0}, and could lead out of the volume; make the archive with `tar -C FOLDER -c .`")]
    Escape(&'static str),
}

impl Fault {
    /// Why a stream that starts with these bytes has no tar header.
    pub(super) fn of_start(bytes: &[u8]) -> Option<Self> {
        let magics: [(&[u8], _); 9] = [
            (b"\x1f\x8b", "gzip"),
            (b"\x1f\x9d", "gzip"),
            (b"\x28\xb5\x2f\xfd", "zstd"),
            (b"\xfd7zXZ", "xz"),
            (b"\x5d\0\0", "xz"),
            (b"BZh", "bzip2"),
            (b"\x04\x22\x4d\x18", "lz4"),
            (b"LZIP", "lzip"),
            (b"\x89LZO", "lzop"),
        ];
        magics.into_iter().find(|(magic, _)| bytes.starts_with(magic)).map(|(_, tool)| Self::Compressed(tool))
    }

    pub fn behind(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        Self::new(io::ErrorKind::InvalidData, fault)
    }
}
