//! The checks behind `stowage doctor`.

use super::Admin;

pub async fn examine(_admin: &Admin) -> Vec<String> {
    Vec::new()
}
