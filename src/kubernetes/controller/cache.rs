//! One watch of one kind of object, shared by all jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::pin::pin;
use std::sync::{Arc, MutexGuard};

use futures_util::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::metadata::Object;
use crate::kubernetes::access;
use crate::volume::Mutex;

/// A page is held in memory twice while it is decoded.
const PAGE_SIZE: u32 = 100;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Names an object. The namespace is empty for a kind that has none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(object: &impl Resource) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(formatter, "{}{separator}{}", self.namespace, self.name)
    }
}

pub type Changes<V> = UnboundedReceiverStream<Arc<V>>;

/// Is called with an object's state before and after each change.
type Listener<V> = Box<dyn Fn(Option<&Entry<V>>, Option<&Entry<V>>) + Send>;

/// Keeps a `V` for each `K`. Cached objects lag behind the API server and lack some metadata, so change them with
/// patches only.
pub struct Cache<K, V = K> {
    pub api: Api<K>,
    config: watcher::Config,
    keep: Box<dyn Fn(K) -> V + Send + Sync>,
    state: Mutex<State<V>>,
    is_ready: watch::Sender<bool>,
}

struct State<V> {
    objects: BTreeMap<Key, Entry<V>>,
    listeners: Vec<Listener<V>>,
    revision: u64,
}

struct Entry<V> {
    uid: Option<String>,
    version: Option<String>,
    kept: Arc<V>,
}

impl<K: Object + Sync> Cache<K> {
    pub fn new(api: Api<K>) -> Self {
        Self::selecting(api, watcher::Config::default())
    }

    pub fn selecting(api: Api<K>, config: watcher::Config) -> Self {
        Self { config: config.page_size(PAGE_SIZE), ..Self::keeping(api, slim) }
    }
}

impl<K: Object, V: Send + Sync + 'static> Cache<K, V> {
    pub fn keeping(api: Api<K>, keep: impl Fn(K) -> V + Send + Sync + 'static) -> Self {
        let state = Mutex::new(State { objects: BTreeMap::new(), listeners: Vec::new(), revision: 0 });
        let config = watcher::Config::default().page_size(PAGE_SIZE);
        Self { api, config, keep: Box::new(keep), state, is_ready: watch::Sender::new(false) }
    }

    /// Keeps the cache current, and never returns.
    pub async fn watch(&self) {
        self.follow(false).await;
    }

    /// As [`Self::watch`], for a kind without which the controller is not ready.
    pub async fn watch_as_essential(&self) {
        self.follow(true).await;
    }

    async fn follow(&self, is_essential: bool) {
        let url = self.api.resource_url();
        let mut events = pin!(watcher::watcher(self.api.clone(), self.config.clone()).default_backoff());
        let mut unlisted = BTreeSet::new();
        while let Some(event) = events.next().await {
            if is_essential {
                access::note_watch(url, &event);
            }
            match event {
                Ok(Event::Init) => unlisted = self.state().objects.keys().cloned().collect(),
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    let (key, uid, version) = (Key::of(&object), object.uid(), object.resource_version());
                    unlisted.remove(&key);
                    self.store(key, Some(Entry { uid, version, kept: Arc::new((self.keep)(object)) }));
                }
                Ok(Event::Delete(object)) => self.store(Key::of(&object), None),
                Ok(Event::InitDone) => {
                    std::mem::take(&mut unlisted).into_iter().for_each(|key| self.store(key, None));
                    self.is_ready.send_replace(true);
                }
                Err(error) => tracing::warn!(error = access::describe_watch(&error), url, "cannot watch; retrying"),
            }
        }
    }

    /// Waits for the first complete list.
    pub async fn ready(&self) {
        let _ = self.is_ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.state().objects.get(key).map(|entry| entry.kept.clone())
    }

    /// For a kind that has no namespace.
    pub fn named(&self, name: &str) -> Option<Arc<V>> {
        self.get(&Key::new("", name))
    }

    pub fn all(&self) -> Vec<Arc<V>> {
        self.matching(|_| true)
    }

    pub fn matching(&self, is_wanted: impl Fn(&V) -> bool) -> Vec<Arc<V>> {
        self.state().objects.values().map(|entry| &entry.kept).filter(|kept| is_wanted(kept)).cloned().collect()
    }

    /// Grows with every change.
    pub fn revision(&self) -> u64 {
        self.state().revision
    }

    fn store(&self, key: Key, after: Option<Entry<V>>) {
        let mut state = self.state();
        let before = state.objects.remove(&key);
        state.listeners.iter().for_each(|listener| listener(before.as_ref(), after.as_ref()));
        state.objects.extend(after.map(|entry| (key, entry)));
        state.revision += 1;
    }

    fn state(&self) -> MutexGuard<'_, State<V>> {
        self.state.lock()
    }

    /// Every object there is, then each one that appears, changes or goes (in its last state).
    pub fn changes(&self) -> Changes<V> {
        self.listen(|before, after| before.version != after.version)
    }

    /// As [`Self::changes`], but a change counts only if it alters `aspect`. This keeps a job's own writes from
    /// cutting its backoff short.
    pub fn changes_to<T: PartialEq + 'static>(&self, aspect: fn(&V) -> T) -> Changes<V> {
        self.listen(move |before, after| aspect(&before.kept) != aspect(&after.kept))
    }

    fn listen(&self, differ: impl Fn(&Entry<V>, &Entry<V>) -> bool + Send + 'static) -> Changes<V> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let listener: Listener<V> = Box::new(move |before, after| {
            let counts =
                before.zip(after).is_none_or(|(before, after)| before.uid != after.uid || differ(before, after));
            if let Some(entry) = after.or(before).filter(|_| counts) {
                let _ = sender.send(entry.kept.clone());
            }
        });
        let mut state = self.state();
        state.objects.values().for_each(|entry| listener(None, Some(entry)));
        state.listeners.push(listener);
        UnboundedReceiverStream::new(receiver)
    }
}

/// Drops the bookkeeping that is often larger than the object itself.
fn slim<K: Resource>(mut object: K) -> K {
    let metadata = object.meta_mut();
    metadata.managed_fields = None;
    if let Some(annotations) = &mut metadata.annotations {
        annotations.remove(LAST_APPLIED);
    }
    object
}
