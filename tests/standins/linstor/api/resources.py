"""Resources: placing a definition on nodes, and taking it off them."""

import placement
import satellite
import views
from codes import CREATED, DELETED, EXISTS_ALREADY, MODIFIED, Fail, Json, Refusal, Subject, Warn, absent, entry, warning
from model import AUTO_TIEBREAKER, Cluster, Definition, Node, Pool, modify_props, valid_layers, valid_props

from .definitions import require_unused
from .routes import DEFINITION, Call, route

RESOURCE = DEFINITION + "/resources/{node}"


def put(definition: Definition, node: Node, pool: Pool) -> None:
    """Makes a replica, or gives one that exists another pool."""
    replica = definition.replicas.get(node.name) or satellite.enrol(definition, node, pool)
    replica.pool, replica.props["StorPoolName"] = pool, pool.name
    replica.is_tiebreaker = replica.is_deleting = False


def set_layers(definition: Definition, names: list[str] | None) -> None:
    layers = valid_layers(names or [])
    if layers and definition.replicas and layers != definition.stack:
        raise Refusal(Fail.INVALID_LAYER_STACK, "The layers differ from those of the deployed resources.")
    definition.layers = layers or definition.layers


def pool_for_disk(cluster: Cluster, definition: Definition, node: Node) -> Pool:
    rules = placement.merge_filter(definition.group, {"node_name_list": [node.name]})
    placed = [replica.node for replica in definition.diskful]
    if not (sites := placement.choose(cluster, rules, placed, 1, definition.size_kib)):
        raise Refusal(Fail.NO_POOL, f"The autoplacer found no diskful storage pool on node {node.name}.")
    return sites[0][1]


def settled(call: Call, code: int, message: str) -> list[Json]:
    return [entry(code, message), *placement.settle(call.cluster, call.definition, call.is_spoiled)]


@route("GET", "/v1/view/resources")
def view(call: Call) -> list[Json]:
    cluster = call.cluster
    wanted = (definition for definition in cluster.definitions if call.wants("resources", definition.name))
    call.ask_satellites([replica.node for definition in wanted for replica in definition.diskful])
    return call.page(
        [
            views.resource(cluster, definition, replica) | {"volumes": views.volumes(cluster, definition, replica)}
            for definition in cluster.definitions
            if call.wants("resources", definition.name)
            for replica in definition.replicas
            if call.wants("nodes", replica.name) and call.wants("storage_pools", replica.pool.name)
            if call.wants_props(replica.props)
        ]
    )


@route("GET", f"{DEFINITION}/resources")
def resources(call: Call) -> list[Json]:
    return call.page([views.resource(call.cluster, call.definition, replica) for replica in call.definition.replicas])


@route("GET", RESOURCE)
def one_resource(call: Call) -> Json:
    return views.resource(call.cluster, call.definition, call.replica)


@route("GET", f"{RESOURCE}/volumes")
def volumes(call: Call) -> list[Json]:
    return views.volumes(call.cluster, call.definition, call.replica)


@route("GET", RESOURCE + "/volumes/{volume_number}")
def one_volume(call: Call) -> Json:
    replica, volume = call.replica, call.definition.volumes.get(int(call.names["volume_number"]))
    if not volume:
        raise Refusal(Fail.NO_VOLUME, "The volume was not found.")
    return views.volume(call.cluster, call.definition, replica, volume)


@route("PUT", RESOURCE + "/volumes/{volume_number}", Subject.VOLUME)
def modify_volume(call: Call) -> list[Json]:
    number = call.definition.volume(call.names["volume_number"]).number
    modify_props(call.replica.volume_props.setdefault(number, {}), call.body)
    return [entry(MODIFIED, "The volume is modified.")]


@route("PUT", RESOURCE, Subject.RESOURCE)
def modify(call: Call) -> list[Json]:
    modify_props(call.replica.props, call.body)
    return [entry(MODIFIED, "The resource is modified.")]


@route("POST", f"{DEFINITION}/autoplace", Subject.RESOURCE, 201)
def autoplace(call: Call) -> list[Json]:
    cluster, definition = call.cluster, call.definition
    rules = placement.merge_filter(definition.group, call.body.get("select_filter"))
    placed = [replica.node for replica in definition.diskful]
    count = rules.get("additional_place_count") or rules["place_count"] - len(placed)
    fills_up = call.body.get("diskless_on_remaining") or rules.get("diskless_on_remaining")
    if count < 0 or (count == 0 and not fills_up):
        return [warning(Warn.ALREADY_DEPLOYED, f"'{definition.name}' is already deployed on {len(placed)} nodes.")]
    if (sites := placement.choose(cluster, rules, placed, count, definition.size_kib)) is None:
        raise Refusal(Fail.NOT_ENOUGH_NODES, "Not enough available nodes")
    set_layers(definition, call.body.get("layer_list"))
    for node, pool in sites:
        put(definition, node, pool)
    for node in cluster.nodes if fills_up and definition.has_drbd else []:
        if node.is_online and not definition.replicas.get(node.name):
            put(definition, node, placement.diskless_pool(node, rules))
    return settled(call, CREATED, f"'{definition.name}' is placed on {count} more nodes.")


