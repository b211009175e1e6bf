//! Which node is at which address, and asking one of them or all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::{OptionFuture, join_all};
use futures_util::stream::FuturesUnordered;
use serde_json::value::RawValue;

use super::link::{Credentials, Health, Link};
use super::member::decode;
use super::protocol::{Hello, Message, Request};
use super::{Discovery, Member, Reachability, Responder};
use crate::volume::{Error, ErrorKind, Mutex, NodeLabel, Peer, Result};

/// One answer from each node that gave one, and why the others did not.
pub struct Answers<T> {
    pub given: BTreeMap<NodeLabel, T>,
    pub failures: Vec<Error>,
}

impl Answers<Box<RawValue>> {
    fn decode<T: serde::de::DeserializeOwned>(self) -> Answers<T> {
        let (mut given, mut failures) = (BTreeMap::new(), self.failures);
        for (node, reply) in self.given {
            given.extend(decode(&reply).map_err(|error| failures.push(error)).ok().map(|reply| (node, reply)));
        }
        Answers { given, failures }
    }
}

pub struct Cluster {
    /// `None` in a controller that has no pool.
    pub(super) own: Option<Arc<Responder>>,
    pub(super) discovery: Box<dyn Discovery>,
    driver: String,
    credentials: Credentials,
    forgotten: BTreeSet<NodeLabel>,
    links: Mutex<BTreeMap<SocketAddr, Arc<Link>>>,
    /// Whether each node has a pool of its own, of which the others keep a catalog.
    pub keeps_catalogs: bool,
    pub(super) last_survey: Mutex<LastSurvey>,
    /// Keeps two rounds from sending the same catalogs.
    pub(super) syncing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(super) struct LastSurvey {
    /// The nodes that have lost their pools.
    pub lost: BTreeSet<NodeLabel>,
    /// The nodes that were last ruled not to be forgotten, whatever a pool that missed it says.
    pub recalled: BTreeSet<NodeLabel>,
}

impl Cluster {
    pub fn new(
        own: Option<Arc<Responder>>,
        discovery: Box<dyn Discovery>,
        driver: String,
        credentials: Credentials,
        forgotten: BTreeSet<NodeLabel>,
        keeps_catalogs: bool,
    ) -> Self {
        let (links, last_survey, syncing) = Default::default();
        Self { own, discovery, driver, credentials, forgotten, links, keeps_catalogs, last_survey, syncing }
    }

    /// The nodes that the operator has declared gone for good: by the flag, in this node's pool, or in the pool of a
    /// peer as of its last answer.
    pub async fn forgotten(&self) -> BTreeSet<NodeLabel> {
        let mut nodes = BTreeSet::new();
        if let Some(own) = &self.own {
            nodes.extend(own.pools.home.forgotten().await.unwrap_or_default());
        }
        // A link that leads back to this node is not asked again, so what it last heard is out of date.
        let heard = self.as_members(self.links.lock().values()).into_iter().filter_map(|member| match member {
            Member::Peer(link) if !link.health().is_down() => link.identity(),
            _ => None,
        });
        nodes.extend(heard.flat_map(|identity| identity.forgotten));
        nodes.difference(&self.last_survey.lock().recalled).chain(&self.forgotten).cloned().collect()
    }

    /// Whether this process has a pool.
    pub fn is_node(&self) -> bool {
        self.own.is_some()
    }

    pub async fn has_own_moves(&self) -> bool {
        let Some(own) = &self.own else { return false };
        own.pools.home.has_moves().await
    }

    /// A node that holds data but is unlisted, or has lost its pool, also counts as a failure.
    pub async fn ask_everyone<R: Request>(&self, request: R) -> Answers<R::Reply> {
        self.send_to_everyone(&request.into()).await.decode()
    }

    async fn send_to_everyone(&self, message: &Message) -> Answers<Box<RawValue>> {
        let survey = OptionFuture::from(self.keeps_catalogs.then(|| self.survey_pools())).await;
        let members = self.members_past_and_present().await;
        let mut answers = self.gather(members, |member| async move { member.send(None, message).await }).await;
        if let Some(mut survey) = survey {
            // A node that was too slow for the survey has not had its pool checked.
            if answers.given.keys().any(|node| !survey.has_heard(node)) {
                survey = self.survey_pools().await;
            }
            answers.failures.extend(survey.into_gaps(|node| answers.given.contains_key(node)));
        }
        answers
    }

    pub async fn greet_everyone(&self) -> Reachability {
        if self.keeps_catalogs {
            return self.survey_pools().await.into_reachability();
        }
        let members = self.members_past_and_present().await;
        let greet = |member: Member| async move { member.send_briefly(&Message::Hello).await };
        let Answers { given, failures } = self.gather(members, greet).await;
        Reachability { answering: given.into_keys().collect(), failures, ..Reachability::default() }
    }

