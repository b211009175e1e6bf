#!/usr/bin/env python3
"""A stateful stand-in for the Hetzner Cloud API and metadata service, whose volumes are real block devices.

It prints its URL once it listens, and serves until SIGTERM or SIGINT:

  URL/v1                                 the API (HCLOUD_ENDPOINT)
  URL/servers/ID/hetzner/v1/metadata     one server's metadata (STOWAGE_HCLOUD_METADATA_URL)
  URL/hetzner/v1/metadata                that of the server with the caller's address, or of the only server

A volume is the sparse file STATE/ID.img. Attaching it makes a loop device, and a link to that at
ROOT/dev/disk/by-id/scsi-0HC_Volume_ID, where ROOT is the server's. After a detach, I/O to the device fails.
With --hook, it runs `HOOK attach|detach|resize SERVER_ID VOLUME_ID FILE BYTES` instead; if that fails, so does the
action. As at Hetzner, an action locks its volume and its server.

The control endpoint takes and gives JSON, and needs no token:

  GET    /control/state        volumes (with "image" and "device"), servers and actions
  GET    /control/requests     {"total", "by_route", "log"} of the API's requests; DELETE starts again from zero
  POST   /control/settings     any of: action_seconds, rate_limit, remaining, refill_per_second, token, read_only,
                               volume_quota
  POST   /control/faults       adds a fault; DELETE removes all
  POST   /control/finish       ends the running actions now
  POST   /control/servers      {"id", "name", "location", "root", "address"}
  POST   /control/servers/ID   {"status": "off"}, or another of Hetzner's. Its volumes stay attached
  DELETE /control/servers/ID   destroys a server, which frees its volumes
  POST   /control/volumes      a volume as hetznercloud/csi-driver left it: {"name", "release": "1.6.0", "size",
                               "location", "server", "filesystem": "ext4", "files": {"name": "text"}}. The answer has
                               the "topology" and "publish_context" that the orchestrator would have stored.

A fault is {"match": a regular expression for all of a route such as "POST /volumes/{id}/actions/attach" or
"GET /metadata/instance-id", "times": 1 (-1 for ever), "skip": 0} and any of:

  "status": 503, "code": "unavailable"   answers so and does nothing; without a code the body is a proxy's HTML
  "message": "..."                       that answer's message
  "takes_effect": true                   does the work before it gives that answer
  "lose_reply": true                     does the work, then hangs up
  "delay": 2.5                           does the work, then waits before it answers
  "action_seconds": 60                   the action takes this long
  "action_error": "action_failed"        the action fails with this code
  "device_delay": 3                      the device appears this long after the action has succeeded
"""

import argparse
import errno
import fcntl
import itertools
import json
import math
import os
import re
import shlex
import signal
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

Json = dict[str, Any]
Answer = tuple[int, Json | str | None]
Work = Callable[[], None]

GIB = 1 << 30
SIZES = range(10, 10240 + 1)
VOLUMES_PER_SERVER = 16
LOCATIONS = {"fsn1": (1, "DE", "Falkenstein"), "nbg1": (2, "DE", "Nuremberg"), "hel1": (3, "FI", "Helsinki")}
LABEL_WORD = r"[a-zA-Z0-9]([-_.a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
LABEL_KEY = rf"([a-zA-Z0-9]([-_.a-zA-Z0-9]{{0,251}}[a-zA-Z0-9])?/)?{LABEL_WORD}"


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.answer: Answer = status, {"error": {"code": code, "message": message, "details": details}}


def require(is_valid: object, name: str) -> None:
    if not is_valid:
        details = {"fields": [{"name": name, "messages": ["is not valid"]}]}
        raise Refusal(422, "invalid_input", f"invalid input in field '{name}'", details)


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def describe_location(name: str) -> Json:
    number, country, city = LOCATIONS[name]
    place = {"country": country, "city": city, "latitude": 50.0, "longitude": 12.0, "network_zone": "eu-central"}
    return {"id": number, "name": name, "description": f"{city} DC Park 1", **place}


@dataclass
class Server:
    id: int
    name: str
    location: str = "fsn1"
    root: str = ""
    address: str = ""
    status: str = "running"

    @classmethod
    def parse(cls, text: str) -> "Server":
        fields = dict(pair.split("=", 1) for pair in text.split(","))
        number = int(fields.pop("id"))
        return cls(number, fields.pop("name", f"server-{number}"), **fields)


@dataclass
class Volume:
    id: int
    name: str
    size: int
    location: str
    labels: dict[str, str]
    image: Path
    status: str = "creating"
    server: int | None = None
    is_protected: bool = False
    created: str = field(default_factory=now)

    @property
    def linux_device(self) -> str:
        return f"/dev/disk/by-id/scsi-0HC_Volume_{self.id}"

    def describe(self) -> Json:
        plain = ("id", "name", "size", "labels", "status", "server", "created", "linux_device")
        rest = {"location": describe_location(self.location), "protection": {"delete": self.is_protected}}
        return {name: getattr(self, name) for name in plain} | rest | {"format": None}


