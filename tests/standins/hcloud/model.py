"""The objects of the API, and what a test can set."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Answer = tuple[int, Json | str | None]

GIB = 1 << 30
SIZES = range(10, 10240 + 1)
LOCATIONS = {"fsn1": (1, "DE", "Falkenstein"), "nbg1": (2, "DE", "Nuremberg"), "hel1": (3, "FI", "Helsinki")}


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