    /// The nodes that are listed now, and why the list may be incomplete.
    pub async fn members(&self) -> (Vec<Member>, Vec<Error>) {
        let (mut listed, mut failures) = (BTreeSet::new(), Vec::new());
        for address in self.discovery.addresses().await {
            match address {
                Ok(address) => drop(listed.insert(address)),
                Err(error) => failures.push(error),
            }
        }
        if self.own.is_none() && listed.is_empty() && failures.is_empty() {
            failures.push(Error::NoPeers);
        }
        // Only with a secret of its own is a controller any safer for checking, and nodes may have other ids.
        let vouched = if self.credentials.signer.is_some() { self.discovery.nodes() } else { BTreeMap::new() };
        let mut links = self.links.lock();
        for &address in &listed {
            let new_link = || Link::new(address, self.driver.clone(), self.credentials.clone()).into();
            let link = links.entry(address).or_insert_with(new_link);
            vouched.get(&address.ip()).inspect(|&node| link.expect(node.clone()));
        }
        // What could not be looked up this time is taken to be as it was.
        if !failures.is_empty() {
            listed.extend(links.values().filter(|link| !link.has_left()).map(|link| link.address));
        }
        links.values().for_each(|link| link.set_left(!listed.contains(&link.address)));
        // DNS and service registries drop a node that is merely down. So one that has left is still asked, until it
        // has been seen both empty and down.
        let node_of = |link: &Link| link.identity().map(|identity| identity.node);
        let present: BTreeSet<_> = listed.iter().filter_map(|address| node_of(links.get(address)?)).collect();
        let is_missed = |link: &Link| {
            link.identity().is_some_and(|it| (it.holds_data || !link.health().is_down()) && !present.contains(&it.node))
        };
        links.retain(|address, link| listed.contains(address) || is_missed(link));
        (self.as_members(links.iter().filter(|(address, _)| listed.contains(address)).map(|(_, link)| link)), failures)
    }

    /// Where the node answers. This node's own address is known only if it is listed.
    pub fn address_of(&self, node: &NodeLabel) -> Option<SocketAddr> {
        let leads_there =
            |link: &Link| link.health() == Health::Up && link.identity().is_some_and(|it| it.node == *node);
        self.links.lock().values().find(|link| leads_there(link)).map(|link| link.address)
    }

    /// What the orchestrator calls the node that has this address, if it says so.
    pub fn host_at(&self, address: SocketAddr) -> Option<NodeLabel> {
        self.discovery.hosts().remove(&address.ip())
    }

    /// The members, and the nodes that have left the list with volumes on them.
    pub async fn members_past_and_present(&self) -> (Vec<Member>, Vec<Error>) {
        let (_, failures) = self.members().await;
        (self.as_members(self.links.lock().values()), failures)
    }

    /// The list may include this node, which is asked directly instead.
    fn as_members<'a>(&self, links: impl Iterator<Item = &'a Arc<Link>>) -> Vec<Member> {
        let own = self.own.clone().map(Member::Own);
        let own_node = own.as_ref().and_then(Member::node);
        let peers = links.cloned().map(Member::Peer).filter(|peer| own_node.is_none() || peer.node() != own_node);
        own.into_iter().chain(peers).collect()
    }

    /// The connection to each node that answers now. This process's own pool has none.
    pub async fn answering(&self) -> Answers<Option<Arc<Link>>> {
        let greet = |member: Member| async move {
            member.send_briefly(&Message::Hello).await?;
            Ok(if let Member::Peer(link) = member { Some(link) } else { None })
        };
        self.gather(self.members().await, greet).await
    }

    /// Asks each node that is listed now, and waits only briefly.
    pub async fn ask_listed<R: Request>(&self, request: R) -> Answers<R::Reply> {
        let message = &request.into();
        self.gather(self.members().await, |member| async move { member.send_briefly(message).await }).await.decode()
    }

    async fn gather<T, F: Future<Output = Result<T>>>(
        &self,
        (members, mut failures): (Vec<Member>, Vec<Error>),
        ask: impl Fn(Member) -> F,
    ) -> Answers<T> {
        let outcomes = join_all(members.iter().cloned().map(ask)).await;
        let (mut given, mut silent) = (BTreeMap::new(), Vec::new());
        for (member, outcome) in members.iter().zip(outcomes) {
            match (member.node(), outcome) {
                (Some(node), Ok(answer)) => drop(given.insert(node, answer)),
                _ if member.has_left_empty() => {}
                (node, outcome) => silent.extend(outcome.err().map(|error| (node, error))),
            }
        }
        let forgotten = if silent.is_empty() { BTreeSet::new() } else { self.forgotten().await };
        // A node may be known by two addresses, of which one is stale.
        let matters = |node: &NodeLabel| !given.contains_key(node) && !forgotten.contains(node);
        silent.retain(|(node, _)| node.as_ref().is_none_or(matters));
        failures.extend(silent.into_iter().map(|(_, error)| error));
        for node in given.keys().cloned().collect::<Vec<_>>() {
            if let Err(error) = self.check_unique(&node).await {
                given.remove(&node);
                failures.push(error);
            }
        }
        Answers { given, failures }
    }

