//! Makes one of the chart's classes the default for as long as the cluster has no other.
//!
//! The chart cannot do this itself. It may be rendered with no cluster to look at, and Kubernetes gives claims to the
//! newest of several defaults, so a fixed mark would take them from a class that was there before.

use std::sync::Arc;

use futures_util::StreamExt;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::metadata::{Object, annotation, merge};
use super::{Cache, Context, Result, queue};

/// Set by the chart: a number on each class that may become the default, the lowest first, or [`ALWAYS`].
const RANK: &str = "stowage.csi/default-rank";
/// The chart's values make this class the default, whatever others there are.
const ALWAYS: &str = "always";
/// Tells a controller's mark from a person's, which is never taken off.
const MADE_DEFAULT: &str = "stowage.csi/made-default";

/// A kind of class.
pub struct Kind<K> {
    /// The annotation that marks a default.
    pub mark: &'static str,
    /// An older spelling that Kubernetes honours too.
    pub old_mark: Option<&'static str>,
    pub is_per_driver: bool,
    pub driver: fn(&K) -> &str,
}

pub async fn run(context: &Context) {
    let kind = Kind {
        mark: "storageclass.kubernetes.io/is-default-class",
        old_mark: Some("storageclass.beta.kubernetes.io/is-default-class"),
        is_per_driver: false,
        driver: |class: &k8s_openapi::api::storage::v1::StorageClass| &class.provisioner,
    };
    kind.keep_a_default(&context.classes, &context.settings.driver).await;
}

enum Change {
    Mark,
    Unmark,
    /// Someone has overruled the controller, so the class's mark is theirs from now on.
    Disown,
}

impl<K: Object + Sync> Kind<K> {
    /// Changes only the classes of `driver`, and never returns. Each driver's controller applies the same rule.
    pub async fn keep_a_default(&self, classes: &Cache<K>, driver: &str) {
        classes.ready().await;
        let changes = classes.changes().map(|_| self.mark);
        queue::work("default class", changes, |_| self.reconcile(classes, driver)).await;
    }

    async fn reconcile(&self, classes: &Cache<K>, driver: &str) -> Result<()> {
        let is_own = |class: &K| (self.driver)(class) == driver;
        let rivals = classes.matching(|class| !self.is_per_driver || is_own(class));
        for class in rivals.iter().filter(|class| is_own(class)) {
            let (annotations, outcome) = match self.change(class, &rivals) {
                Some(Change::Mark) => (json!({ self.mark: "true", MADE_DEFAULT: "true" }), "is now the default"),
                Some(Change::Unmark) => (json!({ self.mark: null, MADE_DEFAULT: null }), "is no longer the default"),
                Some(Change::Disown) => (json!({ MADE_DEFAULT: null }), "was unmarked by someone else"),
                None => continue,
            };
            let name = class.name_any();
            let metadata = json!({ "resourceVersion": class.resource_version(), "annotations": annotations });
            merge(&classes.api, &name, json!({ "metadata": metadata })).await?;
            tracing::info!(class = name, annotation = self.mark, "a class {outcome}");
        }
        Ok(())
    }

    fn change(&self, class: &K, all: &[Arc<K>]) -> Option<Change> {
        let mut others = all.iter().map(Arc::as_ref).filter(|other| other.meta().name != class.meta().name);
        if annotation(class, MADE_DEFAULT).is_none() {
            let own = self.place_as_candidate(class)?;
            let is_ahead = |other: &K| self.place_as_candidate(other).is_some_and(|place| place < own);
            return (!others.any(|other| self.is_default(other) || is_ahead(other))).then_some(Change::Mark);
        }
        if annotation(class, self.mark) != Some("true") {
            return Some(Change::Disown);
        }
        let Some(own) = place(class) else {
            return (annotation(class, RANK) != Some(ALWAYS)).then_some(Change::Unmark);
        };
        // Of two classes that controllers marked at the same moment, exactly one gives way.
        let gives_way =
            |other: &K| annotation(other, MADE_DEFAULT).is_some() && place(other).is_some_and(|it| it > own);
        others.any(|other| self.is_default(other) && !gives_way(other)).then_some(Change::Unmark)
    }

    fn marks<'a>(&self, class: &'a K) -> impl Iterator<Item = &'a str> {
        [Some(self.mark), self.old_mark].into_iter().filter_map(move |mark| annotation(class, mark?))
    }

    fn is_default(&self, class: &K) -> bool {
        self.marks(class).any(|value| value == "true")
    }

    /// A mark of `false` is how Kubernetes' manual has a person turn a default off.
    fn place_as_candidate(&self, class: &K) -> Option<(u32, String)> {
        place(class).filter(|_| self.marks(class).next().is_none())
    }
}

fn place(class: &impl Resource) -> Option<(u32, String)> {
    Some((annotation(class, RANK)?.parse().ok()?, class.name_any()))
}
