"""What the cluster remembers."""

import itertools
import re
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from codes import Fail, Json, Refusal
from devices import Device

Props = dict[str, str]

DEFAULT_GROUP, DISKLESS_POOL = "DfltRscGrp", "DfltDisklessStorPool"
LAYERS = "DRBD", "LUKS", "STORAGE", "NVME", "WRITECACHE", "CACHE", "BCACHE"
QUORUM = "DrbdOptions/Resource/quorum"
QUORUM_SET_BY = "Internal/Drbd/QuorumSetBy"
AUTO_TIEBREAKER = "DrbdOptions/auto-add-quorum-tiebreaker"
# LINSTOR has a list of every property. These are the families that a driver may set.
KNOWN_PROPERTY = re.compile(
    r"(Aux|DrbdOptions|FileSystem|StorDriver|Autoplacer|sys/fs)/.+"
    r"|BalanceResources\w+|StorPoolName\w*|PeerSlotsNewResource|AutoplaceTarget|PrefNic|Max\w*OversubscriptionRatio"
)


def new_uuid() -> str:
    return str(uuid.uuid4())


def valid_name(name: str, failure: Fail) -> str:
    if not (re.fullmatch(r"[A-Za-z_][\w-]{1,47}", name, re.ASCII) and re.search("[A-Za-z]", name)) or name == "all":
        raise Refusal(failure, f"'{name}' is not a valid name.")
    return name


def valid_layers(names: list[str]) -> list[str]:
    layers = [name.upper() for name in names]
    if unknown := set(layers) - set(LAYERS):
        raise Refusal(Fail.INVALID_LAYER, f"There is no layer {unknown.pop()}.")
    return layers + ["STORAGE"] if layers and "STORAGE" not in layers else layers


def valid_props(props: Props | None) -> Props:
    for key, value in (props or {}).items():
        if not KNOWN_PROPERTY.fullmatch(key):
            raise Refusal(Fail.INVALID_PROPERTY, f"Invalid property key: {key}")
        if key == "FileSystem/Type" and value not in ("ext4", "xfs"):
            raise Refusal(Fail.INVALID_PROPERTY, f"Invalid value '{value}' for {key}: it must be ext4 or xfs")
    return dict(props or {})


def modify_props(props: Props, change: Json) -> None:
    overrides = valid_props(change.get("override_props"))
    props.update(overrides)
    if QUORUM in overrides:
        props[QUORUM_SET_BY] = "user"
    namespaces = tuple(f"{name.rstrip('/')}/" for name in change.get("delete_namespaces") or [])
    for key in [key for key in props if key in (change.get("delete_props") or []) or key.startswith(namespaces)]:
        del props[key]


class HasName(Protocol):
    name: str


Item = TypeVar("Item", bound=HasName)


class Named(Generic[Item]):
    """Names keep their letter case, but are compared and sorted without it."""

    def __init__(self, kind: str, missing: Fail, exists: Fail) -> None:
        self.kind, self.missing, self.exists = kind, missing, exists
        self.items: dict[str, Item] = {}

    def get(self, name: str) -> Item | None:
        return self.items.get(name.upper())

    def __getitem__(self, name: str) -> Item:
        if (item := self.get(name)) is None:
            raise Refusal(self.missing, f"The {self.kind} '{name}' was not found.")
        return item

    def add(self, item: Item) -> Item:
        if self.get(item.name):
            raise Refusal(self.exists, f"The {self.kind} '{item.name}' already exists.")
        self.items[item.name.upper()] = item
        return item

    def remove(self, item: Item) -> None:
        self.items.pop(item.name.upper(), None)

    def __iter__(self) -> Iterator[Item]:
        return iter([item for _, item in sorted(self.items.items())])

    def __len__(self) -> int:
        return len(self.items)


@dataclass(eq=False)
class Pool:
    name: str
    kind: str
    total_kib: int
    props: Props = field(default_factory=dict)
    uuid: str = field(default_factory=new_uuid)

    @property
    def is_thin(self) -> bool:
        return self.kind.endswith("_THIN")

    @property
    def has_snapshots(self) -> bool:
        return self.is_thin or self.kind == "ZFS"


