"""The cluster's objects as the API shows them. Like LINSTOR, it leaves out what is empty."""

from typing import Any

import placement
from codes import Json, Warn, warning
from drbd import Drbd
from model import LAYERS, Cluster, Definition, Group, Node, Pool, Replica, Snapshot, Volume


def pruned(value: Any) -> Any:
    if isinstance(value, list):
        return [pruned(item) for item in value]
    if isinstance(value, dict):
        return {key: pruned(item) for key, item in value.items() if item not in (None, [], {})}
    return value


def node(one: Node) -> Json:
    interface = {"name": "default", "address": "127.0.0.1", "satellite_port": 3366, "is_active": True}
    return {
        "name": one.name,
        "type": "SATELLITE",
        "props": one.props,
        "net_interfaces": [interface | {"satellite_encryption_type": "PLAIN"}],
        "connection_status": "ONLINE" if one.is_online else "OFFLINE",
        "uuid": one.uuid,
        "storage_providers": sorted({pool.kind for pool in one.pools}) if one.is_online else None,
        "resource_layers": list(LAYERS) if one.is_online else None,
    }


def pool(cluster: Cluster, owner: Node, one: Pool) -> Json:
    space = {"free_capacity": placement.free_kib(cluster, one), "total_capacity": one.total_kib}
    provisioning = None if one.kind == "DISKLESS" else "Thin" if one.is_thin else "Fat"
    traits = {"SupportsSnapshots": str(one.has_snapshots).lower(), "Provisioning": provisioning}
    return {
        "storage_pool_name": one.name,
        "node_name": owner.name,
        "provider_kind": one.kind,
        "props": {} if one.kind == "DISKLESS" else {"StorDriver/StorPoolName": one.name} | one.props,
        "static_traits": traits,
        "free_space_mgr_name": f"{owner.name};{one.name}",
        "uuid": one.uuid,
        "supports_snapshots": one.has_snapshots,
        "external_locking": False,
    } | (space if owner.is_online else {"reports": [warning(Warn.NOT_CONNECTED, "The satellite is offline.")]})


def group(one: Group) -> Json:
    pools = one.select_filter.get("storage_pool_list", [])
    rules = one.select_filter | {"storage_pool": pools[0] if len(pools) == 1 else None}
    description = one.description or None
    return {"name": one.name, "description": description, "props": one.props, "select_filter": rules, "uuid": one.uuid}


def drbd_definition(one: Definition) -> Json:
    tuning = {"peer_slots": 7, "al_stripes": 1, "al_stripe_size_kib": 32}
    return tuning | {"port": 7000 + one.serial, "transport_type": "IP", "secret": one.uuid[:20], "down": False}


def definition(one: Definition, with_volumes: bool = False) -> Json:
    layers = [{"type": kind, "data": drbd_definition(one) if kind == "DRBD" else None} for kind in one.layers]
    return {
        "name": one.name,
        "props": one.props,
        "flags": sorted(one.flags),
        "layer_data": layers,
        "uuid": one.uuid,
        "resource_group_name": one.group.name,
        "volume_definitions": [volume_definition(volume) for volume in one.volumes.values()] if with_volumes else None,
    }


def volume_definition(one: Volume) -> Json:
    flags = ["RESIZE"] if one.is_resizing else []
    return {"volume_number": one.number, "size_kib": one.size_kib, "props": one.props, "flags": flags, "uuid": one.uuid}


def report(cluster: Cluster, owner: Definition, replica: Replica) -> Json:
    """What the node's satellite tells the controller; nothing once it is offline."""
    if not replica.node.satellite.works:
        return (replica.last_report or {}) if replica.node.is_online else {}
    if not owner.has_drbd:
        return {"disk_state": "Created"}
    drbd = Drbd(cluster, owner)
    side = drbd.side_of(replica)
    connections = {
        peer.name: {"connected": peer in side, "message": "Connected" if peer in side else "Connecting"}
        for peer in owner.members
        if peer is not replica
    }
    scores = {"promotion_score": drbd.promotion_score(replica), "may_promote": drbd.may_promote(replica)}
    return {
        "state": {"in_use": replica.is_primary},
        "disk_state": drbd.disk_state(replica),
        "drbd": {"connections": connections} | scores,
    }


def resource(cluster: Cluster, owner: Definition, replica: Replica) -> Json:
    """It has no `effective_props`, which in LINSTOR only ever tells of a skipped disk."""
    reported = report(cluster, owner, replica)
    layer: Json = {}
    for kind in reversed(owner.stack):
        layer = {"type": kind, "children": [layer] if layer else []}
        if kind == "DRBD":
            fixed = {"drbd_resource_definition": drbd_definition(owner), "node_id": replica.node_id, "peer_slots": 7}
            layer["drbd"] = fixed | reported.get("drbd", {})
    flags = {
        "DELETE": replica.is_deleting,
        "DRBD_DELETE": replica.is_deleting and owner.has_drbd,
        "DISKLESS": replica.is_diskless,
        "DRBD_DISKLESS": replica.is_diskless,
        "TIE_BREAKER": replica.is_tiebreaker,
    }
    return {
        "name": owner.name,
        "node_name": replica.name,
        "props": replica.props,
        "flags": [flag for flag, is_set in flags.items() if is_set],
        "layer_object": layer,
        "state": reported.get("state"),
        "uuid": replica.uuid,
        "create_timestamp": int(replica.created * 1000),
    }


def volume(cluster: Cluster, owner: Definition, replica: Replica, one: Volume) -> Json:
    device, disk_state = replica.devices.get(one.number), report(cluster, owner, replica).get("disk_state")
    path = device.path if device and "CLONING" not in owner.flags else None
    size_kib = device.size() // 1024 if device else one.size_kib
    allocated_kib = -1 if replica.is_diskless else size_kib
    data = {"device_path": path, "allocated_size_kib": allocated_kib, "usable_size_kib": size_kib}
    numbers = {"volume_number": one.number, "minor_number": 1000 + 10 * owner.serial + one.number}
    layers = {"DRBD": data | {"drbd_volume_definition": numbers}, "STORAGE": data | {"volume_number": one.number}}
    return {
        "volume_number": one.number,
        "storage_pool_name": replica.pool.name,
        "provider_kind": replica.pool.kind,
        "device_path": path,
        "allocated_size_kib": max(allocated_kib, 0),
        "props": replica.volume_props.get(one.number),
        "state": {"disk_state": disk_state} if disk_state else None,
        "layer_data_list": [{"type": kind, "data": layers.get(kind)} for kind in owner.stack],
        "uuid": one.uuid,
    }


def volumes(cluster: Cluster, owner: Definition, replica: Replica) -> list[Json]:
    return [volume(cluster, owner, replica, one) for one in owner.volumes.values()]


def snapshot(owner: Definition, one: Snapshot) -> Json:
    taken = int(one.created * 1000) if "SUCCESSFUL" in one.flags else None
    return {
        "name": one.name,
        "resource_name": owner.name,
        "nodes": [holder.name for holder in one.pools],
        "props": one.definition_props | one.props,
        "snapshot_definition_props": one.props,
        "resource_definition_props": one.definition_props,
        "flags": one.flags,
        "volume_definitions": [
            {"volume_number": part.number, "size_kib": part.size_kib, "volume_definition_props": part.props}
            for part in one.volumes
        ],
        "uuid": one.uuid,
        "snapshots": [
            {"snapshot_name": one.name, "node_name": holder.name, "create_timestamp": taken, "uuid": holder.uuid}
            for holder in one.pools
        ],
    }
