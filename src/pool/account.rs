//! What the pool can still grant.
//!
//! There is no ledger. A reserved image owns all its blocks and shares none, so the filesystem's own count of free space
//! has every reservation in it, and holds against other programs too.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{OpenPool, reserve};

use crate::host::space::{self, Space};
use crate::volume::{Error, ErrorKind, Mutex, Result, Size};

/// The kubelet evicts pods when less than 15% of its filesystem is free.
const BESIDE_KUBELET: Headroom = Headroom::Percent(20.0);
const ELSEWHERE: Headroom = Headroom::Percent(1.0);
const MAX_BYTES_ELSEWHERE: u64 = 1 << 30;

/// The space that reservations and copies leave free.
#[derive(Clone, Copy)]
pub enum Headroom {
    Bytes(Size),
    Percent(f64),
}

impl FromStr for Headroom {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let text = text.trim();
        match text.strip_suffix('%').map(|number| number.trim().parse()) {
            Some(Ok(share @ 0.0..100.0)) => Ok(Self::Percent(share)),
            Some(_) => Err("write a share from 0% to below 100%, such as 10%".into()),
            None => match (text.parse::<f64>(), text.parse::<bytesize::ByteSize>()) {
                (Ok(number), _) if number > 0.0 && number < f64::from(1 << 20) => {
                    Err(format!("add a unit, as in {text}G or {text}%"))
                }
                (_, Ok(size)) if i64::try_from(size.0).is_ok() => Ok(Self::Bytes(Size(size.0))),
                _ => Err("write a size such as 5G, or a share such as 10%".into()),
            },
        }
    }
}

impl Headroom {
    fn of(self, total: u64) -> u64 {
        match self {
            Self::Bytes(size) => size.0,
            Self::Percent(share) => (total as f64 * share / 100.0) as u64,
        }
    }
}

#[derive(Default)]
pub struct Account {
    headroom: Option<Headroom>,
    /// A folder on the kubelet's filesystem.
    kubelet: Option<PathBuf>,
    /// Granted, and not yet taken from the filesystem.
    held: AtomicU64,
    /// Keeps a grant from being decided while another's space is both held and taken.
    deciding: Mutex<()>,
}

impl Account {
    pub fn new(headroom: Option<Headroom>, kubelet: Option<PathBuf>) -> Self {
        Self { headroom, kubelet, ..Self::default() }
    }

    /// For another pool of the node.
    pub(super) fn like(&self) -> Self {
        Self::new(self.headroom, self.kubelet.clone())
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "pool {pool:?} can grant {} but {wanted} is needed: it has {} free, less {} of headroom and {} for running \
     copies; {choices}",
    room.grantable(), Size(room.free), Size(room.headroom), Size(room.held)
)]
struct NoRoom {
    pool: PathBuf,
    room: Room,
    wanted: Size,
    choices: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub free: u64,
    pub headroom: u64,
    held: u64,
    step: u64,
}

impl Room {
    pub fn grantable(self) -> Size {
        Size(self.free.saturating_sub(self.headroom).saturating_sub(self.held) / self.step * self.step)
    }
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Reservation,
    Growth,
    Copy,
    Restore,
    Move,
}

impl<'pool> OpenPool<'pool> {
    pub fn room(&self) -> Result<Room> {
        let (account, path) = (&self.pool.account, self.pool.path());
        let supply = self.pool.stores.supply()?;
        let bytes =
            supply.as_ref().map_or_else(|| Space::at(path).map(|space| space.bytes), |supply| Ok(supply.bytes))?;
        let headroom = match (account.headroom, account.kubelet.as_ref().filter(|_| supply.is_none())) {
            (Some(given), _) => given.of(bytes.total),
            (None, Some(kubelet)) if space::are_on_one_filesystem(kubelet, path) => BESIDE_KUBELET.of(bytes.total),
            (None, _) => ELSEWHERE.of(bytes.total).min(MAX_BYTES_ELSEWHERE),
        };
        let (free, step) = match supply {
            Some(supply) => (if supply.obstacle.is_none() { supply.unpromised } else { 0 }, supply.step),
            None => (bytes.available.saturating_sub(reserve::missing_bytes(path, bytes.total)), 4096),
        };
        Ok(Room { free, headroom, held: account.held.load(Relaxed), step })
    }

    pub fn grant(&self, wanted: Size, purpose: Purpose) -> Result<Grant<'pool>> {
        let account = &self.pool.account;
        if wanted.0 > 0 {
            let _deciding = account.deciding.lock();
            let room = self.room()?;
            if wanted > room.grantable() {
                let (supply, name) = (self.pool.stores.supply()?, self.pool.name());
                if let Some(obstacle) = supply.as_ref().and_then(|supply| supply.obstacle.as_ref()) {
                    let cause = format!("pool {name} takes no more: {obstacle}").into();
                    return Err(Error::Backend { kind: ErrorKind::Exhausted, cause });
                }
                let choices = match purpose {
                    Purpose::Reservation if supply.is_none() => {
                        "ask for less, delete volumes or snapshots, grow the pool, lower --headroom, or give preallocate=false"
                    }
                    Purpose::Reservation | Purpose::Growth => {
                        "ask for less, delete volumes or snapshots, grow the pool, or lower --headroom"
                    }
                    Purpose::Restore => {
                        "a restore needs room for a second copy, so delete other volumes, grow the pool, or lower --headroom"
                    }
                    Purpose::Move => "choose another node, delete volumes or snapshots there, or grow its pool",
                    Purpose::Copy => "delete volumes or snapshots, grow the pool, or lower --headroom",
                };
                let refusal = NoRoom {
                    pool: if supply.is_some() { name.as_str().into() } else { self.pool.path().into() },
                    room,
                    wanted,
                    choices,
                };
                return Err(Error::Backend { kind: ErrorKind::Exhausted, cause: refusal.into() });
            }
            account.held.fetch_add(wanted.0, Relaxed);
        }
        Ok(Grant { account, left: wanted.0.into() })
    }
}

/// Space that no other call can be granted, until it is taken or this is dropped.
pub struct Grant<'pool> {
    account: &'pool Account,
    left: AtomicU64,
}

impl Grant<'_> {
    /// Runs work that takes all of the space from the filesystem at once.
    pub fn spend<T>(self, take: impl FnOnce() -> T) -> T {
        let _deciding = (self.left.load(Relaxed) > 0).then(|| self.account.deciding.lock());
        let outcome = take();
        self.spent(u64::MAX);
        outcome
    }

    pub fn spent(&self, bytes: u64) {
        let bytes = bytes.min(self.left.load(Relaxed));
        self.left.fetch_sub(bytes, Relaxed);
        self.account.held.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        self.spent(u64::MAX);
    }
}