@dataclass
class Link:
    """A connection, whose other end learns of its loss only later."""

    noticed_at: float | None = None

    def lose(self, delay: float) -> None:
        if self.noticed_at is None:
            self.noticed_at = time.monotonic() + delay

    @property
    def works(self) -> bool:
        return self.noticed_at is None

    @property
    def seems_to_work(self) -> bool:
        return self.noticed_at is None or time.monotonic() < self.noticed_at


@dataclass(eq=False)
class Node:
    name: str
    props: Props
    pools: Named[Pool] = field(default_factory=lambda: Named("storage pool", Fail.NO_POOL, Fail.UNKNOWN))
    is_running: bool = True
    satellite: Link = field(default_factory=Link)
    replication: Link = field(default_factory=Link)
    # The names of single nodes that its DRBD cannot reach.
    cut_from: set[str] = field(default_factory=set)
    uuid: str = field(default_factory=new_uuid)

    @classmethod
    def with_pools(cls, name: str, pools: list[Pool], props: Props) -> "Node":
        node = cls(name, {"CurStltConnName": "default", "NodeUname": name} | props)
        for pool in Pool(DISKLESS_POOL, "DISKLESS", (1 << 63) - 1), *pools:
            node.pools.add(pool)
        return node

    @property
    def is_online(self) -> bool:
        return self.satellite.seems_to_work


@dataclass(eq=False)
class Group:
    name: str
    description: str = ""
    props: Props = field(default_factory=dict)
    select_filter: Json = field(default_factory=lambda: {"place_count": 2})
    volumes: dict[int, Props] = field(default_factory=dict)
    uuid: str = field(default_factory=new_uuid)


@dataclass(eq=False)
class Volume:
    """A volume definition."""

    number: int
    size_kib: int
    props: Props
    is_resizing: bool = False
    has_filesystem: bool = False
    uuid: str = field(default_factory=new_uuid)


@dataclass(eq=False)
class Replica:
    """What LINSTOR calls a resource: a definition's presence on one node, with or without a disk."""

    name: str
    node: Node
    pool: Pool
    node_id: int
    props: Props = field(default_factory=dict)
    volume_props: dict[int, Props] = field(default_factory=dict)
    devices: dict[int, Device] = field(default_factory=dict)
    is_tiebreaker: bool = False
    is_deleting: bool = False
    is_primary: bool = False
    is_open: bool = False
    # At the last look. A tiebreaker only lets a node keep quorum.
    had_quorum: bool = True
    # Another node has been primary since this one was cut off, so what this one has cached is out of date.
    is_superseded: bool = False
    # DRBD's force-io-failures: it was demoted while in use, and fails all I/O until it is let go.
    is_failing: bool = False
    # What a satellite said last, which the controller repeats until it notices that the satellite is gone.
    last_report: Json | None = None
    created: float = field(default_factory=time.time)
    uuid: str = field(default_factory=new_uuid)

    @property
    def is_diskless(self) -> bool:
        return self.pool.kind == "DISKLESS"


@dataclass(eq=False)
class Snapshot:
    name: str
    pools: dict[Node, Pool]
    definition_props: Props
    volumes: list[Volume]
    props: Props
    flags: list[str] = field(default_factory=list)
    created: float = field(default_factory=time.time)
    uuid: str = field(default_factory=new_uuid)
    # When a running transfer to or from a remote began, and whether it is to fail.
    transfer: tuple[float, bool] | None = None
    has_arrived: bool = False

    def end_transfer(self, has_failed: bool) -> None:
        self.transfer, self.has_arrived = None, not has_failed
        if "SHIPPING" in self.flags:
            self.flags.remove("SHIPPING")
            self.flags += [] if has_failed else ["SHIPPED"]
        for key in (key for key in self.props if key.endswith("/ShippingStatus")):
            self.props[key] = "Failed" if has_failed else "Success"


@dataclass(eq=False)
class Backup:
    id: str
    resource: str
    sent: Snapshot
    # What the bucket holds.
    data: Snapshot
    base: "Backup | None"

    @property
    def is_whole(self) -> bool:
        return self.sent.has_arrived