@dataclass
class Fault:
    match: str = ""
    times: int = 1
    skip: int = 0
    status: int = 0
    code: str = ""
    message: str = "injected fault"
    takes_effect: bool = False
    lose_reply: bool = False
    delay: float = 0
    action_seconds: float | None = None
    action_error: str = ""
    device_delay: float = 0

    def answer(self) -> Answer:
        if self.code:
            return Refusal(self.status, self.code, self.message).answer
        return self.status, f"<html><body>{self.message}</body></html>"


@dataclass
class Settings:
    token: str
    action_seconds: float
    rate_limit: int = 3600
    remaining: float = 3600
    refill_per_second: float = 1
    read_only: bool = False
    volume_quota: int = 10_000


@dataclass
class Request:
    number: int
    query: dict[str, list[str]]
    body: Json
    fault: Fault


class LoopDisks:
    """Each device lives only while it is open or mounted, so not even SIGKILL leaves one behind."""

    CONFIGURE, SET_STATUS, SET_CAPACITY, GET_FREE = 0x4C0A, 0x4C04, 0x4C07, 0x4C82
    AUTOCLEAR = 4

    def __init__(self) -> None:
        self.held: dict[int, tuple[int, str, Path]] = {}

    def status(self, offset: int) -> bytes:
        """A struct loop_info64."""
        return struct.pack("=24xQ8x12xI176x", offset, self.AUTOCLEAR)

    def attach(self, server: Server, volume: Volume) -> None:
        with open(volume.image, "r+b") as image, open("/dev/loop-control", "rb") as control:
            while True:
                number = fcntl.ioctl(control, self.GET_FREE)
                device = f"/dev/loop{number}"
                # A private /dev lacks the devices that appeared after it was made.
                if not os.path.exists(device):
                    major, minor = Path(f"/sys/block/loop{number}/dev").read_text().split(":")
                    os.mknod(device, stat.S_IFBLK | 0o600, os.makedev(int(major), int(minor)))
                descriptor = os.open(device, os.O_RDWR)
                try:
                    config = struct.pack("=II", image.fileno(), 0) + self.status(0) + bytes(64)
                    fcntl.ioctl(descriptor, self.CONFIGURE, config)
                    break
                except OSError as error:
                    os.close(descriptor)
                    # EBUSY: another process took the number first.
                    if error.errno != errno.EBUSY:
                        raise
        link = Path(server.root + volume.linux_device)
        self.held[volume.id] = descriptor, device, link
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(device)

    def detach(self, _server: Server, volume: Volume) -> None:
        if volume.id in self.held:
            descriptor, _, link = self.held.pop(volume.id)
            link.unlink(missing_ok=True)
            try:
                # Starting past the file's end leaves no sectors for whoever still has the device mounted.
                fcntl.ioctl(descriptor, self.SET_STATUS, self.status(SIZES.stop * GIB))
            finally:
                os.close(descriptor)

    def resize(self, _server: Server, volume: Volume) -> None:
        if volume.id in self.held:
            fcntl.ioctl(self.held[volume.id][0], self.SET_CAPACITY)

    def device(self, volume: Volume) -> str | None:
        return self.held[volume.id][1] if volume.id in self.held else None

    def close(self) -> None:
        for _, _, link in list(self.held.values()):
            link.unlink(missing_ok=True)


class HookDisks:
    def __init__(self, command: str) -> None:
        self.command = shlex.split(command)

    def run(self, verb: str, server: Server, volume: Volume) -> None:
        words = verb, server.id, volume.id, volume.image, volume.image.stat().st_size
        subprocess.run([*self.command, *map(str, words)], check=True, stdout=sys.stderr)

    def attach(self, server: Server, volume: Volume) -> None:
        self.run("attach", server, volume)

    def detach(self, server: Server, volume: Volume) -> None:
        self.run("detach", server, volume)

    def resize(self, server: Server, volume: Volume) -> None:
        self.run("resize", server, volume)

    def device(self, _volume: Volume) -> str | None:
        return None

    def close(self) -> None:
        pass


