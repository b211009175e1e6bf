//! Which driver runs as each node, and whether it still reaches the pool.
//!
//! `present@<node>/` holds one empty file, the node's card, whose name identifies the driver. To ask whether that
//! driver is alive, another process renames the card to `asked.*`, and the driver answers by renaming it to `here.*`.
//! Taking over an asked card succeeds only while there has been no answer, so none of this needs a lock. Only the first
//! card needs space. It starts as an offer, `offer.*`, so that a driver that loses the race for it displaces nobody.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::host::{self, Context, files, machine};
use crate::pool::reserve;
use crate::volume::{Error, Mutex, NodeLabel, Result, digest};

pub const PREFIX: &str = "present@";
/// How often a node looks for a question.
pub const ANSWER_INTERVAL: Duration = Duration::from_millis(500);
/// Each side may see the other's change a second late.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
/// A refused driver fails its calls at once for this long, and then asks again.
const REFUSAL_TIME: Duration = Duration::from_secs(5);
const TRIES: usize = 8;
const OFFER: &str = "offer.";

/// Tells one driver from any other. A part that the machine lacks is empty.
#[derive(Clone, PartialEq)]
pub struct Identity {
    hardware: String,
    system: String,
    driver: String,
}

impl Identity {
    /// `driver` tells the drivers of one machine apart, and stays the same when one restarts.
    pub fn on_this_machine(driver: &str) -> Self {
        let short = |text: Option<String>| text.map(|text| digest(&text)[..12].to_owned()).unwrap_or_default();
        Self {
            hardware: short(machine::hardware_id()),
            system: short(machine::system_id()),
            driver: short(Some(format!("{:?} {driver}", machine::boot_id()))),
        }
    }

    /// False proves nothing, for a machine may lack both ids.
    fn is_on_another_machine(&self, other: &Self) -> bool {
        let differ = |one: &str, other: &str| !one.is_empty() && !other.is_empty() && one != other;
        differ(&self.hardware, &other.hardware) || differ(&self.system, &other.system)
    }
}

#[derive(Clone, PartialEq)]
pub struct Card {
    owner: Identity,
    is_asked: bool,
    /// No name is used twice. A rename does nothing if the node's cache shows both names for one file.
    serial: String,
}

impl Card {
    fn new(owner: &Identity, is_asked: bool) -> Result<Self> {
        Ok(Self { owner: owner.clone(), is_asked, serial: host::random_name()? })
    }

    fn parse(name: &str) -> Option<Self> {
        let parts: Vec<_> = name.split('.').map(str::to_owned).collect();
        let [state, hardware, system, driver, serial] = parts.try_into().ok()?;
        let card = Self { owner: Identity { hardware, system, driver }, is_asked: state == "asked", serial };
        (card.to_string() == name).then_some(card)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Identity { hardware, system, driver } = &self.owner;
        write!(f, "{}.{hardware}.{system}.{driver}.{}", if self.is_asked { "asked" } else { "here" }, self.serial)
    }
}

pub enum Reply {
    /// The node has no card.
    Nobody,
    Answered,
    Silence(Card),
}

/// The folder of one node.
pub struct Cards(PathBuf);

impl Cards {
    pub fn of(pool: &Path, node: &NodeLabel) -> Self {
        Self(pool.join(format!("{PREFIX}{node}")))
    }

    fn all(&self) -> Result<Vec<Card>> {
        Ok(files::names_if_any(&self.0)?.iter().filter_map(|name| Card::parse(name)).collect())
    }

    fn path(&self, card: &Card) -> PathBuf {
        self.0.join(card.to_string())
    }

    /// False if another driver was at it too. Of two, the one that lists later sees the other's offer or card. It
    /// removes an offer, which then cannot become a card, and gives way to a card.
    fn add_first(&self, card: &Card) -> Result<bool> {
        let own = format!("{OFFER}{}", card.serial);
        let offer = self.0.join(&own);
        files::make_private_folder(&self.0)?;
        let remove = |path: &Path| files::absent_as_none(fs::remove_file(path)).doing(|| format!("remove {path:?}"));
        let is_rival = |name: &String| *name != own && (name.starts_with(OFFER) || Card::parse(name).is_some());
        File::create(&offer).doing(|| format!("create {offer:?}"))?;
        for name in files::names_in(&self.0)?.iter().filter(|name| name.starts_with(OFFER) && **name != own) {
            remove(&self.0.join(name))?;
        }
        if files::names_in(&self.0)?.iter().any(is_rival) {
            return Ok(remove(&offer).map(|_| false)?);
        }
        let renamed = files::absent_as_none(fs::rename(&offer, self.path(card)));
        Ok(renamed.doing(|| format!("rename {offer:?}"))?.is_some())
    }

    /// False if `from` is no longer there.
    fn replace(&self, from: &Card, to: &Card) -> Result<bool> {
        let renamed = files::absent_as_none(fs::rename(self.path(from), self.path(to)));
        Ok(renamed.doing(|| format!("rename a file in {:?}", self.0))?.is_some())
    }

    /// It takes a few seconds to find that no driver answers. All who ask at once share one question.
    pub fn ask(&self) -> Result<Reply> {
        for _ in 0..TRIES {
            let Some(card) = self.all()?.pop() else { return Ok(Reply::Nobody) };
            let asked = if card.is_asked { card.clone() } else { Card::new(&card.owner, true)? };
            if asked != card && !self.replace(&card, &asked)? {
                continue;
            }
            // Looks are counted, and not time, since a server that stalls holds up the answer too.
            let pause = ANSWER_INTERVAL / 4;
            for _ in 0..ANSWER_TIMEOUT.as_millis() / pause.as_millis() {
                thread::sleep(pause);
                match self.all()? {
                    all if all.is_empty() => return Ok(Reply::Nobody),
                    all if !all.contains(&asked) && !all.contains(&card) => return Ok(Reply::Answered),
                    _ => {}
                }
            }
            return Ok(Reply::Silence(asked));
        }
        Ok(Reply::Answered)
    }

