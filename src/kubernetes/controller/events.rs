//! Events, as `kubectl describe` shows them. A repeat raises the count of the first one.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use serde_json::json;

use super::error::{Error, Result, worth_reporting};
use super::metadata::{merge, short_hash};
use super::{Settings, status};

const LONGEST_MESSAGE: usize = 1024;

/// An object is named by its `object_ref`. An Event that cannot be written is logged, and fails no job.
pub struct Events {
    client: Client,
    source: EventSource,
}

impl Events {
    pub fn new(client: Client, settings: &Settings) -> Self {
        let source = EventSource { component: Some(settings.driver.clone()), host: Some(settings.identity.clone()) };
        Self { client, source }
    }

    pub async fn normal(&self, about: &ObjectReference, reason: &str, message: &str) {
        self.record(about, "Normal", reason, message, message).await;
    }

    pub async fn warning(&self, about: &ObjectReference, reason: &str, message: &str) {
        self.record(about, "Warning", reason, message, message).await;
    }

    /// Keeps one Event for the reason, and replaces its message, so that a long copy does not bury the others.
    pub async fn progress(&self, about: &ObjectReference, reason: &str, message: &str) {
        self.record(about, "Normal", reason, "", message).await;
    }

    /// Passes `outcome` on, with a warning if it is a failure.
    pub async fn on_failure<T>(&self, about: &ObjectReference, reason: &str, outcome: Result<T>) -> Result<T> {
        if let Some(error) = worth_reporting(&outcome) {
            self.warning(about, reason, &error.to_string()).await;
        }
        outcome
    }

    /// Events with the same reason and `topic` are repeats of each other.
    async fn record(&self, about: &ObjectReference, kind: &str, reason: &str, topic: &str, message: &str) {
        let [topic, message] = [topic, message].map(|text| &text[..text.floor_char_boundary(LONGEST_MESSAGE)]);
        if let Err(error) = self.write(about, kind, reason, topic, message).await {
            tracing::warn!(%error, object = about.name, reason, "cannot record an event");
        }
    }

    async fn write(&self, about: &ObjectReference, kind: &str, reason: &str, topic: &str, message: &str) -> Result<()> {
        let api = Api::<Event>::namespaced(self.client.clone(), about.namespace.as_deref().unwrap_or("default"));
        // The name follows from the content, so a repeat is recognised by any controller, with nothing remembered.
        let name = format!("stowage.{}", short_hash(&json!([about.uid, about.name, reason, topic])));
        let now = status::now();
        let event = Event {
            metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
            involved_object: about.clone(),
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message.into()),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now.clone()),
            source: Some(self.source.clone()),
            ..Default::default()
        };
        match api.create(&PostParams::default(), &event).await.map_err(Error::from) {
            Err(error) if error.is_conflict() => {}
            outcome => return outcome.map(drop),
        }
        let first = api.get(&name).await?;
        let count = first.count.unwrap_or(1).saturating_add(1);
        let repeat = json!({ "count": count, "lastTimestamp": now, "message": message });
        merge(&api, &name, repeat).await.map(drop)
    }
}
