//! Files that a workload wrote beside its volume, and that stowage has kept for someone to look at.

use std::path::Path;

use super::{Check, Finding, shell_word};
use crate::host::files;

pub const RESCUED: Check = Check("volumes.rescued");

pub fn rescued(folder: &Path) -> Finding {
    match files::names_if_any(folder) {
        Ok(names) if names.is_empty() => RESCUED.ok("no rescued files wait"),
        Ok(names) => {
            let count = names.len();
            let problem =
                format!("files that were written while a volume was not mounted wait in {folder:?} (sets: {count})");
            let fix =
                format!("look with `ls -lR {}`, copy back what you need, and delete the rest", shell_word(folder));
            RESCUED.warning(problem, fix).about(folder.display())
        }
        Err(error) => RESCUED.cannot_tell(error),
    }
}
