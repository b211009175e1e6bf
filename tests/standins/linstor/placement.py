"""The autoplacer, and what follows every change of replicas: tiebreakers and the quorum property."""

import itertools
import re
from collections import Counter

import satellite
from codes import Json
from model import AUTO_TIEBREAKER, DISKLESS_POOL, QUORUM, QUORUM_SET_BY, Cluster, Definition, Group, Node, Pool

Site = tuple[Node, Pool]
OVERSUBSCRIPTION = 20


def has_value(value: object) -> bool:
    return value not in (None, "", [], {})


def merge_filter(group: Group, asked: Json | None) -> Json:
    asked = {key: value for key, value in (asked or {}).items() if has_value(value)}
    if "storage_pool" in asked:
        asked.setdefault("storage_pool_list", [asked["storage_pool"]])
    return group.select_filter | asked


def free_kib(cluster: Cluster, pool: Pool) -> int:
    """A thin pool gives up only what has been written."""
    used = 0
    for definition in cluster.definitions:
        for replica in (replica for replica in definition.diskful if replica.pool is pool):
            written = sum(device.image.stat().st_blocks // 2 for device in replica.devices.values())
            used += written if pool.is_thin else definition.size_kib
    return max(pool.total_kib - used, 0)


def room_kib(cluster: Cluster, pool: Pool) -> int:
    return free_kib(cluster, pool) * (OVERSUBSCRIPTION if pool.is_thin else 1)


def is_listed(name: str, names: list[str] | None) -> bool:
    return not names or name.upper() in map(str.upper, names)


def is_eligible(cluster: Cluster, node: Node, rules: Json) -> bool:
    pattern, avoided = rules.get("not_place_with_rsc_regex"), rules.get("not_place_with_rsc")
    for name in (definition.name for definition in cluster.definitions if definition.replicas.get(node.name)):
        if (pattern and re.search(pattern, name, re.IGNORECASE)) or (avoided and is_listed(name, avoided)):
            return False
    is_target = node.props.get("AutoplaceTarget", "").lower() != "false"
    return node.is_online and is_target and is_listed(node.name, rules.get("node_name_list"))


def is_spread_well(nodes: list[Node], rules: Json) -> bool:
    for key, _, value in (rule.partition("=") for rule in rules.get("replicas_on_same", [])):
        values = {node.props.get(key) for node in nodes}
        if len(values) > 1 or None in values or (value and values != {value}):
            return False
    limits = {rule: 1 for rule in rules.get("replicas_on_different", []) if "=" not in rule}
    for key, limit in (limits | rules.get("x_replicas_on_different_map", {})).items():
        if any(count > limit for count in Counter(node.props[key] for node in nodes if key in node.props).values()):
            return False
    return True


def choose(cluster: Cluster, rules: Json, placed: list[Node], count: int, size_kib: int) -> list[Site] | None:
    """The roomiest sites for `count` more disks."""
    sites = []
    for node in (node for node in cluster.nodes if node not in placed and is_eligible(cluster, node, rules)):
        pools = [
            pool
            for pool in node.pools
            if pool.kind != "DISKLESS"
            and is_listed(pool.name, rules.get("storage_pool_list"))
            and is_listed(pool.kind, rules.get("provider_list"))
            and room_kib(cluster, pool) >= size_kib
        ]
        if pools:
            sites.append((node, max(pools, key=lambda pool: free_kib(cluster, pool))))
    sites.sort(key=lambda site: -free_kib(cluster, site[1]))
    choices = map(list, itertools.combinations(sites, count))
    return next((one for one in choices if is_spread_well(placed + [node for node, _ in one], rules)), None)


def diskless_pool(node: Node, rules: Json) -> Pool:
    wanted = rules.get("storage_pool_diskless_list") or []
    return next(filter(None, map(node.pools.get, wanted)), node.pools[DISKLESS_POOL])


def needs_tiebreaker(cluster: Cluster, definition: Definition) -> bool:
    disks = len(definition.diskful)
    has_client = any(replica.is_diskless and not replica.is_tiebreaker for replica in definition.members)
    is_wanted = cluster.setting(definition, AUTO_TIEBREAKER) == "true" and not (
        cluster.setting(definition, QUORUM_SET_BY) == "user" and cluster.setting(definition, QUORUM) == "off"
    )
    return definition.has_drbd and is_wanted and disks >= 2 and disks % 2 == 0 and not has_client


def balance_tiebreaker(cluster: Cluster, definition: Definition) -> None:
    current = next((replica for replica in definition.members if replica.is_tiebreaker), None)
    if not needs_tiebreaker(cluster, definition):
        if current and current.node.is_online:
            current.is_deleting = True
        return
    if current:
        return
    # One that is being deleted is taken over, and so never goes.
    if leaving := next((replica for replica in definition.replicas if replica.is_deleting), None):
        leaving.is_deleting, leaving.is_tiebreaker, leaving.pool = False, True, leaving.node.pools[DISKLESS_POOL]
        return
    rules, placed = definition.group.select_filter, [replica.node for replica in definition.replicas]
    for node in cluster.nodes:
        if node not in placed and is_eligible(cluster, node, rules) and is_spread_well(placed + [node], rules):
            satellite.enrol(definition, node, diskless_pool(node, rules)).is_tiebreaker = True
            return


def settle(cluster: Cluster, definition: Definition, kill_mkfs: bool = False) -> list[Json]:
    """Ends a change of replicas. Gives a warning for each satellite that could not be told."""
    balance_tiebreaker(cluster, definition)
    if cluster.setting(definition, "DrbdOptions/auto-quorum") == "disabled":
        # Up to 1.30, LINSTOR then leaves the definition alone. Later releases copy an inherited rule to it.
        pass
    elif definition.has_drbd and cluster.setting(definition, QUORUM_SET_BY) != "user":
        disks, everyone = len(definition.diskful), len(definition.members)
        definition.props[QUORUM] = "majority" if disks >= 2 and everyone >= 3 else "off"
    elif definition.has_drbd and QUORUM_SET_BY not in definition.props:
        definition.props[QUORUM] = (cluster.props | definition.group.props).get(QUORUM, "majority")
    return satellite.deploy(cluster, definition, kill_mkfs)
