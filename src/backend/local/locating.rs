//! Finds the node that has an entry. That is the one in its id, unless it has moved since.

use crate::peers::{Cluster, Survey};
use crate::pool::{EntryKind, Key, MoveError};
use crate::volume::{ContentSource, Error, ErrorKind, NodeLabel, Result};

/// The key and the node that an id names.
pub fn locate(subject: &ContentSource) -> Result<(Key, NodeLabel)> {
    let found = Key::from_id(EntryKind::of(subject), subject.id()).and_then(|(key, owner)| Some((key, owner?)));
    found.ok_or_else(|| subject.clone().missing())
}

/// The node to ask, which is present in the survey.
pub async fn find_holder(cluster: &Cluster, key: &Key, owner: &NodeLabel) -> Result<(NodeLabel, Survey)> {
    let mut survey = cluster.survey(key).await;
    let is_with_owner = survey.present.get(owner).is_some_and(|present| present.status.has_it);
    if !is_with_owner && survey.successor(owner).is_none() {
        let holders = survey.catalogs().filter(|it| it.has_it && !survey.is_given_up(&it.pool));
        let silent =
            holders.map(|it| it.pool.node.clone()).find(|node| node != owner && !survey.present.contains_key(node));
        if let Some(node) = silent {
            let cause = survey.why_absent(&node).into();
            return Err(MoveError::MayHaveMoved { id: key.id(Some(owner)), cause }.into());
        }
        survey = cluster.insist_on(owner, key, survey).await?;
    }
    Ok((survey.successor(owner).unwrap_or(owner).clone(), survey))
}

pub fn moved(key: &Key, owner: &NodeLabel, to: NodeLabel) -> Error {
    MoveError::Moved { id: key.id(Some(owner)), new_id: key.id(Some(&to)), to }.into()
}

/// What lay on a forgotten node no longer exists, and retrying for it would never end.
pub async fn is_gone(cluster: &Cluster, node: &NodeLabel, error: &Error) -> bool {
    error.kind() == ErrorKind::Unreachable && cluster.forgotten().await.contains(node)
}
