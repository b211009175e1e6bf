//! Entries on their way to another node or pool. `docs/architecture.md` follows a move through its steps.
//!
//! The node that a volume leaves keeps the move's phase, and alone decides it. The other builds a draft, and puts it in
//! place only when told that the first has handed over.

mod copy;
mod error;
mod evacuation;
mod header;
mod incoming;
mod outgoing;
mod signpost;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use error::MoveError;
pub use evacuation::Standing;
pub use incoming::Pass;
use serde::de::DeserializeOwned;

use super::{OpenPool, record, reserve};
use crate::host::{Progress, files};
use crate::volume::{Error, MoveId, Mutex, Result};

/// The pass that is running for each move, whether this node sends or receives it.
#[derive(Default)]
pub struct Passes(Mutex<BTreeMap<MoveId, Arc<Progress>>>);

impl Passes {
    fn begin(&self, id: &MoveId, progress: Arc<Progress>) {
        self.0.lock().insert(id.clone(), progress).inspect(|earlier| earlier.cancel());
    }

    fn cancel(&self, id: &MoveId) {
        self.0.lock().remove(id).inspect(|pass| pass.cancel());
    }

    fn done_and_total(&self, id: &MoveId) -> (u64, u64) {
        self.0.lock().get(id).map_or((0, 0), |pass| pass.done_and_total())
    }
}

/// Runs a pass on a thread that a shutdown does not wait for, since the next pass goes on from whatever it left.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(work()).is_ok());
    outcome.await.map_err(|_| MoveError::Panicked)?
}

/// A note that cannot be read may be all that keeps a second copy from being written, so that is an error.
fn read_note<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let damaged = |cause: serde_json::Error| Error::from(MoveError::BadNote(path.to_owned(), cause));
    files::read(path)?.map(|json| serde_json::from_slice(&json).map_err(damaged)).transpose()
}

impl OpenPool<'_> {
    /// Durable on return. It works on a full pool, which is a reason to move.
    fn write_note(&self, path: &Path, note: &impl serde::Serialize) -> Result<()> {
        let json = record::encode(note)?;
        reserve::spend_if_full(&self.folder, || {
            path.parent().map_or(Ok(()), files::make_lasting_folder)?;
            Ok(files::replace(path, &json)?)
        })
    }
}

/// Unlike [`files::remove`], it does not mind if the folder above is missing too.
fn remove_if_any(path: &Path) -> Result<()> {
    if files::exists(path)? {
        files::remove(path)?;
        files::sync_parent(path)?;
    }
    Ok(())
}
