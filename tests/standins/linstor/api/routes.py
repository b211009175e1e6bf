"""The table of routes, and what a handler is given."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

import views
from codes import OPERATION_MASKS, Answer, Fail, Json, Refusal, Subject, status_of
from model import Cluster, Definition, Node, Props, Replica, valid_name
from placement import is_listed

DEFINITION = "/v1/resource-definitions/{resource}"
# The fields of the requests that are served. LINSTOR refuses one that it does not know.
FIELDS = """
    additional_place_count copy_all_snaps delete_namespaces delete_props description diskful diskless_on_remaining
    diskless_type flags layer_data layer_list layer_stack name node_name node_name_list nodes not_place_with_rsc
    not_place_with_rsc_regex operation place_count provider_list replicas_on_different replicas_on_same resource
    resource_definition resource_group resource_group_name resource_name select_filter size_kib snap_names snapshots
    storage_pool storage_pool_diskless_list storage_pool_list to_resource type use_zfs_clone volume_definition
    volume_number
    access_key bucket cluster_id download_only dst_rsc_name dst_stor_pool endpoint incremental last_backup region
    remote_name rsc_name secret_key snap_name src_rsc_name target_rsc_name url use_path_style
""".split()
MAPS = """
    props override_props snapshot_definition_props stor_pool_map stor_pool_rename x_replicas_on_different_map
""".split()


def require_known_fields(value: object) -> None:
    if isinstance(value, dict):
        if unknown := value.keys() - {*FIELDS, *MAPS}:
            raise Refusal(Fail.PARSE, f"Unable to parse input json: the field {unknown.pop()} is unknown.")
        value = [item for name, item in value.items() if name not in MAPS]
    for item in value if isinstance(value, list) else []:
        require_known_fields(item)


@dataclass
class Call:
    cluster: Cluster
    names: dict[str, str]
    query: dict[str, list[str]]
    body: Any
    is_spoiled: bool

    @property
    def definition(self) -> Definition:
        return self.cluster.definitions[self.names["resource"]]

    @property
    def replica(self) -> Replica:
        return self.definition.replicas[self.names["node"]]

    def flag(self, name: str) -> bool:
        return self.query.get(name, [""])[0].lower() == "true"

    def wants(self, parameter: str, name: str) -> bool:
        return is_listed(name, self.query.get(parameter))

    def wants_props(self, props: Props) -> bool:
        filters = (text.partition("=") for text in self.query.get("props", []))
        return all(key in props and (not equals or props[key] == value) for key, equals, value in filters)

    def ask_satellites(self, nodes: list[Node]) -> None:
        """One that has died unnoticed makes the request hang until that is noticed, and then fail with no message."""
        for link in (node.satellite for node in nodes if self.wants("nodes", node.name)):
            if link.noticed_at and link.seems_to_work:
                self.cluster.lock.wait_for(lambda: not link.seems_to_work, link.noticed_at - time.monotonic())
                failure = Refusal(Fail.UNKNOWN, "")
                del failure.entries[0]["message"]
                raise failure

    def page(self, items: list[Json]) -> list[Json]:
        """Without a limit, LINSTOR ignores the offset."""
        offset, limit = (int(self.query.get(name, ["0"])[0]) for name in ("offset", "limit"))
        return items[offset : offset + limit] if limit else items


Handler = Callable[[Call], Json | list[Json]]
Kept = TypeVar("Kept", bound=Handler)


@dataclass
class Route:
    method: str
    template: str
    subject: Subject
    status: int
    handler: Handler

    def answer(self, call: Call) -> Answer:
        try:
            require_known_fields(call.body)
            if "resource" in call.names:
                valid_name(call.names["resource"], Fail.INVALID_RESOURCE_NAME)
            result = self.handler(call)
        except Refusal as refusal:
            result = refusal.entries
        if isinstance(result, list) and result and "ret_code" in result[0]:
            for entry in result:
                entry["ret_code"] |= OPERATION_MASKS[self.method] | self.subject if self.subject else 0
            return status_of(result, self.status), result
        messages = result.get("messages", []) if isinstance(result, dict) else []
        return status_of(messages, self.status), views.pruned(result)


ROUTES: list[tuple[re.Pattern[str], Route]] = []


def route(method: str, template: str, subject: Subject = Subject.NONE, status: int = 200) -> Callable[[Kept], Kept]:
    def register(handler: Kept) -> Kept:
        pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template).replace("<key>[^/]", "<key>.")
        ROUTES.append((re.compile(f"{method} {pattern}/?"), Route(method, template, subject, status, handler)))
        return handler

    return register


def find(method: str, path: str) -> tuple[Route, dict[str, str]] | None:
    for pattern, candidate in ROUTES:
        if found := pattern.fullmatch(f"{method} {path}"):
            return candidate, {name: unquote(value) for name, value in found.groupdict().items()}
    return None
