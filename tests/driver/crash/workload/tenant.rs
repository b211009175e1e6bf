//! One orchestrator-like caller, which remembers what the driver has promised it.

use std::path::PathBuf;

use super::{Counts, Ended};
use crate::harness::proto::Snapshot;
use crate::harness::*;

const MOST_VOLUMES: usize = 2;

pub struct Tenant {
    client: Client,
    kind: Kind,
    random: fastrand::Rng,
    volumes: Vec<Held>,
    /// With the payload that it holds.
    snapshot: Option<(Snapshot, Option<String>)>,
    /// The call that the last kill left unanswered.
    unanswered: Option<Call>,
    pub counts: Counts,
}

struct Held {
    volume: Volume,
    size: i64,
    state: State,
    payload: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Created,
    Staged,
    Published,
}

/// A `usize` is a position in [`Tenant::volumes`].
#[derive(Clone, Debug)]
enum Call {
    /// With the payload that the new volume must hold.
    Create(Box<NewVolume>, Option<String>),
    Stage(usize),
    Publish(usize),
    Unpublish(usize),
    Unstage(usize),
    Expand(usize),
    NodeExpand(usize),
    Delete(usize),
    Snapshot(usize, String),
    DeleteSnapshot,
}

impl Tenant {
    pub fn new(client: Client, kind: Kind, random: fastrand::Rng) -> Self {
        Self { client, kind, random, volumes: Vec::new(), snapshot: None, unanswered: None, counts: Counts::default() }
    }

    pub fn ids(&self) -> impl Iterator<Item = String> {
        let snapshot = self.snapshot.iter().map(|(snapshot, _)| snapshot.snapshot_id.clone());
        self.volumes.iter().map(|held| held.volume.id.clone()).chain(snapshot)
    }

    /// Gives the next kill a mounted volume with some data to lose.
    pub fn move_in(&mut self) -> Result<()> {
        if self.volumes.is_empty() {
            let create = Call::Create(self.new_volume().into(), None);
            self.send(&create)?;
        }
        [Call::Stage(0), Call::Publish(0)].iter().try_for_each(|call| self.send(call))?;
        self.write(0)
    }

