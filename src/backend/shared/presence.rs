//! Which driver runs as each node, and whether it still reaches the pool.
//!
//! `present@<node>/` holds one empty file, the node's card, and all that it says is in its name. To ask whether its
//! owner is alive, another process adds a question to the name, and the owner answers by taking it off. Renaming or
//! removing the questioned name succeeds only while there has been no answer, so none of this needs a lock. Only the
//! first card needs space.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::claims::names_if_any;
use crate::backend::pool::reserve;
use crate::host::{self, Context, files, machine};
use crate::volume::{Error, NodeLabel, Result, digest};

pub const PREFIX: &str = "present@";
/// How often a node looks for a question.
pub const ANSWER_INTERVAL: Duration = Duration::from_millis(500);
/// Each side may see the other's change a second late.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
/// A refused driver fails its calls at once for this long, and then asks again.
const REFUSAL_TIME: Duration = Duration::from_secs(5);
const TRIES: usize = 8;

/// Named `<hardware>.<system>.<driver>`, with `.<question>` after it while it has one. An unknown part is empty.
#[derive(Clone, PartialEq)]
pub struct Card {
    hardware: String,
    system: String,
    driver: String,
    question: Option<String>,
}

impl Card {
    /// `driver` tells the drivers of one machine apart, and stays the same when one restarts.
    pub fn of_this_machine(driver: &str) -> Self {
        let short = |text: Option<String>| text.map(|text| digest(&text)[..12].to_owned()).unwrap_or_default();
        Self {
            hardware: short(machine::hardware_id()),
            system: short(machine::system_id()),
            driver: short(Some(format!("{:?} {driver}", machine::boot_id()))),
            question: None,
        }
    }

    fn parse(name: &str) -> Option<Self> {
        let mut parts = name.strip_prefix("card.")?.split('.').map(str::to_owned);
        Some(Self { hardware: parts.next()?, system: parts.next()?, driver: parts.next()?, question: parts.next() })
    }

    fn unquestioned(&self) -> Self {
        Self { question: None, ..self.clone() }
    }

    /// False proves nothing, for a machine may lack both ids.
    fn is_of_another_machine(&self, other: &Self) -> bool {
        let differ = |one: &str, other: &str| !one.is_empty() && !other.is_empty() && one != other;
        differ(&self.hardware, &other.hardware) || differ(&self.system, &other.system)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card.{}.{}.{}", self.hardware, self.system, self.driver)?;
        self.question.iter().try_for_each(|question| write!(f, ".{question}"))
    }
}

/// The folder of one node.
pub struct Cards(PathBuf);

impl Cards {
    pub fn of(pool: &Path, node: &NodeLabel) -> Self {
        Self(pool.join(format!("{PREFIX}{node}")))
    }

    fn all(&self) -> Result<Vec<Card>> {
        Ok(names_if_any(&self.0)?.iter().filter_map(|name| Card::parse(name)).collect())
    }

    fn path(&self, card: &Card) -> PathBuf {
        self.0.join(card.to_string())
    }

    fn add(&self, card: &Card) -> Result<()> {
        files::make_private_folder(&self.0)?;
        Ok(files::write(&self.path(card), b"")?)
    }

    /// False if `from` is no longer there.
    fn replace(&self, from: &Card, to: &Card) -> Result<bool> {
        let renamed = files::absent_as_none(fs::rename(self.path(from), self.path(to)));
        Ok(renamed.doing(|| format!("rename a file in {:?}", self.0))?.is_some())
    }

    /// Returns the card with its question if its owner stays silent. All who ask at once share one question.
    fn question(&self, card: &Card) -> Result<Option<Card>> {
        let question = Some(card.question.clone().map_or_else(host::random_name, Ok)?);
        let questioned = Card { question, ..card.clone() };
        if questioned != *card && !self.replace(card, &questioned)? {
            return Ok(None);
        }
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        while Instant::now() < deadline {
            thread::sleep(ANSWER_INTERVAL / 4);
            if !self.all()?.contains(&questioned) {
                return Ok(None);
            }
        }
        Ok(Some(questioned))
    }

