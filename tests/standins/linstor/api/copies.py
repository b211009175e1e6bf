"""Snapshots, restores and clones."""

import time
from dataclasses import replace

import devices
import placement
import satellite
import views
from codes import CREATED, DELETED, MODIFIED, Fail, Json, Mishap, Refusal, Subject, absent, entry
from model import Cluster, Definition, Snapshot, Volume, modify_props, valid_layers, valid_name, valid_props

from .definitions import add_volume, require_up_to_date
from .routes import DEFINITION, Call, route

SNAPSHOT = DEFINITION + "/snapshots/{snapshot}"
CLONED_FROM = "cloned-from"
# The releases in which a clone's request got these fields.
CLONE_FIELDS = {"layer_list": (1, 30), "resource_group": (1, 30), "override_props": (1, 32), "delete_props": (1, 32)}


def twin(volume: Volume) -> Volume:
    return Volume(volume.number, volume.size_kib, dict(volume.props), has_filesystem=volume.has_filesystem)


def plan_snapshot(cluster: Cluster, definition: Definition, asked: Json) -> Snapshot:
    name = valid_name(asked.get("name", ""), Fail.INVALID_SNAPSHOT_NAME)
    if definition.snapshots.get(name):
        raise Refusal(Fail.EXISTS_SNAPSHOT_DEFINITION, f"'{definition.name}' already has a snapshot '{name}'.")
    wanted = [replica for replica in definition.diskful if placement.is_listed(replica.name, asked.get("nodes"))]
    if not (holders := [replica for replica in wanted if replica.node.is_online]):
        raise Refusal(Fail.NOT_CONNECTED, "No satellite with a disk of the resource is connected.")
    for pool in (replica.pool for replica in holders if not replica.pool.has_snapshots):
        raise Refusal(Fail.SNAPSHOTS_UNSUPPORTED, f"Storage driver '{pool.kind}' does not support snapshots.")
    require_up_to_date(cluster, definition, Fail.SNAPSHOT_NOT_UP_TO_DATE)
    pools, volumes = {replica.node: replica.pool for replica in holders}, list(map(twin, definition.volumes.values()))
    return Snapshot(name, pools, dict(definition.props), volumes, valid_props(asked.get("snapshot_definition_props")))


def take_snapshots(call: Call, orders: list[tuple[Definition, Json]]) -> list[Json]:
    """Answers only at the end. Until then, others see snapshots that have no flag."""
    cluster = call.cluster
    planned = [(definition, plan_snapshot(cluster, definition, asked)) for definition, asked in orders]
    for definition, snapshot in planned:
        definition.snapshots.add(snapshot)
        for volume in snapshot.volumes:
            source = cluster.image(definition, definition.diskful[0], volume.number)
            satellite.copy(source, cluster.snapshot_image(snapshot, volume.number))
    end = time.monotonic() + cluster.settings.snapshot_seconds
    cluster.lock.wait_for(lambda: time.monotonic() >= end, cluster.settings.snapshot_seconds)
    for _, snapshot in planned:
        snapshot.flags.append("FAILED_DEPLOYMENT" if call.is_spoiled else "SUCCESSFUL")
    if call.is_spoiled:
        raise Mishap("Failed to create the snapshot: the thin pool is out of space.")
    return [entry(CREATED, f"Snapshot '{snapshot.name}' of '{owner.name}' is taken.") for owner, snapshot in planned]


@route("POST", f"{DEFINITION}/snapshots", Subject.SNAPSHOT, 201)
def create(call: Call) -> list[Json]:
    return take_snapshots(call, [(call.definition, call.body)])


@route("POST", "/v1/actions/snapshot/multi", Subject.SNAPSHOT, 201)
def create_several(call: Call) -> list[Json]:
    return take_snapshots(
        call, [(call.cluster.definitions[one["resource_name"]], one) for one in call.body["snapshots"]]
    )


@route("GET", "/v1/view/snapshots")
def view(call: Call) -> list[Json]:
    return call.page(
        [
            views.snapshot(definition, snapshot)
            for definition in call.cluster.definitions
            if call.wants("resources", definition.name)
            for snapshot in definition.snapshots
            if any(call.wants("nodes", node.name) for node in snapshot.pools)
        ]
    )


@route("GET", f"{DEFINITION}/snapshots")
def snapshots(call: Call) -> list[Json]:
    call.query["resources"] = [call.names["resource"]]
    return view(call)


def snapshot_of(call: Call) -> Snapshot:
    return call.definition.snapshots[call.names["snapshot"]]


@route("GET", SNAPSHOT)
def one_snapshot(call: Call) -> Json:
    if not call.definition.snapshots.get(call.names["snapshot"]):
        raise Refusal(Fail.NO_SNAPSHOT, "The snapshot was not found.")
    return views.snapshot(call.definition, snapshot_of(call))


@route("PUT", SNAPSHOT, Subject.SNAPSHOT)
def modify(call: Call) -> list[Json]:
    modify_props(snapshot_of(call).props, call.body)
    return [entry(MODIFIED, "The snapshot is modified.")]


@route("DELETE", SNAPSHOT, Subject.SNAPSHOT)
def delete(call: Call) -> list[Json]:
    definition = call.cluster.definitions.get(call.names["resource"])
    if not definition or not (snapshot := definition.snapshots.get(call.names["snapshot"])):
        return absent("snapshot")
    definition.snapshots.remove(snapshot)
    for volume in snapshot.volumes:
        call.cluster.snapshot_image(snapshot, volume.number).unlink()
    return [entry(DELETED, f"Snapshot '{snapshot.name}' is deleted.")]


