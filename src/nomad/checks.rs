//! Whether the plugin sees Nomad's volumes, whether two of them are the same data, and whether its mounts arrive.

use std::collections::BTreeMap;
use std::path::Path;

use super::error::APPLY_POLICY;
use super::{Registration, Registrations, Task};
use crate::doctor::propagation::{self, PROPAGATION};
use crate::doctor::{Check, Finding};
use crate::host::mount::MountTable;
use crate::volume::{ControllerBackend, Result, VolumeId};

const VOLUMES: Check = Check("nomad.volumes");

pub async fn volumes(task: &Task, controller: Option<&dyn ControllerBackend>) -> Vec<Finding> {
    VOLUMES.or_cannot_tell(task.registrations().await.map(|registrations| match registrations {
        Registrations::Visible(all) => duplicates(&all, controller),
        Registrations::Hidden(why) => {
            vec![VOLUMES.warning(format!("the plugin cannot see Nomad's volumes: {why}"), APPLY_POLICY)]
        }
    }))
}

fn duplicates(all: &[Registration], controller: Option<&dyn ControllerBackend>) -> Vec<Finding> {
    let mut by_volume = BTreeMap::<_, Vec<_>>::new();
    for registration in all {
        by_volume.entry(VolumeId::made(registration.volume())).or_default().push(registration);
    }
    by_volume.retain(|id, holders| holders.len() > 1 && !controller.is_some_and(|it| it.is_foreign(id)));
    let findings = by_volume.into_iter().map(|(id, holders)| {
        let fix = "run `nomad volume deregister` on all but one, and give the others a clone or a new volume";
        VOLUMES.failure(format!("{} are the same data", Registration::list(holders)), fix).about(id)
    });
    VOLUMES.ok_unless(findings, format!("volumes in Nomad, each with data of its own: {}", all.len()))
}

/// Nomad mounts `<data_dir>/client/csi/<type>/<plugin id>` into the task, wherever the job says.
pub fn propagation() -> Result<Finding> {
    let is_for_staging = |above: &Path| above.ends_with("csi/node") || above.ends_with("csi/monolith");
    let table = MountTable::own()?;
    let Some(staging) = table.iter().find(|mount| mount.root.path().parent().is_some_and(is_for_staging)) else {
        let problem = "Nomad has given this task no folder to mount volumes in";
        return Ok(PROPAGATION.failure(problem, "give the task a csi_plugin block of the type node or monolith"));
    };
    let fix = "run `mount --make-rshared /` on the client, keep Nomad and Docker in its mount namespace, and restart \
               this task";
    propagation::check(&staging.point, None, "Nomad", fix)
}
