"""Resource definitions and volume definitions."""

import placement
import satellite
import views
from codes import CREATED, DELETED, MODIFIED, Fail, Json, Refusal, Subject, Warn, absent, entry, warning
from model import DEFAULT_GROUP, Cluster, Definition, Replica, Volume, modify_props, valid_layers, valid_props

from .routes import DEFINITION, Call, route

VOLUME = DEFINITION + "/volume-definitions/{volume_number}"


def require_unused(cluster: Cluster, definition: Definition, replicas: list[Replica]) -> None:
    """The controller knows only what the satellites report."""
    for replica in replicas:
        if views.report(cluster, definition, replica).get("state", {}).get("in_use"):
            raise Refusal(Fail.IN_USE, f"Resource '{definition.name}' on node '{replica.name}' is still in use.")


def require_up_to_date(cluster: Cluster, definition: Definition, failure: Fail) -> None:
    for replica in definition.diskful:
        if views.report(cluster, definition, replica).get("disk_state") == "Outdated":
            raise Refusal(failure, f"The DRBD device of '{definition.name}' on '{replica.name}' is not UpToDate.")


@route("GET", "/v1/resource-definitions")
def definitions(call: Call) -> list[Json]:
    wanted = (one for one in call.cluster.definitions if call.wants("resource_definitions", one.name))
    with_volumes = call.flag("with_volume_definitions")
    return call.page([views.definition(one, with_volumes) for one in wanted if call.wants_props(one.props)])


@route("GET", DEFINITION)
def one_definition(call: Call) -> Json:
    return views.definition(call.definition, call.flag("with_volume_definitions"))


@route("POST", "/v1/resource-definitions", Subject.DEFINITION, 201)
def create(call: Call) -> list[Json]:
    asked = call.body["resource_definition"]
    group = call.cluster.groups[asked.get("resource_group_name") or DEFAULT_GROUP]
    layers = valid_layers([layer["type"] for layer in asked.get("layer_data") or []])
    definition = call.cluster.define(asked.get("name", ""), group, valid_props(asked.get("props")), layers)
    return [entry(CREATED, f"Resource definition '{definition.name}' is created.")]


@route("PUT", DEFINITION, Subject.DEFINITION)
def modify(call: Call) -> list[Json]:
    definition = call.definition
    if name := call.body.get("resource_group"):
        definition.group = call.cluster.groups[name]
    modify_props(definition.props, call.body)
    return [
        entry(MODIFIED, f"Resource definition '{definition.name}' is modified."),
        *satellite.unreachable(definition),
    ]


@route("DELETE", DEFINITION, Subject.DEFINITION)
def delete(call: Call) -> list[Json]:
    if not (definition := call.cluster.definitions.get(call.names["resource"])):
        return absent("resource definition")
    if definition.snapshots:
        raise Refusal(Fail.EXISTS_SNAPSHOT_DEFINITION, f"Cannot delete '{definition.name}' because it has snapshots.")
    require_unused(call.cluster, definition, list(definition.replicas))
    definition.flags.add("DELETE")
    for replica in definition.replicas:
        replica.is_deleting = True
    return [entry(DELETED, f"Resource definition '{definition.name}' is deleted."), *satellite.unreachable(definition)]


@route("GET", f"{DEFINITION}/sync-status")
def sync_status(call: Call) -> Json:
    reports = (views.report(call.cluster, call.definition, replica) for replica in call.definition.diskful)
    return {"synced_on_all": all(report.get("disk_state") in ("UpToDate", "Created") for report in reports)}


@route("GET", f"{DEFINITION}/volume-definitions")
def volumes(call: Call) -> list[Json]:
    return call.page([views.volume_definition(volume) for volume in call.definition.volumes.values()])


@route("GET", VOLUME)
def one_volume(call: Call) -> Json:
    return views.volume_definition(call.definition.volume(call.names["volume_number"]))


def add_volume(definition: Definition, volume: Volume) -> None:
    if volume.number in definition.volumes:
        raise Refusal(Fail.EXISTS_VOLUME_DEFINITION, f"Volume {volume.number} of '{definition.name}' already exists.")
    if volume.size_kib < 4:
        raise Refusal(Fail.INVALID_SIZE, f"A size of {volume.size_kib} KiB is too small.")
    definition.volumes[volume.number] = volume


@route("POST", f"{DEFINITION}/volume-definitions", Subject.VOLUME_DEFINITION)
def create_volume(call: Call) -> list[Json]:
    definition, asked = call.definition, call.body["volume_definition"]
    number = asked.get("volume_number", max(definition.volumes, default=-1) + 1)
    add_volume(definition, Volume(number, asked["size_kib"], valid_props(asked.get("props"))))
    warnings = satellite.deploy(call.cluster, definition, call.is_spoiled)
    return [entry(CREATED, f"Volume {number} of '{definition.name}' is created."), *warnings]


@route("PUT", VOLUME, Subject.VOLUME_DEFINITION)
def modify_volume(call: Call) -> list[Json]:
    definition, volume = call.definition, call.definition.volume(call.names["volume_number"])
    size_kib, notes = call.body.get("size_kib"), satellite.unreachable(definition)
    if size_kib == volume.size_kib:
        notes.append(warning(Warn.SAME_SIZE, "The volume has that size already."))
    elif size_kib:
        require_up_to_date(call.cluster, definition, Fail.NOT_ALL_UP_TO_DATE)
        if not all(replica.node.is_online for replica in definition.diskful):
            raise Refusal(Fail.NOT_ALL_UP_TO_DATE, "Cannot resize a volume with a non-UpToDate DRBD device.")
        if size_kib < volume.size_kib and definition.replicas:
            raise Refusal(Fail.INVALID_SIZE, "A deployed volume can only grow.")
        for replica in definition.diskful:
            if not replica.pool.is_thin and placement.room_kib(call.cluster, replica.pool) < size_kib - volume.size_kib:
                raise Refusal(Fail.NOT_ENOUGH_SPACE, f"The pool on '{replica.name}' has not enough free space.")
        volume.size_kib, volume.is_resizing = size_kib, True
    modify_props(volume.props, call.body)
    return [entry(MODIFIED, f"Volume {volume.number} of '{definition.name}' is modified."), *notes]


@route("DELETE", VOLUME, Subject.VOLUME_DEFINITION)
def delete_volume(call: Call) -> list[Json]:
    definition, number = call.cluster.definitions.get(call.names["resource"]), int(call.names["volume_number"])
    if not definition or number not in definition.volumes:
        return absent("volume definition")
    require_unused(call.cluster, definition, list(definition.replicas))
    satellite.remove_volume(call.cluster, definition, number)
    return [entry(DELETED, f"Volume {number} of '{definition.name}' is deleted.")]
