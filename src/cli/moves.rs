//! What `stowage volume move` and `stowage node evacuate` have in common: the plan, the progress, and cancelling.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Serialize, Serializer};
use serde_json::json;
use tokio::time::sleep;

use super::output::{printable, table};
use super::{Driver, Exit, Failure, is_not_found, refuse, size};
use crate::admin::{MoveList, protocol};
use crate::pool::Key;
use crate::settings::Result;
use crate::volume::{Move, MoveId, MoveStatus, MovedItem, NodeLabel, Phase, Plan, PoolName, Size};

const POLL: Duration = Duration::from_millis(250);
const LEAST_RATE: Size = Size(64 << 10);

#[derive(Args)]
pub struct Flags {
    /// Send at most this much a second, such as 50MB. The last changes, which the workload waits for, go at full speed.
    #[arg(long, value_name = "SIZE", value_parser = rate, conflicts_with = "cancel")]
    pub rate: Option<Size>,

    /// Show the plan, and change nothing.
    #[arg(long, conflicts_with = "cancel")]
    pub dry_run: bool,

    /// Return once it has begun. Repeat the command to follow it.
    #[arg(long)]
    no_wait: bool,

    /// Undo what has not finished.
    #[arg(long)]
    pub cancel: bool,
}

fn rate(text: &str) -> std::result::Result<Size, String> {
    let lower = text.trim().to_lowercase();
    if lower.contains("bit") || lower.ends_with("bps") {
        return Err("give bytes a second and not bits, such as 50MB".into());
    }
    let rate = size::parse(lower.trim_end_matches("/s"))?;
    if rate < LEAST_RATE { Err("give at least 64KiB".into()) } else { Ok(rate) }
}

/// The names of the fields are those of `--output json`.
#[derive(Default, Serialize)]
pub struct Outcome {
    #[serde(serialize_with = "as_reports")]
    pub moved: Vec<Move>,
    /// Planned or begun, and not waited for.
    #[serde(serialize_with = "as_reports")]
    pub pending: Vec<Move>,
    #[serde(serialize_with = "as_reports")]
    pub undone: Vec<Move>,
    pub obstacles: Vec<String>,
}

/// One for each item, with none of what was true only when the move was planned.
fn as_reports<S: Serializer>(moves: &[Move], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_seq(moves.iter().flat_map(|it| {
        it.items.iter().map(move |item| {
            json!({
                "name": item.name, "claim": item.claim, "id": item.id, "new_id": new_id(it, item), "from": it.from,
                "to": it.to, "from_pool": item.pool, "to_pool": item.target_pool(), "bytes": item.bytes, "workloads": it.workloads, "reason": it.reason,
            })
        })
    }))
}

fn new_id(it: &Move, item: &MovedItem) -> String {
    Key::in_id(&item.id).map(|key| key.id(Some(&it.to))).unwrap_or_default()
}

impl Outcome {
    /// Prints it, and fails if anything stays where it was. `all_is_well` is the last line otherwise.
    pub fn report(&self, driver: &Driver, all_is_well: Option<String>) -> Result<()> {
        let reason = |it: &Move| format!("{} stays {}: {}", label(it), origin(it), it.reason.as_deref().unwrap_or("-"));
        let problems: Vec<_> = self.undone.iter().map(reason).chain(self.obstacles.clone()).collect();
        let moved = self.moved.iter().map(|it| format!("moved {} to {}", label(it), it.destination()));
        let lines: Vec<_> = moved.chain(all_is_well.filter(|_| problems.is_empty())).collect();
        if !lines.is_empty() || driver.output == super::output::Format::Json {
            driver.output.print(self, |_| lines.join("\n"))?;
        }
        match problems.iter().map(|problem| printable(problem)).collect::<Vec<_>>() {
            problems if problems.is_empty() => Ok(()),
            problems => refuse(problems.join("\nstowage: ")),
        }
    }
}

pub fn label(it: &Move) -> String {
    printable(&it.items.iter().map(MovedItem::label).collect::<Vec<_>>().join(" and "))
}

fn origin(it: &Move) -> String {
    match it.items.first() {
        Some(item) if it.stays_on_its_node() => format!("in pool {}", item.pool),
        _ => format!("on node {}", it.from),
    }
}

fn place(node: &NodeLabel, pool: &PoolName) -> String {
    if pool.is_default() { node.to_string() } else { format!("{node} ({pool})") }
}

pub fn plan_table(plan: &Plan) -> String {
    let header = ["NAME", "SNAPSHOTS", "SIZE", "FROM", "TO", "RESTARTS"].map(String::from);
    let rows = plan.moves.iter().flat_map(|it| {
        let workloads = it.workloads.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        it.items.iter().map(move |item| {
            let name = if item.is_snapshot { format!("snapshot {}", item.name) } else { item.label() };
            let restarts = if workloads.is_empty() { "-".into() } else { workloads.clone() };
            [
                name,
                item.snapshots.to_string(),
                size::show(item.bytes),
                place(&it.from, &item.pool),
                place(&it.to, item.target_pool()),
                restarts,
            ]
        })
    });
    table([header].into_iter().chain(rows))
}

