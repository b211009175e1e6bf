//! A volume's condition as the health calls of CSI 1.13 carry it.

use super::proto::volume_health::VolumeHealthEntry;
use super::proto::{VolumeHealth, VolumeHealthErrorType};
use crate::volume::{Condition, VolumeId};

/// The kubelet copies the message into a pod's status, and the API server refuses a status with a longer one.
const MAX_MESSAGE_BYTES: usize = 1024;

/// Never says `DATA_LOSS`: an orchestrator may answer that with a restore, and a disk that is not mounted looks the same.
pub fn report(id: &VolumeId, condition: Condition, is_inaccessible: bool) -> VolumeHealth {
    let mut health = VolumeHealth { volume_id: id.to_string(), health_statuses: Vec::new() };
    if let Condition::Abnormal(mut message) = condition {
        let (status, reason) = match is_inaccessible {
            true => (VolumeHealthErrorType::Inaccessible, "VolumeInaccessible"),
            false => (VolumeHealthErrorType::Degraded, "VolumeAbnormal"),
        };
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        health.health_statuses.push(VolumeHealthEntry { status: status.into(), reason: reason.into(), message });
    }
    health
}