@dataclass(eq=False)
class Remote:
    name: str
    kind: str
    settings: Json
    backups: list[Backup] = field(default_factory=list)


@dataclass
class Term:
    """A time in which a node was primary and able to write."""

    node: str
    start: float
    end: float | None = None


@dataclass(eq=False)
class Definition:
    name: str
    group: Group
    props: Props
    layers: list[str]
    serial: int
    flags: set[str] = field(default_factory=set)
    volumes: dict[int, Volume] = field(default_factory=dict)
    replicas: Named[Replica] = field(default_factory=lambda: Named("resource", Fail.NO_RESOURCE, Fail.EXISTS_RESOURCE))
    snapshots: Named[Snapshot] = field(
        default_factory=lambda: Named("snapshot", Fail.NO_SNAPSHOT_DEFINITION, Fail.EXISTS_SNAPSHOT_DEFINITION)
    )
    history: list[Term] = field(default_factory=list)
    # When a running clone ends, and whether it fails then.
    cloning: tuple[float, bool] | None = None
    uuid: str = field(default_factory=new_uuid)

    @property
    def stack(self) -> list[str]:
        return self.layers or self.group.select_filter.get("layer_stack") or ["DRBD", "STORAGE"]

    @property
    def has_drbd(self) -> bool:
        return "DRBD" in self.stack

    @property
    def members(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.is_deleting]

    @property
    def diskful(self) -> list[Replica]:
        return [replica for replica in self.members if not replica.is_diskless]

    @property
    def size_kib(self) -> int:
        return sum(volume.size_kib for volume in self.volumes.values())

    def volume(self, number: int | str) -> Volume:
        if int(number) not in self.volumes:
            raise Refusal(Fail.NO_VOLUME_DEFINITION, f"Volume definition {number} of '{self.name}' was not found.")
        return self.volumes[int(number)]


@dataclass
class Settings:
    drbd_seconds: float = 0
    satellite_seconds: float = 0
    clone_seconds: float = 0.3
    snapshot_seconds: float = 0
    shipping_seconds: float = 0
    release: str = "1.34.0"

    def is_before(self, *release: int) -> bool:
        return tuple(map(int, self.release.split("."))) < release


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = threading.Condition()
        self.settings = Settings()
        self.props: Props = {AUTO_TIEBREAKER: "True", "DrbdOptions/Resource/on-no-quorum": "io-error"}
        self.nodes: Named[Node] = Named("node", Fail.NO_NODE, Fail.EXISTS_NODE)
        self.groups: Named[Group] = Named("resource group", Fail.NO_GROUP, Fail.EXISTS_GROUP)
        self.definitions: Named[Definition] = Named("resource definition", Fail.NO_DEFINITION, Fail.EXISTS_DEFINITION)
        self.remotes: Named[Remote] = Named("remote", Fail.NO_REMOTE, Fail.EXISTS_REMOTE)
        self.stores: dict[str, Props] = {}
        self.two_writers: set[str] = set()
        self.processes_scanned_at = 0.0
        self.serials = itertools.count()
        self.groups.add(Group(DEFAULT_GROUP))

    def define(self, name: str, group: Group, props: Props, layers: list[str]) -> Definition:
        valid_name(name, Fail.INVALID_RESOURCE_NAME)
        return self.definitions.add(Definition(name, group, props, layers, next(self.serials)))

    def setting(self, definition: Definition, key: str) -> str:
        """A property, from the nearest level that has it."""
        return (self.props | definition.group.props | definition.props).get(key, "").lower()

    def image(self, definition: Definition, replica: Replica, number: int) -> Path:
        """Named as in LINSTOR's file pools. Without DRBD, nothing keeps the nodes' disks alike."""
        folder = self.folder if definition.has_drbd else self.folder / f"on-{replica.name}"
        folder.mkdir(exist_ok=True)
        return folder / f"{definition.name}_{number:05}.img"

    def snapshot_image(self, snapshot: Snapshot, number: int) -> Path:
        return self.folder / f"snapshot.{snapshot.uuid}.{number}.img"
