//! Cloning a volume, with as much of the request as the controller's release understands.

use serde_json::json;

use super::group::Filter;
use super::model::{CloneStatus, Cloning, property};
use super::{COPY_TIMEOUT, Cluster, CreateRequest, DEFINITIONS, Error as LinstorError, ObjectName, poll};
use crate::volume::{Error, Result};

/// From this version of the API, which came with LINSTOR 1.30, a clone can have its own group and layers.
const TAKES_GROUP: (u32, u32) = (1, 24);
/// From this one, which came with LINSTOR 1.32, it can have its own properties.
const TAKES_PROPERTIES: (u32, u32) = (1, 26);

impl Cluster {
    pub async fn start_clone(&self, request: &CreateRequest, source: &ObjectName, rules: &Filter) -> Result<()> {
        let (version, path) = (self.api.version().await?, [DEFINITIONS, source, "clone"]);
        let mut clone = json!({ "name": *request.resource });
        if version >= TAKES_GROUP {
            clone["resource_group"] = json!(*request.options.group.name);
            if !rules.layer_stack.is_empty() {
                clone["layer_list"] = json!(rules.layer_stack);
            }
        } else {
            self.check_same_layers(source, rules).await?;
        }
        if version >= TAKES_PROPERTIES {
            clone["override_props"] = json!({ property::UNFINISHED: request.origin_text() });
            clone["delete_props"] = json!([property::COMPLETED_BY]);
            return Ok(self.api.post(&path, clone).await?);
        }
        // The clone gets all of its source's properties, so the source carries the mark that the clone is unfinished.
        let mark = property::unfinished_clone(&request.resource);
        self.api.set_properties(source, [(mark.clone(), request.origin_text())].into(), &[]).await?;
        let outcome = self.api.post(&path, clone).await;
        if !matches!(outcome, Err(LinstorError::NoAnswer(_))) {
            self.api.set_properties(source, [].into(), &[&mark]).await?;
        }
        Ok(outcome?)
    }

    async fn check_same_layers(&self, source: &ObjectName, rules: &Filter) -> Result<()> {
        let wanted = || rules.layer_stack.iter().map(String::as_str).filter(|layer| *layer != "STORAGE");
        let replicas = self.api.replicas(source).await?;
        let has = replicas.iter().find(|one| one.holds_data()).map(|one| one.layer_names());
        if rules.layer_stack.is_empty() || has.is_none_or(|has| has.filter(|it| *it != "STORAGE").eq(wanted())) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "before LINSTOR 1.30 a clone has the layers of its source; give its class the layerList of {source}, or \
             upgrade LINSTOR"
        )))
    }

    pub async fn await_clone(&self, request: &CreateRequest, source: &ObjectName) -> Result<()> {
        let target = &request.resource;
        let path = [DEFINITIONS, source, "clone", target];
        let has_ended = |seen: &Cloning| seen.status != CloneStatus::Cloning;
        match poll(COPY_TIMEOUT, || self.api.get(&path, &[]), has_ended).await?.status {
            CloneStatus::Complete => self.complete_old_clone(request, source).await,
            CloneStatus::Cloning => Err(LinstorError::still_filling("cloning", target).into()),
            CloneStatus::Failed => Err(LinstorError::Failed(format!("cloning {source} into {target}")).into()),
        }
    }

    /// Does what a LINSTOR before 1.32 left out, and clears a mark that an interrupted call left on the source.
    async fn complete_old_clone(&self, request: &CreateRequest, source: &ObjectName) -> Result<()> {
        let (mark, group) = (property::unfinished_clone(&request.resource), &request.options.group);
        let Some(clone) = self.api.definition(&request.resource).await?.filter(|it| it.has_clone_mark()) else {
            return Ok(());
        };
        if self.api.definition(source).await?.is_some_and(|source| source.property(&mark).is_some()) {
            self.api.set_properties(source, [].into(), &[&mark]).await?;
        }
        if !group.name.is(&clone.resource_group_name) {
            let _joining = self.groups.read().await;
            group.ensure(&self.api).await?;
            self.api.put(&[DEFINITIONS, &request.resource], json!({ "resource_group": *group.name })).await?;
        }
        Ok(())
    }
}
