"""The endpoints through which a test watches and disturbs the cluster. `--help` describes them."""

from collections import Counter
from dataclasses import replace

import satellite
import seeds
import views
from codes import Fail, Json, Refusal
from drbd import Drbd
from gateway import Fault, Gateway
from model import Cluster, Definition, Link, Node, Pool, Remote


def reveal(cluster: Cluster, definition: Definition) -> Json:
    drbd = Drbd(cluster, definition)
    replicas = {
        replica.name: {
            "device": replica.devices[0].path if 0 in replica.devices else None,
            "pool": replica.pool.name,
            "diskless": replica.is_diskless,
            "tiebreaker": replica.is_tiebreaker,
            "deleting": replica.is_deleting,
            "writable": drbd.may_write(replica),
            "quorum": drbd.has_quorum(replica),
            "volume_props": replica.volume_props.get(0, {}),
        }
        for replica in definition.replicas
    }
    return {
        "group": definition.group.name,
        "props": definition.props,
        "flags": sorted(definition.flags),
        "layers": definition.stack,
        "volumes": [views.volume_definition(volume) for volume in definition.volumes.values()],
        "replicas": replicas,
        "primaries": [term.node for term in definition.history if term.end is None],
        "history": [{"node": term.node, "from": term.start, "until": term.end} for term in definition.history],
        "two_writers": definition.name in cluster.two_writers,
    }


def reveal_remote(remote: Remote) -> Json:
    bases = {one.data.name: one.base.data.name if one.base else None for one in remote.backups if one.is_whole}
    return {"settings": remote.settings, "backups": bases}


def state(gateway: Gateway) -> Json:
    cluster = gateway.cluster
    return {
        "nodes": {node.name: views.node(node) for node in cluster.nodes},
        "groups": {group.name: views.group(group) for group in cluster.groups},
        "resources": {definition.name: reveal(cluster, definition) for definition in cluster.definitions},
        "snapshots": [views.snapshot(owner, one) for owner in cluster.definitions for one in owner.snapshots],
        "remotes": {remote.name: reveal_remote(remote) for remote in cluster.remotes},
        "stores": cluster.stores,
        "held": gateway.held,
        "two_writers": sorted(cluster.two_writers),
        "violations": gateway.checker.violations if gateway.checker else [],
    }


def disturb(cluster: Cluster, node: Node, event: str, delays: Json) -> None:
    if event == "partition" and "from" in delays:
        node.cut_from.update(cluster.nodes[name].name for name in delays["from"])
        return
    settings = replace(cluster.settings, **delays)
    if event in ("down", "satellite-down") and node.satellite.works:
        for definition in cluster.definitions:
            if replica := definition.replicas.get(node.name):
                replica.last_report = views.report(cluster, definition, replica)
        node.satellite.lose(settings.satellite_seconds)
    if event in ("down", "partition"):
        node.replication.lose(settings.drbd_seconds)
    if event == "down":
        node.is_running = False
    if event == "up":
        node.is_running, node.satellite, node.replication = True, Link(), Link()
        node.cut_from.clear()
        for definition in cluster.definitions:
            satellite.deploy(cluster, definition)


def serve(gateway: Gateway, method: str, path: list[str], body: Json) -> Json:
    cluster, answer = gateway.cluster, {}
    satellite.catch_up(cluster)
    match method, path:
        case "GET", ["state"]:
            return state(gateway)
        case "GET", ["requests"]:
            log = gateway.log
            return {"total": len(log), "by_route": Counter(record["route"] for record in log), "log": log}
        case "DELETE", ["requests"]:
            gateway.log.clear()
        case "POST", ["settings"]:
            cluster.settings = replace(cluster.settings, **body)
        case "POST", ["nodes"]:
            asked = body.get("pools", {"pool_k8s": {}})
            pools = [Pool(name, one.get("kind", "LVM_THIN"), one.get("gib", 100) << 20) for name, one in asked.items()]
            cluster.nodes.add(Node.with_pools(body["name"], pools, body.get("props", {})))
        case "POST", ["nodes", name, "down" | "satellite-down" | "partition" | "up" as event]:
            disturb(cluster, cluster.nodes[name], event, body)
        case "POST", ["nodes", name, "demote"]:
            replica = cluster.definitions[body["resource"]].replicas[name]
            replica.is_failing = replica.is_primary
        case "POST", ["nodes", name, "properties"]:
            owner = cluster.definitions[body["resource"]].replicas[name] if "resource" in body else cluster.nodes[name]
            owner.props.update(body["props"])
        case "POST", ["faults"]:
            gateway.faults.append(Fault(**body))
        case "DELETE", ["faults"]:
            gateway.faults.clear()
        case "POST", ["release"]:
            gateway.release()
        case "POST", ["volumes"]:
            answer = seeds.Seed(**body).plant(cluster)
        case _:
            raise Refusal(Fail.UNKNOWN, "There is no such control; see --help.")
    satellite.catch_up(cluster)
    return answer
