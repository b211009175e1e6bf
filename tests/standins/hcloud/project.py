"""The routes of the API, and Hetzner's rules for them."""

import itertools
import math
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from disks import LoopDisks
from model import GIB, LOCATIONS, SIZES, Answer, Fault, Json, Refusal, Request, Server, Settings, Volume
from model import describe_location, now, require

Work = Callable[[], None]

VOLUMES_PER_SERVER = 16
# These follow the API reference, under "Create a Volume" and "Labels".
VOLUME_NAME = r"[a-zA-Z0-9]([-_.a-zA-Z0-9]{0,62}[a-zA-Z0-9])?"
LABEL_WORD = r"[a-zA-Z0-9]([-_.a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
LABEL_KEY = rf"(?!hetzner\.cloud/)([a-zA-Z0-9]([-_.a-zA-Z0-9]{{0,251}}[a-zA-Z0-9])?/)?{LABEL_WORD}"


class Project:
    """The API's objects and rules. Callers hold `lock`."""

    def __init__(self, state: Path, settings: Settings) -> None:
        self.state, self.settings, self.disks = state, settings, LoopDisks()
        self.lock = threading.Lock()
        self.servers: dict[int, Server] = {}
        self.volumes: dict[int, Volume] = {}
        self.actions: dict[int, Json] = {}
        self.running: dict[int, threading.Event] = {}
        # Hetzner's ids no longer fit in 32 bits.
        self.volume_ids, self.action_ids = itertools.count(100_000_001), itertools.count(600_000_000_000_001)

    def find(self, kind: str, number: object) -> Any:
        objects = getattr(self, kind + "s")
        if type(number) is not int or number not in objects:
            raise Refusal(404, "not_found", f"{kind} with ID '{number}' not found")
        return objects[number]

    def volumes_of(self, server: Server) -> list[Volume]:
        return [volume for volume in self.volumes.values() if volume.server == server.id]

    def is_locked(self, kind: str, number: int) -> bool:
        return any({"id": number, "type": kind} in self.actions[action]["resources"] for action in self.running)

    def refuse_if_locked(self, volume: Volume, server: Server | None = None) -> None:
        for kind, one in ("volume", volume), ("server", server):
            if one and self.is_locked(kind, one.id):
                raise Refusal(423, "locked", f"cannot perform operation because {kind} is locked")

    def start(self, command: str, fault: Fault, volume: Volume, server: Server | None, work: Work) -> Json:
        """Starts an action, whose `work` is done at its end. One that takes no time has ended on return."""
        resources = [{"id": one.id, "type": kind} for kind, one in (("volume", volume), ("server", server)) if one]
        number, hurry = next(self.action_ids), threading.Event()
        action: Json = {"id": number, "command": command, "status": "running", "progress": 0, "started": now()}
        action |= {"finished": None, "resources": resources, "error": None}
        self.actions[number], self.running[number] = action, hurry
        seconds = self.settings.action_seconds if fault.action_seconds is None else fault.action_seconds

        def attempt() -> Json | None:
            if fault.action_error:
                return {"code": fault.action_error, "message": fault.message}
            try:
                work()
            except OSError as cause:
                return {"code": "action_failed", "message": str(cause)}
            return None

        def conclude(error: Json | None) -> None:
            if error and command == "create_volume":
                self.remove(volume)
            action.update(status="error" if error else "success", progress=100, finished=now(), error=error)
            del self.running[number]

        def run() -> None:
            hurry.wait(seconds)
            error = attempt()
            with self.lock:
                conclude(error)

        if seconds:
            threading.Thread(target=run, daemon=True).start()
        else:
            conclude(attempt())
        return action

    def add_server(self, server: Server) -> None:
        require(server.location in LOCATIONS, "location")
        server.root = os.path.abspath(server.root or self.state / "servers" / str(server.id))
        Path(server.root, "dev/disk/by-id").mkdir(parents=True, exist_ok=True)
        self.servers[server.id] = server

    def describe_server(self, server: Server) -> Json:
        empty = dict.fromkeys(("backup_window", "iso", "image", "placement_group", "server_type"))
        return empty | {
            "id": server.id,
            "name": server.name,
            "status": server.status,
            "created": "2024-01-01T00:00:00+00:00",
            "location": describe_location(server.location),
            "locked": self.is_locked("server", server.id),
            "volumes": [volume.id for volume in self.volumes_of(server)],
            "public_net": {"ipv4": None, "ipv6": None, "floating_ips": [], "firewalls": []},
            "private_net": [],
            "protection": {"delete": False, "rebuild": False},
            "labels": {},
        }

    def add_volume(self, body: Json) -> Volume:
        name, size, labels = body.get("name"), body.get("size"), body.get("labels", {})
        location = next((key for key, one in LOCATIONS.items() if body.get("location") in (key, one[0])), "")
        require(isinstance(name, str) and re.fullmatch(VOLUME_NAME, name), "name")
        require(type(size) is int and size in SIZES, "size")
        require(location, "location")
        check_labels(labels)
        if len(self.volumes) >= self.settings.volume_quota:
            raise Refusal(403, "resource_limit_exceeded", "volume limit exceeded")
        if any(volume.name == name for volume in self.volumes.values()):
            raise Refusal(409, "uniqueness_error", "name is already used", {"fields": [{"name": "name"}]})
        number = next(self.volume_ids)
        volume = self.volumes[number] = Volume(number, body["name"], body["size"], location, labels, self.image(number))
        with open(volume.image, "wb") as image:
            image.truncate(volume.size * GIB)
        return volume

    def image(self, number: int) -> Path:
        return self.state / f"{number}.img"

    def remove(self, volume: Volume) -> None:
        del self.volumes[volume.id]
        volume.image.unlink()

    def create_volume(self, request: Request) -> Answer:
        for unmodelled in "server", "format":
            require(request.body.get(unmodelled) is None, unmodelled)
        volume = self.add_volume(request.body)

        def work() -> None:
            volume.status = "available"

        action = self.start("create_volume", request.fault, volume, None, work)
        return 201, {"volume": volume.describe(), "action": action, "next_actions": []}

    def update_volume(self, request: Request) -> Answer:
        volume = self.find("volume", request.number)
        require("name" not in request.body, "name")
        labels = request.body.get("labels", volume.labels)
        check_labels(labels)
        volume.labels = labels
        return 200, {"volume": volume.describe()}

    def delete_volume(self, request: Request) -> Answer:
        volume = self.find("volume", request.number)
        self.refuse_if_locked(volume)
        if volume.is_protected:
            raise Refusal(423, "protected", "volume is delete protected")
        if volume.server:
            raise Refusal(422, "service_error", "volume is still attached to a server")
        self.remove(volume)
        return 204, None

    def attach(self, request: Request) -> Answer:
        volume, server = self.find("volume", request.number), self.find("server", request.body.get("server"))
        self.refuse_if_locked(volume, server)
        if volume.server:
            raise Refusal(422, "volume_already_attached", "volume is already attached to a server")
        require(volume.location == server.location, "server")
        if len(self.volumes_of(server)) >= VOLUMES_PER_SERVER:
            # Hetzner documents no code for this, so a client must not depend on one.
            raise Refusal(422, "service_error", "the server cannot take more volumes")

        def plug_in_late() -> None:
            time.sleep(request.fault.device_delay)
            with self.lock:
                if volume.server == server.id:
                    self.disks.attach(server, volume)

        def work() -> None:
            if not request.fault.device_delay:
                self.disks.attach(server, volume)
            volume.server = server.id
            if request.fault.device_delay:
                threading.Thread(target=plug_in_late, daemon=True).start()

        return 201, {"action": self.start("attach_volume", request.fault, volume, server, work)}

    def unplug(self, volume: Volume) -> None:
        if volume.server:
            self.disks.detach(volume)
            volume.server = None

    def detach(self, request: Request) -> Answer:
        volume = self.find("volume", request.number)
        server = self.servers.get(volume.server)
        self.refuse_if_locked(volume, server)
        if not server:
            raise Refusal(422, "service_error", "volume is not attached to a server")
        return 201, {"action": self.start("detach_volume", request.fault, volume, server, lambda: self.unplug(volume))}

    def resize(self, request: Request) -> Answer:
        volume, size = self.find("volume", request.number), request.body.get("size", 0)
        self.refuse_if_locked(volume)
        require(type(size) is int and size in SIZES and size > volume.size, "size")

        def work() -> None:
            os.truncate(volume.image, size * GIB)
            if volume.server:
                self.disks.resize(volume)
            volume.size = size

        return 201, {"action": self.start("resize_volume", request.fault, volume, None, work)}

    def protect(self, request: Request) -> Answer:
        volume = self.find("volume", request.number)
        self.refuse_if_locked(volume)
        volume.is_protected = bool(request.body.get("delete"))
        return 201, {"action": self.start("change_protection", request.fault, volume, None, lambda: None)}

    def list_actions(self, request: Request) -> Answer:
        require("id" in request.query, "id")
        return listing("actions", list(self.actions.values()), request)

    def list_volume_actions(self, request: Request) -> Answer:
        resource = {"id": self.find("volume", request.number).id, "type": "volume"}
        return listing("actions", [one for one in self.actions.values() if resource in one["resources"]], request)

    def routes(self) -> dict[str, Callable[[Request], Answer]]:
        server = self.describe_server
        return {
            "GET /volumes": lambda r: listing("volumes", [one.describe() for one in self.volumes.values()], r),
            "POST /volumes": self.create_volume,
            "GET /volumes/{id}": lambda r: (200, {"volume": self.find("volume", r.number).describe()}),
            "PUT /volumes/{id}": self.update_volume,
            "DELETE /volumes/{id}": self.delete_volume,
            "GET /volumes/{id}/actions": self.list_volume_actions,
            "POST /volumes/{id}/actions/attach": self.attach,
            "POST /volumes/{id}/actions/detach": self.detach,
            "POST /volumes/{id}/actions/resize": self.resize,
            "POST /volumes/{id}/actions/change_protection": self.protect,
            "GET /servers": lambda r: listing("servers", [server(one) for one in self.servers.values()], r),
            "GET /servers/{id}": lambda r: (200, {"server": server(self.find("server", r.number))}),
            "GET /actions": self.list_actions,
            "GET /actions/{id}": lambda r: (200, {"action": self.find("action", r.number)}),
        }

    def reveal(self, volume: Volume) -> Json:
        return volume.describe() | {"image": str(volume.image), "device": self.disks.device(volume)}