    /// Takes a node's card away, so that its driver knows what happened if it ever returns.
    pub fn clear(&self) -> Result<()> {
        self.all()?.iter().try_for_each(|card| Ok(files::remove(&self.path(card))?))
    }
}

/// Makes the error that says why this driver may not use its node id.
type Refusal = fn(NodeLabel) -> Error;

/// This driver's hold on its node id.
pub struct Presence {
    node: NodeLabel,
    own: Identity,
    /// Also keeps two threads from asking at once.
    refusal: Mutex<Option<(Instant, Refusal)>>,
    was_doubted: AtomicBool,
}

impl Presence {
    pub fn new(node: NodeLabel, own: Identity) -> Self {
        Self { node, own, refusal: Mutex::default(), was_doubted: false.into() }
    }

    /// Whether the node was asked if it is alive, or had no card, since this was last called. It may then have lost its
    /// mount records.
    pub fn was_doubted(&self) -> bool {
        self.was_doubted.swap(false, Relaxed)
    }

    /// Answers any question, and says whether this driver's card is the node's only one.
    pub fn answer(&self, pool: &Path) -> Result<bool> {
        let cards = Cards::of(pool, &self.node);
        let all = cards.all()?;
        let own = all.iter().find(|card| card.owner == self.own);
        self.was_doubted.fetch_or(own.is_none_or(|card| card.is_asked), Relaxed);
        let Some(own) = own else { return Ok(false) };
        // If the rename fails, either another thread has answered or a rival has taken the card.
        let is_own = !own.is_asked
            || cards.replace(own, &Card::new(&self.own, false)?)?
            || cards.all()?.iter().any(|card| card.owner == self.own);
        Ok(is_own && all.len() == 1)
    }

    /// Fails while another machine has this node's id. `has_mounts` tells whether the id has volumes mounted.
    pub fn ensure(&self, pool: &File, has_mounts: impl Fn() -> Result<bool>) -> Result<()> {
        if self.answer(&files::path_through(pool))? {
            return Ok(());
        }
        let mut refusal = self.refusal.lock();
        if refusal.is_none_or(|(since, _)| since.elapsed() > REFUSAL_TIME) {
            let latest = self.join(pool, has_mounts)?.map(|error| (Instant::now(), error));
            if std::mem::replace(&mut *refusal, latest).is_none() && latest.is_some() {
                tracing::error!(node = %self.node, "another machine has this node id; run `stowage doctor`");
            }
        }
        refusal.map_or(Ok(()), |(_, error)| Err(error(self.node.clone())))
    }

    fn join(&self, pool: &File, has_mounts: impl Fn() -> Result<bool>) -> Result<Option<Refusal>> {
        let path = files::path_through(pool);
        let cards = Cards::of(&path, &self.node);
        for _ in 0..TRIES {
            if self.answer(&path)? {
                return Ok(None);
            }
            // Only a copy of the pool's folder, or a cache that lies, gives a node two cards.
            if let Some(own) = cards.all()?.iter().find(|card| card.owner == self.own) {
                files::remove(&cards.path(own))?;
            }
            let own = Card::new(&self.own, false)?;
            match cards.ask()? {
                Reply::Nobody => match reserve::spend_if_full(pool, || cards.add_first(&own)) {
                    // No other driver has the id, and a full pool must still let volumes be cleaned and deleted.
                    Err(error) if reserve::is_lack_of_space(&error) => return Ok(None),
                    Err(error) => return Err(error),
                    Ok(true) => return Ok(None),
                    Ok(false) => thread::sleep(ANSWER_INTERVAL.mul_f32(fastrand::f32())),
                },
                Reply::Answered => break,
                Reply::Silence(card) if card.owner.is_on_another_machine(&self.own) && has_mounts()? => {
                    return Ok(Some(Error::NodeIdHasMounts));
                }
                Reply::Silence(card) => drop(cards.replace(&card, &own)?),
            }
        }
        Ok(Some(Error::NodeIdInUse))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn of_drivers_that_find_no_card_at_once_at_most_one_gets_it_and_none_displaces_it() {
        for _ in 0..200 {
            let (pool, start) = (tempfile::tempdir().unwrap(), Barrier::new(3));
            let cards = Cards::of(pool.path(), &NodeLabel::parse("a").unwrap());
            let race = |driver: &str| {
                let card = Card::new(&Identity::on_this_machine(driver), false).unwrap();
                start.wait();
                cards.add_first(&card).unwrap().then_some(card)
            };
            let winners: Vec<_> = thread::scope(|scope| {
                let racers = ["one", "two", "three"].map(|driver| scope.spawn(move || race(driver)));
                racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
            });
            assert!(winners.len() <= 1 && cards.all().unwrap() == winners);
        }
    }

    #[test]
    fn the_offer_of_a_killed_driver_is_in_nobodys_way() {
        let pool = tempfile::tempdir().unwrap();
        let cards = Cards::of(pool.path(), &NodeLabel::parse("a").unwrap());
        fs::create_dir(&cards.0).unwrap();
        fs::write(cards.0.join("offer.0123"), "").unwrap();

        assert!(cards.add_first(&Card::new(&Identity::on_this_machine("one"), false).unwrap()).unwrap());
        assert_eq!(files::names_in(&cards.0).unwrap().len(), 1);
    }
}
