"""The loop devices that stand for attached volumes."""

import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

from model import GIB, SIZES, Server, Volume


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

    def detach(self, volume: Volume) -> None:
        if volume.id in self.held:
            descriptor, _, link = self.held.pop(volume.id)
            link.unlink(missing_ok=True)
            try:
                # Starting past the file's end leaves no sectors for whoever still has the device mounted.
                fcntl.ioctl(descriptor, self.SET_STATUS, self.status(SIZES.stop * GIB))
            finally:
                os.close(descriptor)

    def resize(self, volume: Volume) -> None:
        if volume.id in self.held:
            fcntl.ioctl(self.held[volume.id][0], self.SET_CAPACITY)

    def device(self, volume: Volume) -> str | None:
        return self.held[volume.id][1] if volume.id in self.held else None

    def close(self) -> None:
        for _, _, link in list(self.held.values()):
            link.unlink(missing_ok=True)