def check_labels(labels: Json) -> None:
    require(isinstance(labels, dict), "labels")
    for key, value in labels.items():
        require(re.fullmatch(LABEL_KEY, key) and re.fullmatch(f"({LABEL_WORD})?", value), "labels")


def listing(kind: str, objects: list[Json], request: Request) -> Answer:
    query = request.query
    for name in {"id", "name", "status"} & query.keys():
        objects = [one for one in objects if str(one[name]) in query[name]]
    for term in filter(None, query.get("label_selector", [""])[0].split(",")):
        key, _, value = term.replace("==", "=").partition("=")
        objects = [one for one in objects if key in one["labels"] and value in ("", one["labels"][key])]
    key, _, direction = query.get("sort", ["id"])[0].partition(":")
    require(key in ("id", "name", "created"), "sort")
    objects = sorted(objects, key=lambda one: one[key], reverse=direction == "desc")
    page, per_page = int(query.get("page", ["1"])[0]), min(int(query.get("per_page", ["25"])[0]), 50)
    require(page > 0 and per_page > 0, "page")
    last = max(1, math.ceil(len(objects) / per_page))
    pages = {"page": page, "per_page": per_page, "last_page": last, "total_entries": len(objects)}
    pages |= {"previous_page": page - 1 or None, "next_page": page + 1 if page < last else None}
    return 200, {kind: objects[(page - 1) * per_page : page * per_page], "meta": {"pagination": pages}}
