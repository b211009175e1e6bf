//! Whether the plugin sees Nomad's volumes, and whether two of them are the same data.

use std::collections::BTreeMap;

use super::{Check, Finding};
use crate::admin::Admin;
use crate::nomad::{APPLY_POLICY, Registration, Registrations, is_users_folder};
use crate::volume::VolumeId;

const VOLUMES: Check = Check("nomad.volumes");

pub async fn check(admin: &Admin) -> Vec<Finding> {
    let Some(task) = &admin.nomad else { return Vec::new() };
    VOLUMES.or_cannot_tell(task.registrations().await.map(|registrations| match registrations {
        Registrations::Visible(all) => duplicates(&all),
        Registrations::Hidden(why) => {
            vec![VOLUMES.warning(format!("the plugin cannot see Nomad's volumes: {why}"), APPLY_POLICY)]
        }
    }))
}

fn duplicates(all: &[Registration]) -> Vec<Finding> {
    let mut by_volume = BTreeMap::<_, Vec<_>>::new();
    for registration in all {
        by_volume.entry(VolumeId::made(registration.volume())).or_default().push(registration);
    }
    by_volume.retain(|id, holders| holders.len() > 1 && !is_users_folder(id));
    let findings = by_volume.into_iter().map(|(id, holders)| {
        let fix = "run `nomad volume deregister` on all but one, and give the others a clone or a new volume";
        VOLUMES.failure(format!("{} are the same data", Registration::list(holders)), fix).about(id)
    });
    VOLUMES.ok_unless(findings, format!("volumes in Nomad, each with data of its own: {}", all.len()))
}
