//! Sizes as people type and read them.

use bytesize::ByteSize;

use crate::volume::Size;

/// As in Kubernetes, `G` is 1000³ bytes and `Gi` is 1024³. Letter case, spaces and a final `B` do not matter.
pub fn parse(text: &str) -> Result<Size, &'static str> {
    let bytes = text.trim().parse::<ByteSize>().ok().and_then(|size| i64::try_from(size.0).ok());
    bytes.filter(|&bytes| bytes > 0).map(|bytes| Size(bytes.unsigned_abs())).ok_or("write a size such as 10G or 512MiB")
}

pub fn show(size: Size) -> String {
    ByteSize(size.0).display().iec().to_string()
}