class Project:
    """The API's objects and rules. Callers hold `lock`."""

    def __init__(self, state: Path, settings: Settings, disks: LoopDisks | HookDisks) -> None:
        self.state, self.settings, self.disks = state, settings, disks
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
            except (OSError, subprocess.CalledProcessError) as cause:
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
        if isinstance(self.disks, LoopDisks):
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
        require(isinstance(name, str) and 0 < len(name) <= 64, "name")
        require(type(size) is int and size in SIZES, "size")
        require(location, "location")
        require(isinstance(labels, dict), "labels")
        for key, value in labels.items():
            require(re.fullmatch(LABEL_KEY, key) and re.fullmatch(f"({LABEL_WORD})?", value), "labels")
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
            self.disks.detach(self.servers[volume.server], volume)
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
                self.disks.resize(self.servers[volume.server], volume)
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

    def seed(self, wish: Json) -> Json:
        release = tuple(int(part) for part in wish.get("release", "2.22.1").split("."))
        server = self.find("server", wish["server"]) if wish.get("server") else None
        labels = {"managed-by": "csi-driver"} if release >= (2, 14) else {}
        usual = {"size": 10, "location": server.location if server else "fsn1", "labels": labels}
        volume = self.add_volume(usual | wish)
        volume.status = "available"
        if wish.get("filesystem"):
            make_filesystem(volume.image, wish["filesystem"], wish.get("files", {}))
        if server:
            self.disks.attach(server, volume)
            volume.server = server.id
        key = "topology.kubernetes.io/region" if release == (2, 0, 0) else "csi.hetzner.cloud/location"
        context = {"devicePath": volume.linux_device} if release >= (2,) else {}
        return self.reveal(volume) | {"topology": {key: volume.location}, "publish_context": context}

    def reveal(self, volume: Volume) -> Json:
        return volume.describe() | {"image": str(volume.image), "device": self.disks.device(volume)}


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


def make_filesystem(image: Path, filesystem: str, files: dict[str, str]) -> None:
    require(filesystem == "ext4" or (filesystem == "xfs" and not files), "filesystem")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, text in files.items():
            Path(folder, name).write_text(text)
        options = ["-F", "-m0", "-d", folder] if filesystem == "ext4" else []
        subprocess.run([f"mkfs.{filesystem}", "-q", *options, image], check=True, stdout=sys.stderr)


class Gateway:
    """What stands before the project: tokens, the rate limit, faults, counters, metadata and the control endpoint."""

    def __init__(self, project: Project) -> None:
        self.project, self.settings = project, project.settings
        self.faults: list[Fault] = []
        self.log: list[Json] = []
        self.started = self.refilled = time.monotonic()

    def fault_for(self, route: str) -> Fault:
        for fault in self.faults:
            if fault.times and re.fullmatch(fault.match, route):
                if fault.skip:
                    fault.skip -= 1
                    continue
                fault.times -= 1
                return fault
        return Fault()

    def refill(self) -> None:
        settings, before, self.refilled = self.settings, self.refilled, time.monotonic()
        gained = (self.refilled - before) * settings.refill_per_second
        settings.remaining = min(settings.rate_limit, settings.remaining + gained)

    def rate_limit_headers(self) -> dict[str, int]:
        limit, remaining = self.settings.rate_limit, int(self.settings.remaining)
        reset = int(time.time()) + limit - remaining
        return {"RateLimit-Limit": limit, "RateLimit-Remaining": remaining, "RateLimit-Reset": reset}

    def admit(self, method: str, authorization: str) -> None:
        if authorization != f"Bearer {self.settings.token}":
            raise Refusal(401, "unauthorized", "unable to authenticate")
        self.refill()
        if self.settings.remaining < 1:
            raise Refusal(429, "rate_limit_exceeded", f"limit of {self.settings.rate_limit} requests per hour reached")
        self.settings.remaining -= 1
        if self.settings.read_only and method != "GET":
            raise Refusal(403, "token_readonly", "the token is only allowed to perform GET requests")

    def api(self, method: str, path: str, query: str, body: bytes, authorization: str) -> tuple[Answer, Fault]:
        number = re.search(r"/(\d+)", path)
        route, fault = f"{method} " + re.sub(r"/\d+", "/{id}", path), Fault()
        try:
            self.admit(method, authorization)
            fault, handler = self.fault_for(route), self.project.routes().get(route)
            if not handler:
                raise Refusal(404, "not_found", "no such route")
            if not fault.status or fault.takes_effect:
                answer = handler(Request(int(number[1]) if number else 0, parse_qs(query), parse_json(body), fault))
        except Refusal as refusal:
            answer = refusal.answer
        if fault.status:
            answer = fault.answer()
        seconds = round(time.monotonic() - self.started, 3)
        self.log.append({"route": route, "path": path, "query": query, "status": answer[0], "seconds": seconds})
        return answer, fault

    def metadata(self, number: str | None, item: str, client: str) -> tuple[Answer, Fault]:
        fault, servers = self.fault_for(f"GET /metadata/{item}"), list(self.project.servers.values())
        if number:
            servers = [server for server in servers if server.id == int(number)]
        elif len(servers) > 1:
            servers = [server for server in servers if server.address == client]
        items = {}
        for server in servers:
            items = {"instance-id": str(server.id), "hostname": server.name, "region": "eu-central"}
            items["availability-zone"] = f"{server.location}-dc14"
        answer = (200, items[item]) if item in items else (404, "not found")
        return fault.answer() if fault.status else answer, fault

    def control(self, method: str, path: str, body: Json) -> Json:
        project = self.project
        match method, path.split("/"):
            case "GET", ["state"]:
                return {
                    "volumes": [project.reveal(volume) for volume in project.volumes.values()],
                    "servers": [project.describe_server(server) for server in project.servers.values()],
                    "actions": list(project.actions.values()),
                }
            case "GET", ["requests"]:
                return {"total": len(self.log), "by_route": Counter(one["route"] for one in self.log), "log": self.log}
            case "DELETE", ["requests"]:
                self.log.clear()
            case "POST", ["settings"]:
                self.refill()
                for name, value in body.items():
                    require(hasattr(self.settings, name), name)
                    setattr(self.settings, name, value)
            case "POST", ["faults"]:
                self.faults.append(Fault(**body))
            case "DELETE", ["faults"]:
                self.faults.clear()
            case "POST", ["finish"]:
                for hurry in project.running.values():
                    hurry.set()
            case "POST", ["servers"]:
                project.add_server(Server(**{"name": f"server-{body['id']}"} | body))
            case "POST", ["servers", number]:
                project.find("server", int(number)).status = body["status"]
            case "DELETE", ["servers", number]:
                for volume in project.volumes_of(project.find("server", int(number))):
                    project.unplug(volume)
                del project.servers[int(number)]
            case "POST", ["volumes"]:
                return project.seed(body)
            case _:
                raise Refusal(404, "not_found", "no such control; see --help")
        return {}


