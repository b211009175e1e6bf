"""The controller, nodes and storage pools."""

import views
from codes import DELETED, MODIFIED, Json, Subject, entry
from model import modify_props

from .routes import Call, route

API_VERSIONS = {
    "1.29": "1.23.0",
    "1.30": "1.24.0",
    "1.31": "1.25.0",
    "1.32": "1.26.0",
    "1.33": "1.27.0",
    "1.34": "1.28.0",
}


@route("GET", "/v1/controller/version")
def version(call: Call) -> Json:
    build = {"git_hash": "0" * 40, "build_time": "2026-01-01T00:00:00+00:00"}
    release = call.cluster.settings.release
    return {"version": release, "rest_api_version": API_VERSIONS[release.rpartition(".")[0]]} | build


@route("GET", "/v1/controller/properties")
def properties(call: Call) -> Json:
    return call.cluster.props


@route("POST", "/v1/controller/properties", Subject.CONTROLLER, 201)
def set_properties(call: Call) -> list[Json]:
    modify_props(call.cluster.props, call.body)
    return [entry(MODIFIED, "The controller's properties are set.")]


@route("DELETE", "/v1/controller/properties/{key}", Subject.CONTROLLER)
def delete_property(call: Call) -> list[Json]:
    call.cluster.props.pop(call.names["key"], None)
    return [entry(DELETED, "The controller's property is deleted.")]


@route("GET", "/v1/nodes")
def nodes(call: Call) -> list[Json]:
    wanted = (node for node in call.cluster.nodes if call.wants("nodes", node.name) and call.wants_props(node.props))
    return call.page([views.node(node) for node in wanted])


@route("GET", "/v1/nodes/{node}")
def one_node(call: Call) -> Json:
    return views.node(call.cluster.nodes[call.names["node"]])


@route("PUT", "/v1/nodes/{node}", Subject.NODE)
def modify_node(call: Call) -> list[Json]:
    modify_props(call.cluster.nodes[call.names["node"]].props, call.body)
    return [entry(MODIFIED, "The node is modified.")]


@route("GET", "/v1/nodes/{node}/storage-pools")
def pools_of_node(call: Call) -> list[Json]:
    call.query["nodes"] = [call.names["node"]]
    return pools(call)


@route("GET", "/v1/view/storage-pools")
def pools(call: Call) -> list[Json]:
    call.ask_satellites(list(call.cluster.nodes))
    sites = ((node, pool) for node in call.cluster.nodes if call.wants("nodes", node.name) for pool in node.pools)
    return call.page([views.pool(call.cluster, *site) for site in sites if call.wants("storage_pools", site[1].name)])


@route("PUT", "/v1/nodes/{node}/storage-pools/{storagepool}")
def modify_pool(call: Call) -> list[Json]:
    modify_props(call.cluster.nodes[call.names["node"]].pools[call.names["storagepool"]].props, call.body)
    return [entry(MODIFIED, "The storage pool is modified.")]
