//! The limit on what an import holds in memory for the directories that it is inside. An export keeps to it too.

use super::{Attributes, Fault};

const MAX_HELD_BYTES: usize = 16 << 20;

/// For each depth, the bytes held for the directory there and all above it.
#[derive(Default)]
pub struct Nesting(Vec<usize>);

impl Nesting {
    /// Counts a directory in place of any that lay as deep or deeper. The root's depth is zero.
    pub fn enter(&mut self, depth: usize, directory: &Attributes) -> Result<(), Fault> {
        self.0.truncate(depth);
        let held = self.0.last().unwrap_or(&0) + directory.weight();
        if held > MAX_HELD_BYTES {
            return Err(Fault::Excess("the folders on one path have over 16 MiB of attributes, or number over 32,768"));
        }
        self.0.push(held);
        Ok(())
    }
}