/// Such as "copying to node b".
fn describe(MoveStatus { it, total, waiting, .. }: &MoveStatus) -> String {
    let (to, reason) = (it.destination(), it.reason.as_deref().unwrap_or("-"));
    let step = match it.phase {
        Phase::Copying if *total == 0 => format!("about to be copied to {to}"),
        Phase::Copying => format!("being copied to {to}"),
        Phase::Stopping => format!("copied to {to}, and waiting to be unmounted"),
        Phase::Sealed => format!("sending its last changes to {to}"),
        Phase::HandedOver => format!("being put to use on {to}"),
        Phase::Undoing => format!("its move to {to} is being undone: {reason}"),
        Phase::Undone => format!("its move to {to} was undone: {reason}"),
    };
    let waiting = waiting.as_ref().map(|it| format!("; {it}")).unwrap_or_default();
    printable(&format!("{}: {step}{waiting}", label(it)))
}

impl Flags {
    pub fn waits(&self) -> bool {
        !self.dry_run && !self.no_wait
    }

    /// For a plan that has been begun, unless this is a dry run.
    pub async fn run_to_end(
        &self,
        driver: &Driver,
        Plan { moves, obstacles }: Plan,
        how_to_cancel: &str,
    ) -> Result<Outcome> {
        if !self.waits() {
            return Ok(Outcome { pending: moves, obstacles, ..Outcome::default() });
        }
        let interruption_notice =
            format!("interrupted, but the move goes on; repeat the command to follow it, or run `{how_to_cancel}`");
        tokio::select! {
            biased;
            caught = tokio::signal::ctrl_c() => Err(caught.map(|()| interruption_notice)?.into()),
            outcome = follow(driver, moves) => outcome.map(|it| Outcome { obstacles: [obstacles, it.obstacles].concat(), ..it }),
        }
    }

    /// Those that were too far along finish.
    pub async fn cancel_all(&self, driver: &Driver, moves: Vec<Move>) -> Result<()> {
        for it in moves.iter().cloned() {
            match driver.client.ask(protocol::CancelMove(it)).await {
                Err(error) if error.downcast_ref().is_some_and(|it: &Failure| it.exit == Exit::Refused) => {}
                outcome => outcome?,
            }
        }
        let outcome = match self.no_wait {
            true => Outcome { pending: moves, ..Outcome::default() },
            false => follow(driver, moves).await?,
        };
        let undone = outcome.undone.iter().map(|it| format!("{} stays {}", label(it), origin(it)));
        let pending = outcome.pending.iter().map(|it| format!("the move of {} is being undone", label(it)));
        let lines: Vec<_> = undone.chain(pending).collect();
        driver
            .output
            .print(&outcome, |_| if lines.is_empty() { "no move was undone".into() } else { lines.join("\n") })?;
        outcome
            .moved
            .first()
            .map_or(Ok(()), |it| refuse(format!("{} had reached {} already", label(it), it.destination())))
    }
}

/// A line for each on standard error.
pub fn mention(moves: &[MoveStatus]) {
    moves.iter().for_each(|status| eprintln!("stowage: {}", sentence(status)));
}

pub fn sentence(status: &MoveStatus) -> String {
    format!("volume {}", describe(status))
}

/// Tells each change on standard error, with a bar on a terminal.
async fn follow(driver: &Driver, mut moves: Vec<Move>) -> Result<Outcome> {
    let style =
        ProgressStyle::with_template("{prefix} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")?;
    let bar = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
    let (count, mut outcome, mut told) = (moves.len(), Outcome::default(), BTreeMap::<MoveId, String>::new());
    loop {
        let MoveList { items, heard, gaps } = driver.client.ask(protocol::Moves).await?;
        for it in std::mem::take(&mut moves) {
            let news = match (items.iter().find(|status| status.it.id == it.id), gaps.first()) {
                (Some(status), _) if status.it.phase == Phase::Undone => {
                    outcome.undone.push(status.it.clone());
                    continue;
                }
                (None, _) if heard.contains(&it.from) => {
                    match has_arrived(driver, &it).await? {
                        true => outcome.moved.push(it),
                        false => {
                            outcome.obstacles.push(format!("{} was deleted or lost before it could move", label(&it)))
                        }
                    }
                    continue;
                }
                (None, None) => return refuse(format!("node {} is gone; see `stowage volume list`", it.from)),
                (None, Some(gap)) => printable(&format!("{}: waiting, since {gap}", label(&it))),
                (Some(status), _) => describe(status),
            };
            if told.insert(it.id.clone(), news.clone()).as_ref() != Some(&news) {
                bar.suspend(|| eprintln!("{news}"));
            }
            moves.push(it);
        }
        if moves.is_empty() {
            return Ok(outcome);
        }
        let running = items.iter().filter(|status| moves.iter().any(|it| it.id == status.it.id));
        if let Some(MoveStatus { done, total, .. }) = running.max_by_key(|it| (it.done < it.total, it.total)) {
            bar.set_prefix(format!("{} of {count} done", count - moves.len()));
            bar.set_length(*total.max(done).max(&1));
            bar.set_position(*done);
        }
        sleep(POLL).await;
    }
}

/// For a move that is over.
async fn has_arrived(driver: &Driver, it: &Move) -> Result<bool> {
    for item in &it.items {
        let id = new_id(it, item);
        let found =
            if item.is_snapshot { driver.snapshot(&id).await.map(drop) } else { driver.volume(&id).await.map(drop) };
        match found {
            Err(error) if is_not_found(&*error) => {}
            found => return found.map(|()| true),
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bytes_with_or_without_its_second() {
        for text in ["50MB", "50M", " 50 mb/s", "50MB/S"] {
            assert_eq!(rate(text), Ok(Size(50_000_000)), "{text}");
        }
        for (text, advice) in
            [("100Mbit", "not bits"), ("100Mbps", "not bits"), ("50", "add a unit"), ("1KB", "at least")]
        {
            assert!(rate(text).is_err_and(|error| error.contains(advice)), "{text}");
        }
    }
}