@route("POST", DEFINITION + "/snapshot-restore-volume-definition/{snapshot}", Subject.VOLUME_DEFINITION)
def restore_volumes(call: Call) -> list[Json]:
    target = call.cluster.definitions[call.body["to_resource"]]
    for volume in snapshot_of(call).volumes:
        # Their properties follow only with the resource.
        add_volume(target, replace(twin(volume), props={}))
    return [entry(CREATED, f"The volume definitions of '{target.name}' are restored.")]


@route("POST", DEFINITION + "/snapshot-restore-resource/{snapshot}", Subject.RESOURCE)
def restore(call: Call) -> list[Json]:
    cluster, snapshot, target = call.cluster, snapshot_of(call), call.cluster.definitions[call.body["to_resource"]]
    if target.replicas:
        raise Refusal(Fail.EXISTS_RESOURCE, f"Cannot restore to '{target.name}', which already has resources.")
    if "SUCCESSFUL" not in snapshot.flags:
        raise Refusal(Fail.UNKNOWN, f"Snapshot '{snapshot.name}' was not taken successfully.")
    if snapshot.transfer:
        raise Refusal(Fail.UNKNOWN, f"Snapshot '{snapshot.name}' is still being shipped.")
    sizes = {volume.number: volume.size_kib for volume in snapshot.volumes}
    for volume in target.volumes.values():
        if volume.number not in sizes:
            raise Refusal(Fail.NO_SNAPSHOT_VOLUME, f"The snapshot has no volume {volume.number}.")
        if volume.size_kib != sizes[volume.number]:
            raise Refusal(Fail.INVALID_SIZE, f"The size of volume {volume.number} differs from the snapshot's.")
    nodes = [cluster.nodes[name] for name in call.body.get("nodes") or []] or list(snapshot.pools)
    for node in nodes:
        if node not in snapshot.pools:
            raise Refusal(Fail.NO_SNAPSHOT, f"Node '{node.name}' does not hold the snapshot.")
    # Every property comes along, even one by which a driver marks its work as done.
    target.props.update(snapshot.definition_props)
    for volume in (volume for volume in snapshot.volumes if volume.number in target.volumes):
        target.volumes[volume.number].props.update(volume.props)
    target.layers = call.definition.stack
    for node in nodes:
        replica = satellite.enrol(target, node, snapshot.pools[node])
        for number in target.volumes:
            satellite.copy(cluster.snapshot_image(snapshot, number), cluster.image(target, replica, number))
    notes = placement.settle(cluster, target) + ([] if target.volumes else absent("volume to restore"))
    return [entry(CREATED, f"The snapshot is restored to '{target.name}'."), *notes]


@route("POST", f"{DEFINITION}/clone", Subject.DEFINITION, 201)
def clone(call: Call) -> Json:
    """Unlike any other answer, it is an object with the messages inside, even for a failure."""
    source, name = call.definition, call.body.get("name", "")
    for field, release in CLONE_FIELDS.items():
        if field in call.body and call.cluster.settings.is_before(*release):
            raise Refusal(Fail.PARSE, f"Unable to parse input json: the field {field} is unknown.")
    messages = [entry(CREATED, f"'{source.name}' is being cloned.")]
    try:
        start_clone(call, source, name)
    except Refusal as refusal:
        messages = refusal.entries
    location = f"/v1/resource-definitions/{source.name}/clone/{name}"
    return {"location": location, "source_name": source.name, "clone_name": name, "messages": messages}


def start_clone(call: Call, source: Definition, name: str) -> None:
    cluster = call.cluster
    if not (holders := source.diskful) or not all(replica.node.is_online for replica in holders):
        raise Refusal(Fail.NOT_ENOUGH_NODES, "No suitable storage pools found for cloning.")
    require_up_to_date(cluster, source, Fail.NOT_ALL_UP_TO_DATE)
    props = source.props | {CLONED_FROM: source.name}
    modify_props(props, call.body)
    group = cluster.groups[call.body.get("resource_group") or source.group.name]
    target = cluster.define(name, group, props, valid_layers(call.body.get("layer_list") or source.stack))
    target.volumes = {number: twin(volume) for number, volume in source.volumes.items()}
    target.flags.add("CLONING")
    target.cloning = time.monotonic() + cluster.settings.clone_seconds, call.is_spoiled
    for holder in holders:
        replica = satellite.enrol(target, holder.node, holder.pool)
        for number, volume in target.volumes.items():
            image = cluster.image(target, replica, number)
            if call.is_spoiled:
                devices.size_image(image, satellite.device_bytes(volume))
            elif not image.exists():
                satellite.copy(cluster.image(source, holder, number), image)
    placement.settle(cluster, target)


@route("GET", DEFINITION + "/clone/{resourceClone}")
def clone_status(call: Call) -> Json:
    """The source's name plays no part."""
    target = call.cluster.definitions.get(call.names["resourceClone"])
    if not target or CLONED_FROM not in target.props:
        raise Refusal(Fail.NO_DEFINITION, "Cloned resource not found.")
    if "FAILED" in target.flags or not all(replica.node.is_online for replica in target.replicas):
        return {"status": "FAILED"}
    return {"status": "CLONING" if "CLONING" in target.flags else "COMPLETE"}
