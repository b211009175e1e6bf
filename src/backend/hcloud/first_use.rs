//! The proof that a volume is new, which spares reading all of it before it is formatted.
//!
//! The controller says in the publish context that the volume was never attached before. The orchestrator repeats that
//! context while the attachment lasts, so the node trusts it once, and keeps a file for each disk it has opened.

use std::path::Path;

use super::model::Action;
use super::scsi;
use crate::host::{self, files};

/// The key in the publish context.
pub const NEVER_ATTACHED: &str = "stowage.csi/never-attached";

/// How often a volume has been attached, failed tries aside. `None` if the history does not reach back to its creation,
/// or holds an action that could have given it content.
pub fn times_attached(history: &[Action]) -> Option<usize> {
    let history: Vec<_> = history.iter().filter(|action| action.status != "error").collect();
    let count = |command: &str| history.iter().filter(|action| action.command == command).count();
    let (created, attached) = (count("create_volume"), count("attach_volume"));
    let harmless = count("resize_volume") + count("change_protection");
    (created == 1 && created + attached + harmless == history.len()).then_some(attached)
}

/// Records that this node opens the disk, and says whether it is the first time.
pub fn record_opening(lasting_folder: &Path, volume: u64) -> host::Result<bool> {
    let folder = lasting_folder.join("opened");
    let record = folder.join(volume.to_string());
    if files::exists(&record)? {
        return Ok(false);
    }
    files::make_private_folder(&folder)?;
    for other in files::names_in(&folder)?.iter().filter_map(|name| name.parse().ok()) {
        if scsi::find(other, &scsi::usual_link(other))?.is_none() {
            files::remove(&folder.join(other.to_string()))?;
        }
    }
    files::write(&record, b"")?;
    files::sync(&folder)?;
    files::sync(lasting_folder).map(|()| true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_history_of_known_actions_is_counted() {
        let times = |commands: &[&str]| {
            let action = |name| Action { id: 1, command: String::from(name), status: "success".into(), error: None };
            times_attached(&commands.iter().copied().map(action).collect::<Vec<_>>())
        };

        assert_eq!(times(&["create_volume", "resize_volume"]), Some(0));
        assert_eq!(times(&["create_volume", "attach_volume"]), Some(1));
        for history in [&[][..], &["resize_volume"], &["create_volume", "detach_volume"], &["create_volume", "restore"]]
        {
            assert_eq!(times(history), None, "{history:?}");
        }
    }
}
