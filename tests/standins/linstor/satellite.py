"""What the satellites do on the controller's word: make, format, grow, copy and remove devices."""

import itertools
import os
import shlex
import subprocess
import time
from pathlib import Path

import devices
import drbd
from codes import Json, Mishap, Warn, warning
from devices import Device
from model import Cluster, Definition, Node, Pool, Replica, Volume

MKFS_FLAGS = {"ext4": ["-F", "-E", "nodiscard"], "xfs": ["-f", "-K"]}
XFS_IN_PROGRESS_OFFSET = 126


def device_bytes(volume: Volume) -> int:
    return -(-volume.size_kib // 4) * 4096


def enrol(definition: Definition, node: Node, pool: Pool) -> Replica:
    """Only notes the replica; `deploy` gives it its devices."""
    taken = {replica.node_id for replica in definition.replicas}
    node_id = next(number for number in itertools.count() if number not in taken)
    definition.layers = definition.stack
    return definition.replicas.add(Replica(node.name, node, pool, node_id, {"StorPoolName": pool.name}))


def deploy(cluster: Cluster, definition: Definition, kill_mkfs: bool = False) -> list[Json]:
    """Makes the missing devices. Only a new disk is formatted, and only once, whatever comes of it."""
    blank = []
    for replica in sorted(definition.members, key=lambda replica: replica.is_diskless):
        for number, volume in definition.volumes.items():
            if number in replica.devices or not replica.node.satellite.works:
                continue
            image = cluster.image(definition, replica, number)
            is_new = not image.exists()
            if is_new and replica.is_diskless:
                continue
            if is_new:
                devices.size_image(image, device_bytes(volume))
            replica.devices[number] = Device(image)
            if is_new:
                blank.append((volume, replica.devices[number]))
    for volume, device in blank:
        make_filesystem(definition, volume, device, kill_mkfs)
    return unreachable(definition)


def unreachable(definition: Definition) -> list[Json]:
    lost = (replica.name for replica in definition.replicas if not replica.node.satellite.works)
    return [warning(Warn.NOT_CONNECTED, f"No active connection to satellite '{name}'") for name in lost]


def make_filesystem(definition: Definition, volume: Volume, device: Device, is_killed: bool) -> None:
    group = definition.group
    props = group.props | definition.props | group.volumes.get(volume.number, {}) | volume.props
    if not (kind := props.get("FileSystem/Type")):
        return
    volume.has_filesystem = True
    command = [f"mkfs.{kind}", "-q", *shlex.split(props.get("FileSystem/MkfsParams", "")), *MKFS_FLAGS[kind]]
    result = subprocess.run([*command, device.path], capture_output=True, text=True, check=False)
    if is_killed:
        # Each writes this last: mkfs.ext4 its first superblock, and mkfs.xfs the end of "in progress".
        data, offset = (bytes(1024), 1024) if kind == "ext4" else (b"\1", XFS_IN_PROGRESS_OFFSET)
        with devices.opened(device.path, os.O_WRONLY | os.O_SYNC) as file:
            os.pwrite(file, data, offset)
    device.has_written()
    if is_killed or result.returncode:
        raise Mishap(f"Failed to mkfs {device.path}: {result.stderr.strip() or 'it was killed'}")


def copy(source: Path, target: Path) -> None:
    """As with a real snapshot, what a node has not yet written to its device is not in the copy."""
    subprocess.run(["cp", "--sparse=always", "--reflink=auto", source, target], check=True)


def remove_devices(replica: Replica) -> None:
    while replica.devices:
        replica.devices.popitem()[1].remove()


def remove_volume(cluster: Cluster, definition: Definition, number: int) -> None:
    for replica in definition.replicas:
        if device := replica.devices.pop(number, None):
            device.remove()
        cluster.image(definition, replica, number).unlink(missing_ok=True)
    del definition.volumes[number]


def withdraw(cluster: Cluster, definition: Definition, replica: Replica) -> None:
    """The data goes with the last disk."""
    remove_devices(replica)
    definition.replicas.remove(replica)
    for term in definition.history:
        if term.node == replica.name and term.end is None:
            term.end = time.time()
    if not definition.has_drbd or all(other.is_diskless for other in definition.replicas):
        for number in definition.volumes:
            cluster.image(definition, replica, number).unlink(missing_ok=True)


def grow(cluster: Cluster, definition: Definition, volume: Volume) -> None:
    for replica in definition.replicas:
        if device := replica.devices.get(volume.number):
            devices.size_image(cluster.image(definition, replica, volume.number), device_bytes(volume))
            device.grow()
    volume.is_resizing = False


def catch_up(cluster: Cluster, thorough: bool = True) -> None:
    """Does the work that waited for time to pass, for a satellite to return, or for a device to be let go."""
    drbd.follow_use(cluster, thorough)
    for definition in cluster.definitions:
        for replica in definition.replicas:
            if replica.is_deleting and replica.node.satellite.works and not replica.is_primary:
                withdraw(cluster, definition, replica)
        for volume in definition.volumes.values():
            if volume.is_resizing and not unreachable(definition):
                grow(cluster, definition, volume)
        for snapshot in definition.snapshots:
            if snapshot.transfer and time.monotonic() >= snapshot.transfer[0] + cluster.settings.shipping_seconds:
                snapshot.end_transfer(has_failed=snapshot.transfer[1])
        if definition.cloning and time.monotonic() >= definition.cloning[0]:
            definition.flags ^= {"FAILED"} if definition.cloning[1] else {"CLONING"}
            definition.cloning = None
        if "DELETE" in definition.flags and not definition.replicas:
            cluster.definitions.remove(definition)
