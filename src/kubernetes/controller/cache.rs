//! One watch of one kind of object, shared by all jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Debug};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::{Stream, StreamExt};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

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

/// Told of an object before and after a change.
type Listener<K> = Box<dyn Fn(Option<&Arc<K>>, Option<&Arc<K>>) + Send>;

/// Cached objects lag behind the API server and lack some metadata, so change them with patches only.
pub struct Cache<K> {
    api: Api<K>,
    config: watcher::Config,
    state: Mutex<State<K>>,
    is_ready: watch::Sender<bool>,
}

struct State<K> {
    objects: BTreeMap<Key, Arc<K>>,
    listeners: Vec<Listener<K>>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Cache<K> {
    pub fn new(api: Api<K>) -> Self {
        Self::selecting(api, watcher::Config::default())
    }

    pub fn selecting(api: Api<K>, config: watcher::Config) -> Self {
        let state = Mutex::new(State { objects: BTreeMap::new(), listeners: Vec::new() });
        Self { api, config: config.page_size(PAGE_SIZE), state, is_ready: watch::Sender::new(false) }
    }

    /// Keeps the cache current, and never returns.
    pub async fn watch(&self) {
        let mut events = pin!(watcher::watcher(self.api.clone(), self.config.clone()).default_backoff());
        let mut unlisted = BTreeSet::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => unlisted = self.state().objects.keys().cloned().collect(),
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    unlisted.remove(&Key::of(&object));
                    self.store(Key::of(&object), Some(slim(object)));
                }
                Ok(Event::Delete(object)) => self.store(Key::of(&object), None),
                Ok(Event::InitDone) => {
                    std::mem::take(&mut unlisted).into_iter().for_each(|key| self.store(key, None));
                    self.is_ready.send_replace(true);
                }
                Err(error) => tracing::warn!(%error, url = self.api.resource_url(), "cannot watch; retrying"),
            }
        }
    }

    /// Waits for the first complete list.
    pub async fn ready(&self) {
        let _ = self.is_ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    pub fn get(&self, key: &Key) -> Option<Arc<K>> {
        self.state().objects.get(key).cloned()
    }

    /// For a kind that has no namespace.
    pub fn named(&self, name: &str) -> Option<Arc<K>> {
        self.get(&Key::new("", name))
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.state().objects.values().cloned().collect()
    }

    /// Every object there is, then each one that appears, changes or goes (in its last state).
    pub fn changes(&self) -> impl Stream<Item = Arc<K>> + Send + Unpin + use<K> {
        self.changes_to(|object| object.resource_version())
    }

    /// As [`Self::changes`], but a change counts only if it alters `aspect`. This keeps a job's own writes from
    /// cutting its backoff short.
    pub fn changes_to<T: PartialEq + 'static>(
        &self,
        aspect: fn(&K) -> T,
    ) -> impl Stream<Item = Arc<K>> + Send + Unpin + use<K, T> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let listener: Listener<K> = Box::new(move |before, after| {
            let view = |object: &Arc<K>| (object.uid(), aspect(object));
            if let Some(object) = after.or(before).filter(|_| before.map(view) != after.map(view)) {
                let _ = sender.send(object.clone());
            }
        });
        let mut state = self.state();
        state.objects.values().for_each(|object| listener(None, Some(object)));
        state.listeners.push(listener);
        UnboundedReceiverStream::new(receiver)
    }

    fn store(&self, key: Key, after: Option<Arc<K>>) {
        let mut state = self.state();
        let before = match &after {
            Some(object) => state.objects.insert(key, object.clone()),
            None => state.objects.remove(&key),
        };
        state.listeners.iter().for_each(|listener| listener(before.as_ref(), after.as_ref()));
    }

    fn state(&self) -> MutexGuard<'_, State<K>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Drops the bookkeeping that is often larger than the object itself.
fn slim<K: Resource>(mut object: K) -> Arc<K> {
    let metadata = object.meta_mut();
    metadata.managed_fields = None;
    if let Some(annotations) = &mut metadata.annotations {
        annotations.remove(LAST_APPLIED);
    }
    Arc::new(object)
}
