//! Puts back a PersistentVolume that is parked for no move, as a controller that had lost the lead can leave one.

use std::time::Duration;

use super::parking::Parking;
use super::{Context, Result};
use crate::admin::protocol::Moves;
use crate::pool::Key;
use crate::volume::Phase;

const INTERVAL: Duration = Duration::from_secs(30);

pub async fn run(context: &Context) {
    let parking = Parking::new(&context.client, &context.settings);
    loop {
        if let Err(error) = sweep(context, &parking).await {
            tracing::warn!(%error, "cannot look for PersistentVolumes that a move has left out; retrying");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn sweep(context: &Context, parking: &Parking) -> Result<()> {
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
