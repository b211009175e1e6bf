//! Whether a task group could run on a client. What cannot be told here counts as allowed: versions, regular
//! expressions, `distinct_property`, devices, and free processors, memory and ports.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde::Deserialize;

use super::clients::Client;
use super::jobs::{Allocation, Group, Job};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Constraint {
    #[serde(rename = "LTarget")]
    left: String,
    #[serde(rename = "RTarget")]
    right: String,
    #[serde(rename = "Operand")]
    operator: String,
}

/// One allocation of a task group, whether or not it exists.
pub struct Member<'a> {
    pub job: &'a Job,
    pub group: &'a Group,
    /// Such as `[0]`. Empty if its volumes are the same for any index.
    pub index: &'a str,
    /// Those of the whole job.
    pub allocations: &'a [Allocation],
}

impl Member<'_> {
    pub fn could_run_on(&self, client: &Client) -> bool {
        let Self { job, group, index, .. } = self;
        let of_tasks = group.tasks.iter().flat_map(|task| &task.constraints);
        job.datacenters.iter().any(|pattern| matches(pattern, &client.datacenter))
            && (job.node_pool == "all" || job.node_pool == client.node_pool)
            && job.constraints.iter().chain(&group.constraints).chain(of_tasks).all(|it| it.holds_on(client))
            && group.tasks.iter().all(|task| client.has_driver(&task.driver))
            && group.sources("host", index).all(|name| client.host_volumes.contains_key(&name))
            && !self.has_rival_on(client)
    }

    fn has_rival_on(&self, client: &Client) -> bool {
        let is_distinct =
            |all: &[Constraint]| all.iter().any(|it| it.operator == "distinct_hosts" && it.right != "false");
        self.allocations.iter().filter(|it| it.client == client.id && it.is_wanted()).any(|other| {
            is_distinct(&self.job.constraints)
                || other.task_group == self.group.name && is_distinct(&self.group.constraints)
        })
    }
}

impl Constraint {
    fn holds_on(&self, client: &Client) -> bool {
        let (left, right) = (resolve(&self.left, client), resolve(&self.right, client));
        let both = |test: fn(&str, &str) -> bool| left.zip(right).is_some_and(|(left, right)| test(left, right));
        match self.operator.as_str() {
            "=" | "==" | "is" => both(|left, right| left == right),
            "!=" | "not" => left != right,
            "<" => both(|left, right| order(left, right).is_lt()),
            "<=" => both(|left, right| order(left, right).is_le()),
            ">" => both(|left, right| order(left, right).is_gt()),
            ">=" => both(|left, right| order(left, right).is_ge()),
            "is_set" => left.is_some(),
            "is_not_set" => left.is_none(),
            "set_contains" | "set_contains_all" => both(|left, right| items(left).is_superset(&items(right))),
            "set_contains_any" => both(|left, right| !items(left).is_disjoint(&items(right))),
            "regexp" | "version" | "semver" => left.is_some(),
            _ => true,
        }
    }
}

fn resolve<'a>(target: &'a str, client: &'a Client) -> Option<&'a str> {
    let Some(name) = target.strip_prefix("${") else { return Some(target) };
    let value = match name.strip_suffix('}')?.split_once('.')? {
        ("node", "unique.id") => &client.id,
        ("node", "unique.name") => &client.name,
        ("node", "datacenter") => &client.datacenter,
        ("node", "class") => &client.node_class,
        ("node", "pool") => &client.node_pool,
        ("attr", key) => client.attributes.get(key)?,
        ("meta", key) => client.meta.get(key)?,
        _ => return None,
    };
    Some(value)
}

fn order(left: &str, right: &str) -> Ordering {
    let as_numbers = || left.parse::<f64>().ok()?.partial_cmp(&right.parse().ok()?);
    as_numbers().unwrap_or_else(|| left.cmp(right))
}

fn items(list: &str) -> BTreeSet<&str> {
    list.split(',').map(str::trim).collect()
}

/// A `*` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).filter_map(|skipped| text.get(skipped..)).any(|end| matches(rest, end))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn client() -> Client {
        let client = json!({
            "ID": "a", "Name": "one", "Datacenter": "eu-west", "NodePool": "default", "HostVolumes": null,
            "Attributes": {"cpu.numcores": "16"}, "Meta": {"disks": "ssd, nvme"}, "Drivers": {"docker": {"Healthy": true}},
        });
        from_value(client).unwrap()
    }

    fn could_run(of_job: Value, of_group: Value, allocations: &[Allocation]) -> bool {
        let mut job = json!({"Datacenters": ["*"], "NodePool": "default", "TaskGroups": [of_group]});
        job.as_object_mut().unwrap().extend(of_job.as_object().unwrap().clone());
        let job: Job = from_value(job).unwrap();
        Member { job: &job, group: &job.task_groups[0], index: "", allocations }.could_run_on(&client())
    }

    #[test]
    fn constraints_are_judged_by_the_clients_attributes() {
        for (left, operator, right, holds) in [
            ("${node.unique.name}", "=", "one", true),
            ("${node.unique.name}", "=", "two", false),
            ("${meta.rack}", "!=", "r1", true),
            ("${attr.cpu.numcores}", ">", "8", true),
            ("${attr.cpu.numcores}", "<=", "8", false),
            ("${meta.disks}", "set_contains", "nvme,ssd", true),
            ("${meta.disks}", "set_contains_any", "hdd", false),
            ("${meta.rack}", "is_set", "", false),
            ("${meta.rack}", "regexp", "r.*", false),
        ] {
            let group = json!({"Constraints": [{"LTarget": left, "Operand": operator, "RTarget": right}]});
            assert_eq!(could_run(json!({}), group, &[]), holds, "{left} {operator} {right}");
        }
    }

    #[test]
    fn the_datacenter_pool_drivers_and_host_volumes_must_fit() {
        assert!(could_run(json!({"Datacenters": ["us", "eu-*"], "NodePool": "all"}), json!({}), &[]));
        assert!(!could_run(json!({"Datacenters": ["*-east"]}), json!({}), &[]));
        assert!(!could_run(json!({"NodePool": "gpu"}), json!({}), &[]));
        assert!(!could_run(json!({}), json!({"Tasks": [{"Driver": "qemu"}]}), &[]));
        assert!(!could_run(json!({}), json!({"Volumes": {"keys": {"Type": "host", "Source": "keys"}}}), &[]));
    }

    #[test]
    fn distinct_hosts_keeps_it_from_a_client_that_runs_another_of_its_group() {
        let group = json!({"Name": "db", "Constraints": [{"Operand": "distinct_hosts"}]});
        let of = |name| [from_value(json!({"NodeID": "a", "TaskGroup": name, "DesiredStatus": "run"})).unwrap()];
        assert!(!could_run(json!({}), group.clone(), &of("db")));
        assert!(could_run(json!({}), group, &of("web")));
    }
}
