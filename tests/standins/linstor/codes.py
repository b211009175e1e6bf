"""LINSTOR's return codes, and the HTTP statuses that follow from them."""

from enum import IntEnum
from typing import Any

Json = dict[str, Any]
Answer = tuple[int, Json | list[Json] | str]

# As signed 64-bit numbers, which is how they travel.
ERROR, WARNING, INFO = -(1 << 62), -(1 << 63), 1 << 62
CODE_BITS = 0x7FFF
CREATED, DELETED, MODIFIED, EXISTS_ALREADY = 1, 2, 3, INFO | 10008
OPERATION_MASKS = {"POST": 0x1000000, "PUT": 0x2000000, "DELETE": 0x3000000}


class Subject(IntEnum):
    NONE = 0
    SNAPSHOT = 0x0C0000
    CONTROLLER = 0x100000
    VOLUME = 0x2C0000
    VOLUME_DEFINITION = 0x300000
    RESOURCE = 0x340000
    DEFINITION = 0x380000
    NODE = 0x3C0000
    GROUP = 0x440000
    VOLUME_GROUP = 0x480000


class Fail(IntEnum):
    INVALID_RESOURCE_NAME = 202
    INVALID_SIZE = 206
    INVALID_PROPERTY = 213
    INVALID_SNAPSHOT_NAME = 218
    INVALID_LAYER = 224
    INVALID_LAYER_STACK = 225
    INVALID_REQUEST = 234
    INVALID_GROUP_NAME = 237
    INVALID_REMOTE_NAME = 239
    NO_NODE = 300
    NO_DEFINITION = 301
    NO_RESOURCE = 302
    NO_VOLUME_DEFINITION = 303
    NO_VOLUME = 304
    NO_POOL = 310
    NO_SNAPSHOT_DEFINITION = 313
    NO_SNAPSHOT_VOLUME = 314
    NO_SNAPSHOT = 315
    NO_STORE = 316
    NO_GROUP = 317
    NO_VOLUME_GROUP = 318
    NO_REMOTE = 321
    NO_BACKUP = 322
    EXISTS_NODE = 500
    EXISTS_DEFINITION = 501
    EXISTS_RESOURCE = 502
    EXISTS_VOLUME_DEFINITION = 503
    EXISTS_SNAPSHOT_DEFINITION = 514
    EXISTS_GROUP = 522
    EXISTS_VOLUME_GROUP = 523
    EXISTS_REMOTE = 527
    NOT_ALL_UP_TO_DATE = 974
    DEPENDENT_BACKUP = 977
    SNAPSHOT_NOT_UP_TO_DATE = 979
    NOT_ENOUGH_SPACE = 980
    TOO_FEW_REPLICAS = 991
    SNAPSHOTS_UNSUPPORTED = 994
    NOT_CONNECTED = 995
    NOT_ENOUGH_NODES = 996
    IN_USE = 997
    UNKNOWN = 998
    SIGN_IN = 10000
    NO_CREDENTIALS = 10001
    PARSE = 0x0FFFFFFFFFFFFFFD


class Warn(IntEnum):
    NOT_CONNECTED = 1002
    ALREADY_DEPLOYED = 1006
    ALREADY_HAS_DISK = 1007
    ALREADY_DISKLESS = 1008
    SAME_SIZE = 1023
    NOT_FOUND = 3000


def entry(code: int, message: str) -> Json:
    return {"ret_code": int(code), "message": message}


def warning(code: Warn, message: str) -> Json:
    return entry(WARNING | code, message)


def absent(what: str) -> list[Json]:
    """Deleting what does not exist is no error."""
    return [warning(Warn.NOT_FOUND, f"There is no {what}.")]


class Refusal(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.entries = [entry(ERROR | code, message)]


class Mishap(Refusal):
    """A satellite's failure. It follows the controller's own success, which is not undone."""

    def __init__(self, message: str) -> None:
        super().__init__(Fail.UNKNOWN, message)
        self.entries.insert(0, entry(CREATED, "The change is registered."))


def status_of(entries: list[Json], on_success: int) -> int:
    """The first error decides. Most are 500, "already exists" included."""
    for code in (one["ret_code"] & CODE_BITS for one in entries if one["ret_code"] & ERROR == ERROR):
        if code == Fail.PARSE & CODE_BITS:
            return 400
        if code == Fail.NO_CREDENTIALS:
            return 401
        if code == Fail.SIGN_IN or code in range(400, 500):
            return 403
        return 404 if code in range(300, 400) else 500
    return on_success
