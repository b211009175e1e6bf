"""Volumes as releases of piraeusdatastore/linstor-csi left them."""

import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import placement
import satellite
from api import Call
from api.copies import take_snapshots
from codes import Json
from devices import Device
from model import DISKLESS_POOL, Cluster, Group, Props, Volume

PREFIX = "linstor.csi.linbit.com"


@dataclass
class Seed:
    """What `release` decides:

    - before 0.16, the parameters are in a property, and there is no volume context;
    - before 1.10, a snapshot's id is its bare name;
    - before 1.11.3, a diskless attachment is marked;
    - before 1.12, the filesystem is named on the resource definition.
    """

    name: str
    release: str = "1.12.0"
    nodes: list[str] = field(default_factory=list)
    size_kib: int = 64 << 10
    filesystem: str = "ext4"
    files: dict[str, str] = field(default_factory=dict)
    parameters: Props = field(default_factory=dict)
    attached: list[str] = field(default_factory=list)
    snapshots: list[str] = field(default_factory=list)
    exported: bool = False

    def is_before(self, *release: int) -> bool:
        return tuple(map(int, self.release.split("."))) < release

    def plant(self, cluster: Cluster) -> Json:
        nodes = [cluster.nodes[name] for name in self.nodes] or list(cluster.nodes)
        group = cluster.groups.get("sc-upstream") or cluster.groups.add(Group("sc-upstream"))
        group.select_filter["place_count"] = len(nodes)
        definition = cluster.define(self.name, group, self.mark(), [])
        volume = definition.volumes[0] = Volume(0, self.size_kib, {})
        if self.filesystem:
            holder = definition.props if self.is_before(1, 12) else volume.props
            holder.update({"FileSystem/Type": self.filesystem, "FileSystem/MkfsParams": ""})
        if self.exported:
            # For the state of its NFS server.
            definition.volumes[1] = Volume(1, 16 << 10, dict(volume.props))
        for node in nodes:
            satellite.enrol(definition, node, next(pool for pool in node.pools if pool.kind != "DISKLESS"))
        for node in (cluster.nodes[name] for name in self.attached if not definition.replicas.get(name)):
            replica = satellite.enrol(definition, node, node.pools[DISKLESS_POOL])
            if self.is_before(1, 11, 3):
                replica.volume_props[0] = {"Aux/csi-created-for": "temporary-diskless-attach"}
        placement.settle(cluster, definition)
        if self.files:
            self.fill(definition.diskful[0].devices[0])
        take_snapshots(Call(cluster, {}, {}, {}, False), [(definition, {"name": name}) for name in self.snapshots])
        prefix = "" if self.is_before(1, 10) else f"InCluster:///{self.name}/"
        return {
            "id": self.name,
            "volume_context": self.context(),
            "snapshot_ids": [prefix + one for one in self.snapshots],
        }

    def mark(self) -> Props:
        if self.is_before(0, 16):
            record = {"name": self.name, "id": self.name, "createdBy": PREFIX, "sizeBytes": self.size_kib << 10}
            return {"Aux/csi-volume-annotations": json.dumps(record | {"parameters": self.parameters})}
        return {"Aux/csi-provisioning-completed-by": f"linstor-csi/v{self.release}"}

    def context(self) -> Props:
        if self.is_before(0, 16):
            return {}
        export = {f"{PREFIX}/nfs-export": f"nfs://linstor-csi-nfs.piraeus.svc:1000/{self.name}"}
        return (export if self.exported else {}) | {
            f"{PREFIX}/uses-volume-context": "true",
            f"{PREFIX}/mount-options": self.parameters.get("mountOpts", ""),
            f"{PREFIX}/post-mount-xfs-opts": self.parameters.get("postMountXfsOpts", ""),
            f"{PREFIX}/remote-access-policy": self.parameters.get("allowRemoteVolumeAccess", "true"),
        }

    def fill(self, device: Device) -> None:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["mount", device.path, folder], check=True)
            try:
                for name, text in self.files.items():
                    Path(folder, name).write_text(text)
            finally:
                subprocess.run(["umount", folder], check=True)
        device.has_written()
