//! The `local` backend: pools on each node, and controllers that send each call to the node that it concerns.

mod locating;
mod mount_marks;
mod moves;
mod naming;
mod placement;
mod pool_notes;
mod router;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mount_marks::MountMarks;
use moves::Mover;
use pool_notes::PoolNotes;
use router::Router;

use super::{Backend, Context, Definition, pooled};
use crate::host::lock::Sharing;
use crate::host::{Namespace, Watchdog};
use crate::peers::Peering;
use crate::pool::{self, Key, Lock, Pool, Pools, Scope};
use crate::settings;
use crate::volume::{AccessMode, Features, NodeLabel, Result};

/// How long an unmount waits for the pool's filesystem before it leaves the volume marked.
const UNMARK_TIME: Duration = Duration::from_secs(2);

pub const DEFINITION: Definition = Definition {
    features: Features { is_node_local: true, ..Features::BASE },
    log_level: || None,
    build: |context| Box::pin(async { build(context) }),
};

fn build(context: Context) -> settings::Result<Backend> {
    if context.peering.is_none() && !context.forgotten.is_empty() {
        return Err("--forget-nodes is for a controller with peers; give --peers as well".into());
    }
    let (node, lasting_folder) = (context.node_id()?.label(), Some(context.lasting_folder.clone()));
    let scope_at =
        |path| scope(path, node.clone(), context.mode.serves_node(), context.namespace.clone(), lasting_folder.clone());
    let home = Pool::new(context.pool.into(), node.clone(), scope_at(context.pool.into()), context.namespace.clone());
    let pools = Pools::new(pooled::configure(&context, home), &context.extra_pools, &context.lasting_folder, scope_at);
    let (orchestrator, moves_volumes) = (context.orchestrator.clone(), context.mode.serves_controller());
    let alone = pools.has_extras().then(|| Peering::alone(context.driver, pools.clone()));
    let backend = pooled::build(context, pools, |cluster| Arc::new(Router(cluster)))?;
    let cluster = backend.cluster.clone().or(alone).filter(|_| moves_volumes);
    Ok(Backend { moves: cluster.map(|cluster| Arc::new(Mover::start(cluster, orchestrator)) as _), ..backend })
}

/// The pool, for a process that only looks at it.
pub fn pool(path: PathBuf, node: NodeLabel, namespace: Namespace) -> Pool {
    Pool::new(path.clone(), node.clone(), scope(path, node, false, namespace.clone(), None), namespace)
}

/// `lasting_folder` is one outside the pool that outlasts the process, where the pool's existence is noted.
fn scope(
    path: PathBuf,
    node: NodeLabel,
    serves_node: bool,
    namespace: Namespace,
    lasting_folder: Option<PathBuf>,
) -> Arc<dyn Scope> {
    let (notes, marks) = (PoolNotes::new(path.clone(), lasting_folder).into(), MountMarks { pool: path, namespace });
    Arc::new(OneNode { node, serves_node, notes, marks, watchdog: Watchdog::default() })
}

struct OneNode {
    node: NodeLabel,
    serves_node: bool,
    notes: Arc<PoolNotes>,
    marks: MountMarks,
    watchdog: Watchdog,
}

/// Entries change only under their locks, so each unlock notes whether the pool now holds data.
struct NoteDataAtEnd(Arc<PoolNotes>);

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
        Ok(self.notes.expect_another(found))
    }

    fn on_open(&self, _: &File, id: &str) -> Result<()> {
        self.notes.record(id);
        if self.serves_node {
            let marks = self.marks.clone();
            warn_of_marks(marks.set_all());
            std::thread::spawn(move || warn_of_marks(marks.clear_stale()));
        }
        Ok(())
    }

    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        let lock = pool::try_kernel_lock(pool, key, sharing)?;
        if *key == Key::of_marker() {
            return Ok(lock);
        }
        Ok(lock.map(|lock| Box::new((NoteDataAtEnd(self.notes.clone()), lock)) as Lock))
    }

    fn note_mount(&self, _: &Pool, key: &Key, _: &Path, _: AccessMode, _: bool) -> Result<()> {
        self.marks.set(key)
    }

    fn note_unmount(self: Arc<Self>, pool: &Pool, key: Key) -> Result<()> {
        let (marks, marked) = (self.marks.clone(), key.clone());
        let _ = self.watchdog.run(UNMARK_TIME, move || warn_of_marks(marks.clear_if_unmounted(&marked)));
        pool.release_devices(&key)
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