    /// Contacts no other node unless this one has left its last address.
    pub async fn ask<R: Request>(&self, node: &NodeLabel, request: R) -> Result<R::Reply> {
        decode(&self.send(node, &request.into()).await?)
    }

    async fn send(&self, node: &NodeLabel, message: &Message) -> Result<Box<RawValue>> {
        self.check_unique(node).await?;
        let Some(known) = self.known(node) else { return self.find(node, None).await?.send(Some(node), message).await };
        match known.send(Some(node), message).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                self.find(node, Some(&known)).await.map_err(|_| error)?.send(Some(node), message).await
            }
            answer => answer,
        }
    }

    /// Asks the nodes of a shared pool one by one. It passes over a node that is unreachable or blocked, or that fails
    /// with a kind in `also_passed`.
    pub async fn ask_any<R: Request>(&self, request: R, also_passed: &[ErrorKind]) -> Result<R::Reply> {
        decode(&self.send_to_any(&request.into(), also_passed).await?)
    }

    async fn send_to_any(&self, message: &Message, also_passed: &[ErrorKind]) -> Result<Box<RawValue>> {
        let passed = [&[ErrorKind::Unreachable, ErrorKind::Blocked], also_passed].concat();
        let (mut members, mut refusals) = self.members().await;
        members.sort_by_key(|member| member.health() != Health::Up);
        for member in members {
            match member.send(None, message).await {
                Err(error) if passed.contains(&error.kind()) => refusals.push(error),
                answer => return answer,
            }
        }
        let vagueness = |error: &Error| (error.kind() == ErrorKind::Unreachable, error.kind() != ErrorKind::Blocked);
        Err(refusals.into_iter().min_by_key(vagueness).unwrap_or(Error::NoPeers))
    }

    fn known(&self, node: &NodeLabel) -> Option<Member> {
        let members = self.as_members(self.links.lock().values());
        members.into_iter().filter(|member| member.node().as_ref() == Some(node)).min_by_key(Member::health)
    }

    /// Greets every address but one that has just failed, and returns as soon as the node answers.
    async fn find(&self, node: &NodeLabel, failed: Option<&Member>) -> Result<Member> {
        let (members, mut failures) = self.members().await;
        let has_failed =
            |member: &Member| matches!((member, failed), (Member::Peer(a), Some(Member::Peer(b))) if Arc::ptr_eq(a, b));
        let greet = async |member: Member| member.ask_briefly(Hello).await.map(|()| member);
        let mut greetings: FuturesUnordered<_> =
            members.into_iter().filter(|one| !has_failed(one)).map(greet).collect();
        while let Some(greeted) = greetings.next().await {
            match greeted {
                Ok(member) if member.node().as_ref() == Some(node) => return Ok(member),
                Ok(_) => {}
                Err(error) => failures.push(error),
            }
        }
        let trouble = match failures.into_iter().next() {
            None => return Err(Error::NotAPeer(node.clone())),
            Some(Error::Unreachable { node, cause }) => format!("node {node} is silent ({cause})"),
            Some(other) => other.to_string(),
        };
        let cause = format!("no peer answers to that name, and {trouble}");
        Err(Error::Unreachable { node: Peer::Named(node.clone()), cause })
    }

    /// With two pools under one name, a delete could go to the wrong one and report the volume gone.
    pub(super) async fn check_unique(&self, node: &NodeLabel) -> Result<()> {
        if !self.has_two_pools(node) {
            return Ok(());
        }
        // One of them may have been stopped or renamed since it was last heard.
        let namesakes: Vec<_> = self.links.lock().values().cloned().map(Member::Peer).collect();
        let namesakes = namesakes.iter().filter(|member| member.node().as_ref() == Some(node));
        join_all(namesakes.map(|member| member.ask_briefly(Hello))).await;
        if self.has_two_pools(node) { Err(Error::Namesakes(node.clone())) } else { Ok(()) }
    }

    fn has_two_pools(&self, node: &NodeLabel) -> bool {
        let own =
            self.own.as_ref().filter(|own| own.pools.home.node() == node).and_then(|own| own.pools.home.known_id());
        let links = self.links.lock();
        let namesakes = links.values().filter(|link| !link.health().is_down()).filter_map(|link| link.identity());
        let pools = namesakes.filter(|it| it.node == *node && !it.pool.is_empty()).map(|it| it.pool).chain(own);
        pools.collect::<BTreeSet<_>>().len() > 1
    }
}