def create_one(call: Call, asked: Json, name: str) -> Json:
    definition, node, resource = call.definition, call.cluster.nodes[name], asked.get("resource") or {}
    if (present := definition.replicas.get(name)) and not present.is_tiebreaker:
        return entry(EXISTS_ALREADY, f"'{definition.name}' already exists on node '{name}'.")
    set_layers(definition, asked.get("layer_list"))
    props = valid_props(resource.get("props"))
    if named := props.get("StorPoolName"):
        pool = node.pools[named]
    elif {"DISKLESS", "DRBD_DISKLESS"} & set(resource.get("flags") or []):
        pool = placement.diskless_pool(node, {})
    else:
        # No autoplacer runs here, so there is only the group's pool, or the default one.
        pool = node.pools[next(iter(definition.group.select_filter.get("storage_pool_list", [])), "DfltStorPool")]
    if placement.room_kib(call.cluster, pool) < definition.size_kib:
        raise Refusal(Fail.INVALID_SIZE, f"Not enough free space in pool '{pool.name}' on node '{name}'.")
    put(definition, node, pool)
    definition.replicas[name].props.update(props)
    return entry(CREATED, f"'{definition.name}' is created on node '{name}'.")


@route("POST", f"{DEFINITION}/resources", Subject.RESOURCE, 201)
def create_several(call: Call) -> list[Json]:
    results = [create_one(call, asked, asked["resource"]["node_name"]) for asked in call.body]
    return results + placement.settle(call.cluster, call.definition, call.is_spoiled)


@route("POST", RESOURCE, Subject.RESOURCE, 201)
def create(call: Call) -> list[Json]:
    result = create_one(call, call.body, call.names["node"])
    return [result, *placement.settle(call.cluster, call.definition, call.is_spoiled)]


@route("POST", f"{RESOURCE}/make-available", Subject.RESOURCE)
def make_available(call: Call) -> list[Json]:
    cluster, definition, node = call.cluster, call.definition, call.cluster.nodes[call.names["node"]]
    set_layers(definition, call.body.get("layer_list"))
    present = definition.replicas.get(node.name)
    # With nothing to be a client of, the node gets a disk of its own, which is empty.
    needs_disk = call.body.get("diskful") or not (definition.has_drbd and definition.diskful)
    if present and not (needs_disk and present.is_diskless):
        put(definition, node, present.pool)
        return settled(call, 0, "Resource already deployed as requested")
    if not node.is_online:
        raise Refusal(Fail.NO_POOL, f"The autoplacer found no storage pool on node {node.name}.")
    rules = definition.group.select_filter
    put(
        definition,
        node,
        pool_for_disk(cluster, definition, node) if needs_disk else placement.diskless_pool(node, rules),
    )
    return settled(call, CREATED, f"'{definition.name}' is available on '{node.name}'.")


@route("PUT", f"{RESOURCE}/toggle-disk/diskful", Subject.RESOURCE)
@route("PUT", RESOURCE + "/toggle-disk/diskful/{storagepool}", Subject.RESOURCE)
def add_disk(call: Call) -> list[Json]:
    node, named = call.replica.node, call.names.get("storagepool")
    if not call.replica.is_diskless:
        return [warning(Warn.ALREADY_HAS_DISK, "The resource has a disk already.")]
    put(call.definition, node, node.pools[named] if named else pool_for_disk(call.cluster, call.definition, node))
    return settled(call, MODIFIED, "The disk is added.")


@route("PUT", f"{RESOURCE}/toggle-disk/diskless", Subject.RESOURCE)
@route("PUT", RESOURCE + "/toggle-disk/diskless/{disklesspool}", Subject.RESOURCE)
def remove_disk(call: Call) -> list[Json]:
    node, named = call.replica.node, call.names.get("disklesspool")
    if call.replica.is_diskless:
        return [warning(Warn.ALREADY_DISKLESS, "The resource is diskless already.")]
    if len(call.definition.diskful) == 1:
        raise Refusal(Fail.TOO_FEW_REPLICAS, "The last disk cannot be removed.")
    put(call.definition, node, node.pools[named] if named else placement.diskless_pool(node, {}))
    return settled(call, MODIFIED, "The disk is removed.")


@route("PUT", f"{RESOURCE}/toggle-disk", Subject.RESOURCE)
def toggle_disk(call: Call) -> list[Json]:
    call.names["storagepool"] = call.names["disklesspool"] = call.body.get("storage_pool", "")
    return add_disk(call) if call.body["operation"] == "INTO_DRBD_DISKFUL" else remove_disk(call)


@route("DELETE", RESOURCE, Subject.RESOURCE)
def delete(call: Call) -> list[Json]:
    definition = call.cluster.definitions.get(call.names["resource"])
    if not definition or not (replica := definition.replicas.get(call.names["node"])):
        return absent("resource")
    require_unused(call.cluster, definition, [replica])
    has_clients = any(other.is_diskless and not other.is_tiebreaker for other in definition.members)
    if definition.diskful == [replica] and has_clients:
        raise Refusal(Fail.IN_USE, f"The last disk of '{definition.name}' still has diskless resources attached.")
    if call.flag("keep_tiebreaker"):
        if call.cluster.setting(definition, AUTO_TIEBREAKER) != "true":
            definition.props[AUTO_TIEBREAKER] = "True"
    elif replica.is_tiebreaker and placement.needs_tiebreaker(call.cluster, definition):
        definition.props[AUTO_TIEBREAKER] = "False"
    replica.is_deleting = True
    return settled(call, DELETED, f"'{definition.name}' is deleted from '{replica.name}'.")
