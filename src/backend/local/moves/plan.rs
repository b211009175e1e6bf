//! Which volumes go together, and to which node.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use super::Mover;
use crate::peers::Survey;
use crate::peers::protocol::{Incoming, Outgoing, Pools, Weigh};
use crate::pool::{Key, MoveError};
use crate::volume::{
    Error, Move, MoveId, MovedItem, NodeLabel, Order, Phase, Plan, PoolName, Result, Size, VolumeId, Workload,
};

/// What must end up on one node.
struct Group {
    items: Vec<MovedItem>,
    workload: Workload,
}

/// The bytes that each pool of each possible target can grant.
type Rooms = BTreeMap<NodeLabel, BTreeMap<PoolName, u64>>;

fn take(room: &mut BTreeMap<PoolName, u64>, items: &[MovedItem]) {
    for item in items {
        room.entry(item.target_pool().clone()).and_modify(|bytes| *bytes = bytes.saturating_sub(item.bytes.0));
    }
}

impl Mover {
    pub(super) async fn make_plan(&self, order: &Order) -> Result<Plan> {
        if order.volumes.is_none() && order.to.as_ref() == Some(&order.from) {
            return Err(Error::BadField {
                field: "--to",
                problem: "names the node that is to be emptied; name another".into(),
            });
        }
        let survey = self.survey_with(&order.from).await?;
        survey.standing(&order.from)?;
        let from_pool = survey.present.get(&order.from).map(|present| present.pool.to_string()).unwrap_or_default();
        let mut rooms = self.rooms(survey, order).await?;
        let mut plan = Plan::default();
        let mut groups = self.groups(order, &mut plan.obstacles).await?;
        if groups.iter().flat_map(|group| &group.items).any(|item| !item.target_pool().is_default()) {
            self.add_extra_pools(&mut rooms).await;
        }

        let outgoing = self.cluster.ask(&order.from, Outgoing).await?;
        let running = outgoing.into_iter().filter(|status| status.it.phase != Phase::Undone);
        let incoming = self.cluster.ask(&order.from, Incoming).await?;
        let is_shared = |it: &Move, group: &Group| {
            let keys = |items: &[MovedItem]| items.iter().map(|item| Key::in_id(&item.id)).collect::<BTreeSet<_>>();
            !keys(&it.items).is_disjoint(&keys(&group.items))
        };
        for status in running {
            let it = status.it;
            if let Some(room) = rooms.get_mut(&it.to).filter(|_| status.total == 0 && it.phase == Phase::Copying) {
                take(room, &it.items);
            }
            let Some(group) = groups.iter_mut().find(|group| is_shared(&it, group)) else { continue };
            let label = group.label();
            // What its workload has taken up since must follow.
            group.workload.nodes = Some([it.to.clone()].into());
            for group in &mut groups {
                group.items.retain(|item| it.items.iter().all(|moving| moving.id != item.id));
            }
            groups.retain(|group| !group.items.is_empty());
            if it.phase == Phase::Undoing {
                plan.obstacles.push(format!("the last move of {label} is still being undone; retry then"));
            } else if order.to.as_ref().map_or(!it.stays_on_its_node(), |to| *to == it.to)
                && order.pool.as_ref().is_none_or(|pool| it.items.iter().any(|item| item.target_pool() == pool))
            {
                plan.moves.push(Move { rate: order.rate.or(it.rate), ..it });
            } else {
                plan.obstacles.push(MoveError::Moving { id: label, to: it.destination() }.to_string());
            }
        }
        if order.to.as_ref() == Some(&order.from) {
            groups.iter_mut().for_each(|group| group.items.retain(|item| *item.target_pool() != item.pool));
            groups.retain(|group| !group.items.is_empty());
        }
        for it in incoming.iter().filter(|it| it.phase == Phase::HandedOver) {
            if matches!(self.advance(it, it.phase, None).await, Ok(None)) {
                continue;
            }
            let unfinished = groups.extract_if(.., |group| is_shared(it, group));
            let wait = |group: Group| format!("{} is still arriving from node {}; retry then", group.label(), it.from);
            plan.obstacles.extend(unfinished.map(wait));
        }

        // The largest are the hardest to place.
        groups.sort_by_key(|group| Reverse(group.bytes()));
        for group in groups {
            match group.choose(&mut rooms, order) {
                Ok(to) => plan.moves.push(group.into_move(order, &from_pool, to, self.orchestrator.is_some())),
                Err(obstacle) => plan.obstacles.push(obstacle),
            }
        }
        Ok(plan)
    }

    /// A node that does not say has only its default pool.
    async fn add_extra_pools(&self, rooms: &mut Rooms) {
        for (node, room) in rooms {
            let pools =
                self.cluster.ask(node, Pools).await.unwrap_or_default().into_iter().filter(|it| it.problem.is_none());
            room.extend(pools.filter_map(|pool| Some((pool.name.parse().ok()?, pool.grantable_bytes?.0))));
        }
    }

    /// What the default pool of each possible target can grant.
    async fn rooms(&self, mut survey: Survey, order: &Order) -> Result<Rooms> {
        if let Some(to) = &order.to {
            if !survey.present.contains_key(to) {
                survey = self.survey_with(to).await?;
            }
            if survey.standing(to)?.is_evacuating {
                return Err(MoveError::Evacuating(to.clone()).into());
            }
            if survey.forgotten.contains(to) {
                return Err(Error::Forgotten(to.clone()));
            }
        }
        let is_wanted = |node: &&NodeLabel| order.to.as_ref().map_or(**node != order.from, |to| to == *node);
        let open = survey.present.keys().filter(is_wanted).filter(|node| survey.takes_copies(node));
        Ok(open
            .filter_map(|node| Some((node.clone(), [(PoolName::default(), survey.standing(node).ok()?.room.0)].into())))
            .collect())
    }

