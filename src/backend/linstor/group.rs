//! The resource group that holds a class's rules of placement and its properties.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::model::{Properties, StoragePool};
use super::{Api, Error, ObjectName, Tolerate, UPSTREAM_NAME, code};
use crate::volume::Result;

const GROUPS: &str = "resource-groups";
const HASHED_PREFIX: &str = "sc";
/// What LINSTOR gives a new group that names no number of replicas.
const LINSTORS_PLACE_COUNT: usize = 2;

/// The order of the fields, and what is left out, decide a group's name and so must stay as upstream has them.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Filter {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place_count: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub storage_pool_list: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_place_with_rsc_regex: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas_on_same: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas_on_different: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub x_replicas_on_different_map: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub layer_stack: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub diskless_on_remaining: bool,
}

impl Filter {
    fn usual() -> Self {
        Self { place_count: Some(1), layer_stack: vec!["DRBD".into(), "STORAGE".into()], ..Self::default() }
    }

    /// Takes each unset field from `base`.
    fn over(&self, base: &Self) -> Self {
        fn pick<T: Clone + Default + PartialEq>(own: &T, base: &T) -> T {
            if *own == T::default() { base.clone() } else { own.clone() }
        }
        Self {
            place_count: pick(&self.place_count, &base.place_count),
            storage_pool_list: pick(&self.storage_pool_list, &base.storage_pool_list),
            not_place_with_rsc_regex: pick(&self.not_place_with_rsc_regex, &base.not_place_with_rsc_regex),
            replicas_on_same: pick(&self.replicas_on_same, &base.replicas_on_same),
            replicas_on_different: pick(&self.replicas_on_different, &base.replicas_on_different),
            x_replicas_on_different_map: pick(&self.x_replicas_on_different_map, &base.x_replicas_on_different_map),
            layer_stack: pick(&self.layer_stack, &base.layer_stack),
            diskless_on_remaining: self.diskless_on_remaining || base.diskless_on_remaining,
        }
    }

    /// Whether a replica's data may lie in this pool.
    pub fn allows(&self, pool: &StoragePool) -> bool {
        let mut named = self.storage_pool_list.iter();
        let is_named = named.len() == 0 || named.any(|name| name.eq_ignore_ascii_case(&pool.storage_pool_name));
        is_named && pool.has_disks()
    }

    pub fn replicas(&self) -> usize {
        self.place_count.unwrap_or(1).max(1)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    props: Properties,
    select_filter: Filter,
}

pub struct GroupOptions {
    pub name: ObjectName,
    /// The settings that the class gives.
    given: Filter,
    /// `given`, completed with the defaults.
    whole: Filter,
    properties: Properties,
}

impl GroupOptions {
    /// A class that names no group gets one called after its settings, so that equal classes share it.
    pub fn new(name: Option<ObjectName>, mut given: Filter, properties: Properties) -> Result<Self> {
        #[derive(Serialize)]
        struct Hashed<'a> {
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            override_props: &'a Properties,
            select_filter: &'a Filter,
        }
        let mut whole = given.over(&Filter::usual());
        // A count of zero leaves the number of replicas to the group.
        if given.place_count == Some(0) {
            (given.place_count, whole.place_count) = (None, None);
        }
        let text = serde_json::to_string(&Hashed { override_props: &properties, select_filter: &whole })?;
        let as_go_writes_it = text.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
        let hashed = || ObjectName::hashed(HASHED_PREFIX, &format!("resourcegroup.{UPSTREAM_NAME}"), &as_go_writes_it);
        Ok(Self { name: name.unwrap_or_else(hashed), given, whole, properties })
    }

    /// The layers, topmost first. A named group keeps its own unless the class gives some.
    pub async fn layers(&self, api: &Api) -> Result<Vec<String>> {
        let is_open = self.given.layer_stack.is_empty() && !is_hashed(&self.name);
        Ok(if is_open { self.preview(api).await?.over(&self.whole) } else { self.whole.clone() }.layer_stack)
    }

    /// The rules that a new volume would be placed by.
    pub async fn preview(&self, api: &Api) -> Result<Filter> {
        Ok(self.rules_for(api.find(&[GROUPS, &self.name]).await?.as_ref()))
    }

    /// A group that an administrator made keeps what the class does not mention. Upstream would reset that, and so turn
    /// three replicas into one.
    fn rules_for(&self, existing: Option<&Group>) -> Filter {
        match existing {
            Some(group) if !is_hashed(&self.name) => self.given.over(&group.select_filter),
            _ => {
                let its_own = existing.and_then(|group| group.select_filter.place_count);
                let place_count = self.whole.place_count.or(its_own).or(Some(LINSTORS_PLACE_COUNT));
                Filter { place_count, ..self.whole.clone() }
            }
        }
    }

    pub async fn ensure(&self, api: &Api) -> Result<Filter> {
        let existing: Option<Group> = api.find(&[GROUPS, &self.name]).await?;
        let rules = self.rules_for(existing.as_ref());
        if existing.is_none() {
            // LINSTOR drops any properties in this request.
            let new = json!({ "name": *self.name, "select_filter": rules });
            api.post(&[GROUPS], new).await.or_if(|error| error.has_code(code::GROUP_EXISTS))?;
        }
        let group = existing.unwrap_or_else(|| Group { props: [].into(), select_filter: rules.clone() });
        // A changed property would reach every volume that the group has already.
        let differs = |(key, value): &(&String, &String)| {
            group.props.get(*key).is_some_and(|old| !old.eq_ignore_ascii_case(value))
        };
        if let Some((property, _)) = self.properties.iter().find(differs) {
            return Err(Error::GroupDiffers { group: self.name.to_string(), property: property.clone() }.into());
        }
        if rules != group.select_filter || self.properties.keys().any(|key| !group.props.contains_key(key)) {
            api.put(&[GROUPS, &self.name], json!({ "override_props": self.properties, "select_filter": rules }))
                .await?;
        }
        Ok(rules)
    }
}

pub async fn properties(api: &Api, name: &str) -> Result<Properties> {
    Ok(api.find::<Group>(&[GROUPS, name]).await?.unwrap_or_default().props)
}

pub fn is_hashed(name: &str) -> bool {
    ObjectName::is_hashed(HASHED_PREFIX, name)
}

/// A group with a name of its own may be an administrator's, and stays.
pub async fn delete_if_unused(api: &Api, name: &str) -> Result<()> {
    if !is_hashed(name) {
        return Ok(());
    }
    Ok(api.delete(&[GROUPS, name], &[]).await.or_if(|error| error.has_code(code::DEFINITION_EXISTS))?)
}
