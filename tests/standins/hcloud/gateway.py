"""What stands before the project: tokens, the rate limit, faults, counters, metadata and the control endpoint."""

import json
import re
import time
from collections import Counter
from urllib.parse import parse_qs

from model import Answer, Fault, Json, Refusal, Request, Server, require
from project import Project
from seeds import seed


class Gateway:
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
                return seed(project, body)
            case _:
                raise Refusal(404, "not_found", "no such control; see --help")
        return {}


def parse_json(body: bytes) -> Json:
    try:
        return dict(json.loads(body or b"{}") or {})
    except (TypeError, ValueError) as error:
        raise Refusal(400, "json_error", "invalid JSON") from error