    async fn groups(&self, order: &Order, obstacles: &mut Vec<String>) -> Result<Vec<Group>> {
        let weigh = async |volumes, obstacles: &mut Vec<String>| {
            let weighed = self.cluster.ask(&order.from, Weigh(volumes)).await?.into_iter();
            let sound = weighed.filter_map(|item| item.map_err(|problem| obstacles.push(problem)).ok());
            Result::Ok(sound.map(|item| (item.id.clone(), item)).collect::<BTreeMap<_, _>>())
        };
        let mut items = weigh(order.volumes.clone(), obstacles).await?;
        items.values_mut().for_each(|item| item.to_pool = order.pool.clone());
        let is_within = order.to.as_ref() == Some(&order.from);
        let volumes = items.values().filter(|item| !item.is_snapshot).map(|item| VolumeId::made(item.id.clone()));
        let workloads = match &self.orchestrator {
            Some(orchestrator) => orchestrator.workloads(&volumes.collect::<Vec<_>>()).await?,
            None => Vec::new(),
        };
        if let Some(named) = order.volumes.as_ref().filter(|_| !is_within) {
            let others = workloads.iter().flat_map(|workload| &workload.volumes).filter(|id| !named.contains(id));
            items.extend(weigh(Some(others.cloned().collect()), obstacles).await?);
        }
        let (mut groups, is_any_unsound) = (Vec::new(), !obstacles.is_empty());
        for workload in workloads {
            let items: Vec<_> = workload.volumes.iter().filter_map(|id| items.remove(id.as_str())).collect();
            let group = Group { items, workload };
            match group.items.len() {
                0 => {}
                // A workload whose volumes were on two nodes could run on neither.
                count if is_any_unsound && count < group.workload.volumes.len() => {
                    obstacles.push(format!("{} stays, since a volume that is used with it cannot move", group.label()));
                }
                _ => groups.push(group),
            }
        }
        groups.extend(items.into_values().map(|item| Group { items: vec![item], workload: Workload::default() }));
        Ok(groups)
    }
}

impl Group {
    fn bytes(&self) -> u64 {
        self.items.iter().fold(0, |sum, item| item.bytes.0.saturating_add(sum))
    }

    fn label(&self) -> String {
        self.items.iter().map(MovedItem::label).collect::<Vec<_>>().join(" and ")
    }

    /// Takes the node with the most room left, which spreads the volumes.
    fn choose(&self, rooms: &mut Rooms, order: &Order) -> std::result::Result<NodeLabel, String> {
        let (label, is_any, mut needs) = (self.label(), !rooms.is_empty(), BTreeMap::<_, u64>::new());
        self.items.iter().for_each(|item| *needs.entry(item.target_pool()).or_default() += item.bytes.0);
        // The pool that would have the least left, with what it can grant and what is asked of it.
        let tightest = |room: &BTreeMap<PoolName, u64>| {
            let pools = needs.iter().map(|(&pool, &bytes)| (pool, room.get(pool).copied(), bytes));
            let left = |(pool, room, bytes): (_, Option<u64>, u64)| {
                (room.map(|room| i128::from(room) - i128::from(bytes)), pool, room, bytes)
            };
            pools.map(left).min()
        };
        let may_run = |node: &NodeLabel| {
            *node == order.from || self.workload.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
        };
        let users = self.workload.names.iter().map(String::as_str).collect::<Vec<_>>().join(" and ");
        let open = rooms
            .iter_mut()
            .filter(|(node, _)| may_run(node))
            .filter_map(|(node, room)| Some((tightest(room)?, node, room)));
        match open.max_by_key(|((left, ..), node, _)| (*left, Reverse(*node))) {
            Some(((Some(0..), ..), node, room)) => {
                take(room, &self.items);
                Ok(node.clone())
            }
            Some(((_, pool, Some(room), bytes), node, _)) => Err(format!(
                "{label} needs {}, and node {node} can grant {}{}{}; free some space, or add a node",
                Size(bytes),
                Size(room),
                if pool.is_default() { String::new() } else { format!(" in its pool {pool}") },
                if order.to.is_none() { ", which is the most of any" } else { "" },
            )),
            Some(((_, pool, None, _), node, _)) => Err(format!(
                "{label} needs a pool {pool}, and {}; see `stowage status`, or choose another with `stowage volume move --pool`",
                if order.to.is_some() {
                    format!("node {node} has none that it can use")
                } else {
                    "no other node has one".into()
                },
            )),
            None if is_any => {
                let place = order.to.as_ref().map_or("any other node".into(), |node| format!("node {node}"));
                let users = if users.is_empty() { "a workload" } else { &users };
                Err(format!("{users} could not run on {place}, so {label} stays; look at its constraints and the node"))
            }
            None => Err(format!("no other node can take {label}; add one, or see `stowage node list`")),
        }
    }

    fn into_move(self, order: &Order, from_pool: &str, to: NodeLabel, is_orchestrated: bool) -> Move {
        Move {
            id: MoveId::random(),
            from: order.from.clone(),
            from_pool: from_pool.into(),
            to,
            is_orchestrated,
            items: self.items,
            workloads: self.workload.names,
            rate: order.rate,
            phase: Phase::Copying,
            since: SystemTime::now(),
            reason: None,
        }
    }
}
