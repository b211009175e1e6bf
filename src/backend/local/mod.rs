//! The `local` backend: a pool on each node, and controllers that send each call to the node that it concerns.

mod mount_marks;
mod naming;
mod placement;
mod router;
mod witness;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mount_marks::MountMarks;
pub use router::Router;
use witness::Witnesses;

use super::pool::{self, Key, Lock, Pool, Scope};
use crate::host::lock::Sharing;
use crate::host::{Namespace, Watchdog};
use crate::volume::{NodeLabel, Result};

/// How long an unmount waits for the pool's filesystem before it leaves the volume marked.
const UNMARK_TIME: Duration = Duration::from_secs(2);

/// `lasting_folder` is one outside the pool that outlasts the process, where the pool's existence is noted.
pub fn pool(
    path: PathBuf,
    node: NodeLabel,
    serves_node: bool,
    namespace: Namespace,
    lasting_folder: Option<PathBuf>,
) -> Pool {
    let scope = OneNode {
        node: node.clone(),
        serves_node,
        witnesses: Witnesses::new(path.clone(), lasting_folder).into(),
        marks: MountMarks { pool: path.clone(), namespace: namespace.clone() },
        watchdog: Watchdog::default(),
    };
    Pool::new(path, node, Arc::new(scope), namespace)
}

struct OneNode {
    node: NodeLabel,
    serves_node: bool,
    witnesses: Arc<Witnesses>,
    marks: MountMarks,
    watchdog: Watchdog,
}

/// Entries come and go only under their locks, so the end of one is when the pool may have filled or emptied.
struct NoteDataAtEnd(Arc<Witnesses>);

impl Drop for NoteDataAtEnd {
    fn drop(&mut self) {
        self.0.note_data();
    }
}

impl Scope for OneNode {
    fn owner(&self) -> Option<&NodeLabel> {
        Some(&self.node)
    }

    fn serves_node(&self) -> bool {
        self.serves_node
    }

    fn expects_another_pool(&self, found: Option<&str>) -> Result<bool> {
        Ok(self.witnesses.expect_another(found))
    }

    fn note_pool(&self, id: &str) {
        self.witnesses.record(id);
        if self.serves_node {
            let marks = self.marks.clone();
            warn_of_marks(marks.set_all());
            std::thread::spawn(move || warn_of_marks(marks.clear_stale()));
        }
    }

    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        let lock = pool::try_kernel_lock(pool, key, sharing)?;
        if *key == Key::of_marker() {
            return Ok(lock);
        }
        Ok(lock.map(|lock| Box::new((NoteDataAtEnd(self.witnesses.clone()), lock)) as Lock))
    }

    fn check_images_are_safe(&self) -> Result<()> {
        Ok(())
    }

    fn note_mount(&self, key: &Key) -> Result<()> {
        self.marks.set(key)
    }

    fn note_unmount(&self, key: &Key) {
        let (marks, key) = (self.marks.clone(), key.clone());
        let _ = self.watchdog.run(UNMARK_TIME, move || warn_of_marks(marks.clear_if_unmounted(&key)));
    }

    fn use_elsewhere(&self, key: &Key) -> Result<Option<String>> {
        if self.serves_node {
            return self.marks.use_in_other_namespace(key);
        }
        let node = &self.node;
        let place = || format!("on node {node} (if it was unmounted by hand, restart that node's driver)");
        Ok(self.marks.is_set(key)?.then(place))
    }
}

fn warn_of_marks(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "cannot note in the pool which volumes are mounted");
    }
}