    /// A call may fail only once the driver is `killed`.
    pub(super) fn work_until(&mut self, is_over: impl Fn() -> bool, killed: &Ended) -> Result<()> {
        while !is_over() {
            for index in 0..self.volumes.len() {
                if self.volumes[index].state == State::Published {
                    killed.unless_set(|| self.write(index))?;
                }
            }
            let call = self.choose();
            if killed.is_set() {
                break;
            }
            match self.send(&call) {
                Ok(()) => *self.counts.acknowledged.entry(call.name()).or_default() += 1,
                Err(_) if killed.is_set() => {
                    *self.counts.interrupted.entry(call.name()).or_default() += 1;
                    self.unanswered = Some(call);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// No mount outlasts a reboot.
    pub fn forget_mounts(&mut self) {
        self.volumes.iter_mut().for_each(|held| held.state = State::Created);
        self.unanswered.take_if(|call| {
            matches!(
                call,
                Call::Stage(_) | Call::Publish(_) | Call::Unpublish(_) | Call::Unstage(_) | Call::NodeExpand(_)
            )
        });
    }

    /// Settles the unanswered call at the first try, and reads everything back.
    pub fn recover(&mut self) -> Result<()> {
        for held in self.volumes.iter().filter(|held| held.state != State::Created) {
            let has_filesystem = !self.kind.fs_type().is_empty() && !matches!(self.unanswered, Some(Call::Unstage(_)));
            ensure!(
                !(has_filesystem && is_frozen(&self.client.staging(&held.volume))?),
                "{} is frozen",
                held.volume.id
            );
        }
        // An orchestrator may also give up on a mount, and undo it instead.
        let gives_up = self.random.u8(..4) == 0;
        match self.unanswered.take() {
            Some(Call::Stage(index)) if gives_up => self.send(&Call::Unstage(index))?,
            Some(Call::Publish(index)) if gives_up => self.send(&Call::Unpublish(index))?,
            Some(call) => self.send(&call).context("the retry failed")?,
            None => {}
        }
        for held in &self.volumes {
            self.check(held).with_context(|| format!("{:?} volume {}", self.kind, held.volume.id))?;
            self.counts.contents_checked += usize::from(held.payload.is_some());
        }
        if let Some((snapshot, payload @ Some(_))) = self.snapshot.clone() {
            let size = snapshot.size_bytes;
            let volume = self.new_volume().size(size).restoring(&snapshot);
            let restored = Held { volume: self.client.create_with(volume)?, size, state: State::Created, payload };
            self.check(&restored).with_context(|| format!("{:?} snapshot {}", self.kind, snapshot.snapshot_id))?;
            self.client.delete(&restored.volume)?;
            self.counts.contents_checked += 1;
        }
        Ok(())
    }

    pub fn move_out(&mut self) -> Result<()> {
        while !self.volumes.is_empty() {
            [Call::Unpublish(0), Call::Unstage(0), Call::Delete(0)].iter().try_for_each(|call| self.send(call))?;
        }
        self.send(&Call::DeleteSnapshot)
    }

    /// Leaves the volume in the state that it was in.
    fn check(&self, held: &Held) -> Result<()> {
        let (client, volume) = (&self.client, &held.volume);
        let found = client.get(volume)?;
        let condition = found.status.and_then(|status| status.volume_condition).context("no condition")?;
        ensure!(!condition.abnormal, "{}", condition.message);
        ensure!(found.volume.is_some_and(|found| found.capacity_bytes == held.size), "its size is not {}", held.size);
        let Some(payload) = &held.payload else { return Ok(()) };
        if held.state == State::Published {
            client.stats(volume, &self.target(held))?;
            return expect_payload(&self.target(held), payload);
        }
        expect_payload(&client.mount(volume)?, payload)?;
        client.unpublish(volume, &self.target(held))?;
        if held.state == State::Created {
            client.unstage(volume)?;
        }
        Ok(())
    }

    fn target(&self, held: &Held) -> PathBuf {
        self.client.target(&held.volume, "pod")
    }

    fn unique_name(&mut self) -> String {
        format!("{:?}-{:x}", self.kind, self.random.u64(..))
    }

    fn new_volume(&mut self) -> NewVolume {
        NewVolume::new(&self.unique_name(), self.kind)
    }

    fn write(&mut self, index: usize) -> Result<()> {
        let payload = self.unique_name();
        write_payload(&self.target(&self.volumes[index]), &payload)?;
        self.volumes[index].payload = Some(payload);
        Ok(())
    }

    fn choose(&mut self) -> Call {
        let index = self.random.usize(..MOST_VOLUMES);
        let Some(held) = self.volumes.get(index) else { return self.choose_create() };
        match (held.state, self.random.u8(..10)) {
            (_, 0) => Call::Expand(index),
            (_, 1) if self.snapshot.is_some() => Call::DeleteSnapshot,
            (_, 1 | 2) if self.snapshot.is_none() => Call::Snapshot(index, self.unique_name()),
            (State::Created, 3..6) => Call::Delete(index),
            (State::Created, _) => Call::Stage(index),
            (State::Staged, 3..6) => Call::Unstage(index),
            (State::Staged, _) => Call::Publish(index),
            // Growing a mounted ext4 takes a capability that containers often lack.
            (State::Published, 3..6) if self.kind.fs_type() != "ext4" => Call::NodeExpand(index),
            (State::Published, _) => Call::Unpublish(index),
        }
    }

    fn choose_create(&mut self) -> Call {
        let (new, extra) = (self.new_volume(), self.random.i64(0..2) * 8 * MIB);
        let (new, payload) = match (self.random.u8(..3), &self.snapshot, self.volumes.first()) {
            (0, Some((snapshot, payload)), _) => (new.restoring(snapshot).size(snapshot.size_bytes + extra), payload),
            (1, _, Some(source)) => (new.cloning(&source.volume).size(source.size + extra), &source.payload),
            _ => (new, &None),
        };
        Call::Create(new.into(), payload.clone())
    }

    fn send(&mut self, call: &Call) -> Result<()> {
        self.send_and_remember(call).with_context(|| format!("{:?}: {call:?}", self.kind))
    }

    /// What the tenant remembers changes only once the driver has answered.
    fn send_and_remember(&mut self, call: &Call) -> Reply<()> {
        let (client, volumes) = (&self.client, &mut self.volumes);
        let target = |held: &Held| client.target(&held.volume, "pod");
        match *call {
            Call::Create(ref new, ref payload) => {
                let volume = client.create_with(*new.clone())?;
                let size = volume.created.capacity_bytes;
                volumes.push(Held { volume, size, state: State::Created, payload: payload.clone() });
            }
            Call::Stage(at) => volumes[at].state = client.stage(&volumes[at].volume).and(Ok(State::Staged))?,
            Call::Publish(at) => {
                volumes[at].state = client.publish(&volumes[at].volume, "pod").and(Ok(State::Published))?
            }
            Call::Unpublish(at) => {
                client.unpublish(&volumes[at].volume, &target(&volumes[at]))?;
                volumes[at].state = State::Staged;
            }
            Call::Unstage(at) => volumes[at].state = client.unstage(&volumes[at].volume).and(Ok(State::Created))?,
            Call::Expand(at) => {
                volumes[at].size = client.expand(&volumes[at].volume, volumes[at].size + 4 * MIB)?.capacity_bytes;
            }
            Call::NodeExpand(at) => {
                client.node_expand(&volumes[at].volume, &target(&volumes[at]), volumes[at].size)?;
            }
            Call::Delete(at) => {
                client.delete(&volumes[at].volume)?;
                volumes.remove(at);
            }
            Call::Snapshot(at, ref name) => {
                self.snapshot = Some((client.snapshot(name, &volumes[at].volume)?, volumes[at].payload.clone()));
            }
            Call::DeleteSnapshot => {
                self.snapshot.iter().try_for_each(|(snapshot, _)| client.delete_snapshot(snapshot))?;
                self.snapshot = None;
            }
        }
        Ok(())
    }
}

impl Call {
    fn name(&self) -> &'static str {
        match self {
            Self::Create(new, _) if new.request.volume_content_source.is_some() => "restore or clone",
            Self::Create(..) => "create",
            Self::Stage(_) => "stage",
            Self::Publish(_) => "publish",
            Self::Unpublish(_) => "unpublish",
            Self::Unstage(_) => "unstage",
            Self::Expand(_) => "expand",
            Self::NodeExpand(_) => "node expand",
            Self::Delete(_) => "delete",
            Self::Snapshot(..) => "snapshot",
            Self::DeleteSnapshot => "delete snapshot",
        }
    }
}
