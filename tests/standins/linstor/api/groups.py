"""Resource groups and their volume groups."""

import placement
import views
from codes import CREATED, DELETED, MODIFIED, Fail, Json, Refusal, Subject, absent, entry
from model import Group, Props, modify_props, valid_layers, valid_name, valid_props

from .routes import Call, route

GROUP = "/v1/resource-groups/{resource_group}"


def group_of(call: Call) -> Group:
    return call.cluster.groups[call.names["resource_group"]]


def change_filter(group: Group, asked: Json | None) -> None:
    """A field that is absent stays, and one that is empty is cleared."""
    change = {key: value for key, value in (asked or {}).items() if value is not None}
    if pool := change.pop("storage_pool", None):
        change["storage_pool_list"] = change.get("storage_pool_list") or [pool]
    if "layer_stack" in change:
        change["layer_stack"] = valid_layers(change["layer_stack"])
    group.select_filter = {
        key: value for key, value in (group.select_filter | change).items() if placement.has_value(value)
    }


@route("GET", "/v1/resource-groups")
def groups(call: Call) -> list[Json]:
    wanted = (one for one in call.cluster.groups if call.wants("resource_groups", one.name))
    return call.page([views.group(one) for one in wanted if call.wants_props(one.props)])


@route("GET", GROUP)
def one_group(call: Call) -> Json:
    return views.group(group_of(call))


@route("POST", "/v1/resource-groups", Subject.GROUP, 201)
def create(call: Call) -> list[Json]:
    """LINSTOR drops any properties here without a word."""
    group = Group(valid_name(call.body["name"], Fail.INVALID_GROUP_NAME), call.body.get("description", ""))
    change_filter(group, call.body.get("select_filter"))
    call.cluster.groups.add(group)
    return [entry(CREATED, f"Resource group '{group.name}' is created.")]


@route("PUT", GROUP, Subject.GROUP)
def modify(call: Call) -> list[Json]:
    group = group_of(call)
    modify_props(group.props, call.body)
    change_filter(group, call.body.get("select_filter"))
    group.description = call.body.get("description", group.description)
    return [entry(MODIFIED, f"Resource group '{group.name}' is modified.")]


@route("DELETE", GROUP, Subject.GROUP)
def delete(call: Call) -> list[Json]:
    if not (group := call.cluster.groups.get(call.names["resource_group"])):
        return absent("resource group")
    if any(definition.group is group for definition in call.cluster.definitions):
        raise Refusal(Fail.EXISTS_DEFINITION, f"Resource group '{group.name}' still has resource definitions.")
    call.cluster.groups.remove(group)
    return [entry(DELETED, f"Resource group '{group.name}' is deleted.")]


@route("POST", f"{GROUP}/query-size-info")
def size_info(call: Call) -> Json:
    cluster, rules = call.cluster, placement.merge_filter(group_of(call), call.body.get("select_filter"))
    sites = placement.choose(cluster, rules, [], rules["place_count"], 0) or []
    space = {
        "max_vlm_size_in_kib": min((placement.room_kib(cluster, pool) for _, pool in sites), default=0),
        "available_size_in_kib": min((placement.free_kib(cluster, pool) for _, pool in sites), default=0),
        "capacity_in_kib": min((pool.total_kib for _, pool in sites), default=0),
        "default_max_oversubscription_ratio": placement.OVERSUBSCRIPTION,
        "next_spawn_result": [{"node_name": node.name, "stor_pool_name": pool.name} for node, pool in sites],
    }
    return {"space_info": space}


def volume_group_of(call: Call) -> Props:
    if (props := group_of(call).volumes.get(int(call.names["volume_number"]))) is None:
        raise Refusal(Fail.NO_VOLUME_GROUP, "The volume group was not found.")
    return props


@route("GET", f"{GROUP}/volume-groups")
def volume_groups(call: Call) -> list[Json]:
    return [{"volume_number": number, "props": props} for number, props in group_of(call).volumes.items()]


@route("POST", f"{GROUP}/volume-groups", Subject.VOLUME_GROUP, 201)
def create_volume_group(call: Call) -> list[Json]:
    volumes = group_of(call).volumes
    if (number := call.body.get("volume_number", len(volumes))) in volumes:
        raise Refusal(Fail.EXISTS_VOLUME_GROUP, f"Volume group {number} already exists.")
    volumes[number] = valid_props(call.body.get("props"))
    return [entry(CREATED, f"Volume group {number} is created.")]


@route("PUT", GROUP + "/volume-groups/{volume_number}", Subject.VOLUME_GROUP)
def modify_volume_group(call: Call) -> list[Json]:
    modify_props(volume_group_of(call), call.body)
    return [entry(MODIFIED, "The volume group is modified.")]


@route("DELETE", GROUP + "/volume-groups/{volume_number}", Subject.VOLUME_GROUP)
def delete_volume_group(call: Call) -> list[Json]:
    if group_of(call).volumes.pop(int(call.names["volume_number"]), None) is None:
        return absent("volume group")
    return [entry(DELETED, "The volume group is deleted.")]