def parse_json(body: bytes) -> Json:
    try:
        return dict(json.loads(body or b"{}") or {})
    except (TypeError, ValueError) as error:
        raise Refusal(400, "json_error", "invalid JSON") from error


class Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    gateway: Gateway


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener

    def dispatch(self, body: bytes) -> tuple[Answer, Fault]:
        gateway, url = self.server.gateway, urlsplit(self.path)
        try:
            if url.path.startswith("/v1/"):
                return gateway.api(self.command, url.path[3:], url.query, body, self.headers.get("Authorization", ""))
            if found := re.fullmatch(r"(?:/servers/(\d+))?/hetzner/v1/metadata/(.*)", url.path):
                return gateway.metadata(found[1], found[2], self.client_address[0])
            return (200, gateway.control(self.command, url.path.removeprefix("/control/"), parse_json(body))), Fault()
        except Refusal as refusal:
            return refusal.answer, Fault()
        except (KeyError, TypeError, ValueError, OSError, subprocess.CalledProcessError) as error:
            return Refusal(400, "stand_in_error", repr(error)).answer, Fault()

    def serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.gateway.project.lock:
            (status, content), fault = self.dispatch(body)
            is_json = isinstance(content, dict)
            payload = (json.dumps(content) if isinstance(content, dict) else content or "").encode()
            is_limited = self.path.startswith("/v1/") and status != 401 and not isinstance(content, str)
            limits = self.server.gateway.rate_limit_headers() if is_limited else {}
        time.sleep(fault.delay)
        if fault.lose_reply:
            self.close_connection = True
            return
        self.send_response(status)
        kind = "application/json" if is_json else "text/plain"
        for name, value in ({"Content-Type": kind, "Content-Length": len(payload)} | limits).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            pass

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="default: a free loopback port")
    parser.add_argument("--state", type=Path, required=True, metavar="DIR", help="where the volumes' files go")
    parser.add_argument("--token", default="t" * 64, help="default: the letter t, 64 times")
    parser.add_argument(
        "--server",
        type=Server.parse,
        action="append",
        default=[],
        metavar="id=N[,name=NAME][,location=fsn1][,root=DIR][,address=IP]",
        help="may be repeated; the default root is STATE/servers/N",
    )
    parser.add_argument("--hook", metavar="COMMAND", help="attaches, detaches and resizes, in place of loop devices")
    parser.add_argument("--action-seconds", type=float, default=0.2, help="an action's length; default: 0.2")
    options = parser.parse_args()

    options.state.mkdir(parents=True, exist_ok=True)
    disks = HookDisks(options.hook) if options.hook else LoopDisks()
    project = Project(options.state.resolve(), Settings(options.token, options.action_seconds), disks)
    for server in options.server:
        project.add_server(server)
    host, _, port = options.listen.rpartition(":")
    listener = Listener((host, int(port)), Handler)
    listener.gateway = Gateway(project)
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: sys.exit(0))
    print(f"http://{host}:{listener.server_address[1]}", flush=True)
    try:
        listener.serve_forever()
    finally:
        disks.close()


if __name__ == "__main__":
    main()
