//! A command that `xfs_io` runs on the root folder of a new mount.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use crate::host::{Context, Result, Tool};

const XFS_IO: Tool = Tool { name: "xfs_io", package: "xfsprogs" };
/// These set what new files inherit. Other commands can open and write any file on the node.
const ALLOWED: [&str; 4] = ["extsize", "cowextsize", "chattr", "chproj"];

pub struct XfsCommand(String);

impl XfsCommand {
    pub const SYNTAX: &str = "one of xfs_io's commands extsize, cowextsize, chattr and chproj, such as extsize 2m";

    pub fn parse(text: &str) -> Option<Self> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || " +-".contains(c));
        (is_plain && ALLOWED.contains(&text.split_whitespace().next()?)).then(|| Self(text.to_owned()))
    }

    pub fn run(&self, root: &File) -> Result<()> {
        // The mount has no path yet. A recursive command would stop at the link itself, hence the dot.
        let process = fs::canonicalize(Path::new("/proc/self")).doing(|| "find this process in /proc".into())?;
        XFS_IO.run(&["-c", &self.0], process.join(format!("fd/{}/.", root.as_raw_fd())))
    }
}
