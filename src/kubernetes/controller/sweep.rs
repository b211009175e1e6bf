//! Clears up what a move or a command has left behind.

use std::time::Duration;

use super::holds::Holds;
use super::parking::Parking;
use super::summary::claim::volume_of;
use super::{Context, Result};
use crate::admin::protocol::Moves;
use crate::pool::Key;
use crate::volume::Phase;

const INTERVAL: Duration = Duration::from_secs(30);

pub async fn run(context: &Context) {
    let (parking, holds) =
        (Parking::new(&context.client, &context.settings), Holds::new(&context.client, &context.settings));
    loop {
        if let Err(error) = put_back_strays(context, &parking).await {
            tracing::warn!(%error, "cannot look for PersistentVolumes that a move has left out; retrying");
        }
        if let Err(error) = end_needless_holds(context, &holds).await {
            tracing::warn!(%error, "cannot look for claims that need no longer be held; retrying");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Such a hold would make a later claim of the same name wait.
async fn end_needless_holds(context: &Context, holds: &Holds) -> Result<()> {
    for key in holds.list().await? {
        if context.claim_api(&key.namespace).get_opt(&key.name).await?.is_some_and(|it| volume_of(&it).is_some()) {
            holds.remove(&key).await?;
        }
    }
    Ok(())
}

/// A controller that had lost the lead can leave a PersistentVolume parked for no move.
async fn put_back_strays(context: &Context, parking: &Parking) -> Result<()> {
    for parked in parking.list().await? {
        // Asked after the record was seen, so a move that is not there has ended.
        let moves = context.driver.ask(Moves).await?;
        let is_heard = Key::node_in(&parked.handle).is_some_and(|node| moves.heard.contains(&node));
        let running = moves.items.iter().filter(|status| status.it.phase != Phase::Undone);
        let is_moving = running.flat_map(|it| &it.it.items).any(|it| Key::in_id(&it.id) == Key::in_id(&parked.handle));
        // A move that has just ended has taken its record with it.
        if is_heard && !is_moving && parking.get(&parked.handle).await?.is_some_and(|it| it.volume == parked.volume) {
            parking.put_back(&parked, None).await?;
            tracing::info!(volume = parked.handle, "put back a PersistentVolume that no move needs");
        }
    }
    Ok(())
}
