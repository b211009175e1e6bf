//! Files that a workload wrote beside its volume, and that stowage has kept for someone to look at.

use std::path::Path;

use super::finding::shell_word;
use super::patience::Patience;
use super::{Check, Finding, propagation};
use crate::admin::Admin;
use crate::host::container::Container;
use crate::host::files;

pub const RESCUED: Check = Check("volumes.rescued");

static READING: Patience = Patience::of_seconds(5);

pub fn check(folder: &Path) -> Finding {
    match files::exists(folder).and_then(|exists| if exists { files::names_in(folder) } else { Ok(Vec::new()) }) {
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

/// A node with no pool keeps them in the folder that its orchestrator gives it.
pub async fn without_pool(admin: &Admin, container: Option<&Container>) -> Vec<Finding> {
    if admin.node.is_none() || admin.pool.is_some() {
        return Vec::new();
    }
    let Some(folder) = propagation::kubelet_folder(admin).or_else(|| container?.lasting_folder()) else {
        return vec![RESCUED.skipped("cannot tell: look for a folder named rescued beside the driver's socket")];
    };
    let namespace = admin.namespace.clone();
    RESCUED.or_cannot_tell(READING.run(move || namespace.enter(|| Ok(vec![check(&folder.join("rescued"))]))).await)
}
