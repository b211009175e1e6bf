"""What stands before the API: credentials, injected faults, and the log of requests."""

import base64
import json
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs

import api
import satellite
from codes import Answer, Fail, Json, Refusal, status_of
from model import Cluster
from openapi import Checker


@dataclass
class Fault:
    match: str = ""
    times: int = 1
    skip: int = 0
    code: int = 0
    message: str = "The test asked for this failure."
    status: int = 0
    takes_effect: bool = False
    lose_reply: bool = False
    hold: str = ""
    spoil: bool = False

    def strikes(self, route: str) -> bool:
        if self.times == 0 or not re.fullmatch(self.match, route):
            return False
        self.skip -= 1
        if self.skip < 0:
            self.times -= 1
        return self.skip < 0

    def answer(self) -> Answer | None:
        if self.code:
            return refusal(self.code, self.message)
        return (self.status, f"<html><h1>{self.status}</h1></html>") if self.status else None


def refusal(code: int, message: str) -> Answer:
    entries = Refusal(code, message).entries
    return status_of(entries, 0), entries


@dataclass
class Credentials:
    basic: str
    bearer: str

    def objection(self, header: str) -> Answer | None:
        offers = {
            f"Basic {base64.b64encode(self.basic.encode()).decode()}": self.basic,
            f"Bearer {self.bearer}": self.bearer,
        }
        if not (self.basic or self.bearer) or offers.get(header):
            return None
        if header and self.basic:
            return refusal(Fail.SIGN_IN, "Sign-in failed.")
        return refusal(Fail.NO_CREDENTIALS, "Login required.")


class Gateway:
    def __init__(self, cluster: Cluster, credentials: Credentials, checker: Checker | None) -> None:
        self.cluster, self.credentials, self.checker = cluster, credentials, checker
        self.faults: list[Fault] = []
        self.log: list[Json] = []
        self.held: list[Json] = []

    def hold(self, record: Json) -> None:
        self.held.append(record)
        self.cluster.lock.wait_for(lambda: not any(one is record for one in self.held))

    def release(self) -> None:
        self.held.clear()
        self.cluster.lock.notify_all()

    def serve(self, method: str, path: str, query: str, content: bytes, authorization: str) -> Answer | None:
        """Gives nothing if the connection is to be dropped."""
        found = api.find(method, path)
        name = f"{method} {found[0].template if found else path}"
        record: Json = {"route": name, "path": path, "query": query, "time": time.time()}
        self.log.append(record)
        try:
            record["body"] = json.loads(content) if content else None
        except ValueError:
            return refusal(Fail.PARSE, "Unable to parse input json.")
        objection = self.credentials.objection(authorization)
        if objection or not found:
            denial = objection or (404, Refusal(Fail.UNKNOWN, f"The stand-in does not serve {name}.").entries)
            record["status"] = denial[0]
            return denial

        fault = next((fault for fault in self.faults if fault.strikes(name)), Fault())
        if fault.hold == "before":
            self.hold(record)
        if (answer := fault.answer()) is None or fault.takes_effect:
            body: Any = {} if record["body"] is None else record["body"]
            satellite.catch_up(self.cluster)
            real = found[0].answer(api.Call(self.cluster, found[1], parse_qs(query), body, fault.spoil))
            if method != "GET":
                satellite.catch_up(self.cluster, thorough=False)
            if self.checker:
                self.checker.check(method, found[0].template, parse_qs(query), record["body"], real)
            answer = answer or real
        record["status"] = answer[0]
        if fault.hold == "after":
            self.hold(record)
        return None if fault.lose_reply else answer