    /// Takes a node's card away, so that its driver knows what happened if it ever returns.
    pub fn clear(&self) -> Result<()> {
        self.all()?.iter().try_for_each(|card| Ok(files::remove(&self.path(card))?))
    }

    /// Whether a driver answers for the node. It takes a few seconds to find that none does.
    pub fn is_answered(&self) -> Result<bool> {
        for card in self.all()? {
            // A card also changes when another process asks first, or takes it away.
            if self.question(&card)?.is_none() && self.is_answered_again(&card)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_answered_again(&self, asked: &Card) -> Result<bool> {
        match self.all()?.first() {
            Some(card) if card.question.is_some() && card != asked => Ok(self.question(card)?.is_none()),
            other => Ok(other.is_some()),
        }
    }
}

#[derive(Clone, Copy)]
enum Rival {
    Running,
    /// It is silent, and has volumes mounted.
    Silent,
}

/// This driver's hold on its node id.
pub struct Presence {
    node: NodeLabel,
    own: Card,
    /// Also keeps two threads from asking at once.
    refusal: Mutex<Option<(Instant, Rival)>>,
}

impl Presence {
    pub fn new(node: NodeLabel, own: Card) -> Self {
        Self { node, own, refusal: Mutex::default() }
    }

    /// Answers any question, and says whether this driver's card is the node's only one.
    pub fn answer(&self, pool: &Path) -> Result<bool> {
        let cards = Cards::of(pool, &self.node);
        let all = cards.all()?;
        let Some(own) = all.iter().find(|card| card.unquestioned() == self.own) else { return Ok(false) };
        // Another thread may have answered first, but so may a rival have taken the card.
        let is_own = *own == self.own || cards.replace(own, &self.own)? || cards.all()?.contains(&self.own);
        Ok(is_own && all.len() == 1)
    }

    /// Fails while another machine has this node's id. `has_claims` tells whether the id has volumes mounted.
    pub fn ensure(&self, pool: &File, has_claims: impl Fn() -> Result<bool>) -> Result<()> {
        if self.answer(&files::path_through(pool))? {
            return Ok(());
        }
        let mut refusal = self.refusal.lock().unwrap_or_else(PoisonError::into_inner);
        if refusal.is_none_or(|(since, _)| since.elapsed() > REFUSAL_TIME) {
            *refusal = self.join(pool, has_claims)?.map(|rival| (Instant::now(), rival));
        }
        match *refusal {
            None => Ok(()),
            Some((_, Rival::Running)) => Err(Error::NodeIdInUse(self.node.clone())),
            Some((_, Rival::Silent)) => Err(Error::NodeIdHasMounts(self.node.clone())),
        }
    }

    fn join(&self, pool: &File, has_claims: impl Fn() -> Result<bool>) -> Result<Option<Rival>> {
        let path = files::path_through(pool);
        let cards = Cards::of(&path, &self.node);
        for _ in 0..TRIES {
            if self.answer(&path)? {
                return Ok(None);
            }
            let all = cards.all()?;
            match all.first() {
                None => match reserve::spend_if_full(pool, || cards.add(&self.own)) {
                    // No other driver has the id, and a full pool must still let volumes be cleaned and deleted.
                    Err(error) if reserve::is_lack_of_space(&error) => return Ok(None),
                    other => other?,
                },
                // Two drivers have started at the same instant.
                Some(_) if all.contains(&self.own) => {
                    files::remove(&cards.path(&self.own))?;
                    thread::sleep(ANSWER_INTERVAL.mul_f32(fastrand::f32()));
                }
                Some(card) => match cards.question(card)? {
                    None if cards.all()?.contains(&card.unquestioned()) => return Ok(Some(Rival::Running)),
                    None => {}
                    Some(card) if card.is_of_another_machine(&self.own) && has_claims()? => {
                        return Ok(Some(Rival::Silent));
                    }
                    Some(card) => drop(cards.replace(&card, &self.own)?),
                },
            }
        }
        Ok(Some(Rival::Running))
    }
}
