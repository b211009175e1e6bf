"""The table of routes, and what a handler is given."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import views
from codes import OPERATION_MASKS, Answer, Json, Refusal, Subject, status_of
from model import Cluster, Definition, Props, Replica
from placement import is_listed

DEFINITION = "/v1/resource-definitions/{resource}"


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

    def page(self, items: list[Json]) -> list[Json]:
        """Without a limit, LINSTOR ignores the offset."""
        offset, limit = (int(self.query.get(name, ["0"])[0]) for name in ("offset", "limit"))
        return items[offset : offset + limit] if limit else items


Handler = Callable[[Call], Json | list[Json]]


@dataclass
class Route:
    method: str
    template: str
    subject: Subject
    status: int
    handler: Handler

    def answer(self, call: Call) -> Answer:
        try:
            result = self.handler(call)
        except Refusal as refusal:
            result = refusal.entries
        if isinstance(result, list) and result and "ret_code" in result[0]:
            for entry in result:
                entry["ret_code"] |= OPERATION_MASKS[self.method] | self.subject if self.subject else 0
            return status_of(result, self.status), result
        return self.status, views.pruned(result)


ROUTES: list[tuple[re.Pattern[str], Route]] = []


def route(method: str, template: str, subject: Subject = Subject.NONE, status: int = 200) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template).replace("<key>[^/]", "<key>.")
        ROUTES.append((re.compile(f"{method} {pattern}/?"), Route(method, template, subject, status, handler)))
        return handler

    return register


def find(method: str, path: str) -> tuple[Route, dict[str, str]] | None:
    for pattern, candidate in ROUTES:
        if found := pattern.fullmatch(f"{method} {path}"):
            return candidate, {name: unquote(value) for name, value in found.groupdict().items()}
    return None
