"""One node's block device onto a volume's file, and who uses it.

The device is a partition of a loop device. The kernel keeps a loop device's read-only flag for its next user, whereas
a partition's flag goes with the partition, so even a stand-in that is killed spoils nothing for others.
"""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SECTOR = 512
# A file holds a page that lets the loop device slide back, a page with the partition table, and then the volume.
PAGE = 4096
DATA_OFFSET = 2 * PAGE

LOOP_CLR_FD, LOOP_SET_STATUS64, LOOP_GET_STATUS64, LOOP_SET_CAPACITY = 0x4C01, 0x4C04, 0x4C05, 0x4C07
LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LO_FLAGS_PARTSCAN = 0x4C0A, 0x4C82, 8
BLKROSET, BLKPG, BLKPG_ADD, BLKPG_RESIZE = 0x125D, 0x1269, 1, 3
LOOP_INFO = struct.Struct("=5Q4I176x")


def size_image(image: Path, size: int) -> None:
    """Makes or grows a file. Its partition table is for udev, which has the kernel read that again."""
    table = struct.pack("<446x4xB3xII48xH", 0x83, PAGE // SECTOR, min(size // SECTOR, 0xFFFFFFFF), 0xAA55)
    with opened(image, os.O_RDWR | os.O_CREAT) as file:
        os.ftruncate(file, DATA_OFFSET + size)
        os.pwrite(file, table, PAGE)


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)


def loop_info(offset: int) -> bytes:
    return LOOP_INFO.pack(0, 0, 0, offset, 0, 0, 0, 0, LO_FLAGS_PARTSCAN)


def set_partition(loop: int, operation: int, size: int) -> None:
    partition = ctypes.create_string_buffer(struct.pack("qqi132x", PAGE, size, 1))
    fcntl.ioctl(loop, BLKPG, struct.pack("iiiP", operation, 0, len(partition), ctypes.addressof(partition)))


class Device:
    """It is never held open, since only the last close makes the kernel forget what it has cached."""

    def __init__(self, image: Path) -> None:
        self.image, self.inode = image, image.stat().st_ino
        self.is_read_only = self.is_cut = False
        with opened(image, os.O_RDWR) as file, opened("/dev/loop-control", os.O_RDWR) as control:
            while not self.attach(file, fcntl.ioctl(control, LOOP_CTL_GET_FREE)):
                pass
        self.name = f"{Path(self.loop).name}p1"
        self.path = f"/dev/{self.name}"
        self.number = os.stat(self.path).st_rdev
        self.sectors_written = 0

    def attach(self, file: int, number: int) -> bool:
        self.loop = f"/dev/loop{number}"
        try:
            with opened(self.loop, os.O_RDWR) as loop:
                fcntl.ioctl(loop, LOOP_CONFIGURE, struct.pack("=II", file, 0) + loop_info(PAGE) + bytes(64))
                # It exists already if the kernel can read the table.
                with suppress(OSError):
                    set_partition(loop, BLKPG_ADD, self.size())
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENXIO):
                raise
            return False
        return True

    def size(self) -> int:
        return self.image.stat().st_size - DATA_OFFSET

    @contextmanager
    def own_loop(self) -> Iterator[int]:
        """Someone may have detached the device, and its number may be a stranger's by now."""
        with opened(self.loop) as loop:
            if LOOP_INFO.unpack(fcntl.ioctl(loop, LOOP_GET_STATUS64, bytes(LOOP_INFO.size)))[1] != self.inode:
                raise OSError(errno.ENXIO, f"{self.loop} is no longer the stand-in's")
            yield loop

    def set_read_only(self, wanted: bool) -> None:
        if wanted != self.is_read_only:
            with self.own_loop(), opened(self.path) as partition:
                fcntl.ioctl(partition, BLKROSET, struct.pack("i", wanted))
            self.is_read_only = wanted

    def set_cut(self, wanted: bool) -> None:
        """The read-only flag does not stop a mounted filesystem, but the end of the device does.

        A partition keeps at least one sector, so that one is moved to the unused space behind the partition table.
        The move waits for the writes that are under way.
        """
        if wanted == self.is_cut:
            return
        with self.own_loop() as loop:
            if wanted:
                set_partition(loop, BLKPG_RESIZE, SECTOR)
            fcntl.ioctl(loop, LOOP_SET_STATUS64, loop_info(SECTOR if wanted else PAGE))
        self.is_cut = wanted
        self.grow()

    def grow(self) -> None:
        if not self.is_cut:
            with self.own_loop() as loop:
                fcntl.ioctl(loop, LOOP_SET_CAPACITY)
                set_partition(loop, BLKPG_RESIZE, self.size())

    def is_claimed(self) -> bool:
        """Asking could make a mount that starts just then fail, so it is only for a device that is cut."""
        try:
            with opened(self.path, os.O_RDONLY | os.O_EXCL):
                return False
        except OSError as error:
            return error.errno == errno.EBUSY

    def has_written(self) -> bool:
        """Since the last call."""
        with suppress(OSError), opened(f"/sys/class/block/{self.name}/stat") as counters:
            before, self.sectors_written = self.sectors_written, int(os.read(counters, PAGE).split()[6])
            return self.sectors_written != before
        return False

    def remove(self) -> None:
        """A device that is in use goes when its last user does, and fails until then."""
        with suppress(OSError):
            self.set_cut(True)
        with suppress(OSError), self.own_loop() as loop:
            fcntl.ioctl(loop, LOOP_CLR_FD)


def mounted() -> set[str]:
    """The names of the devices that hold a mounted filesystem, in any namespace. LINSTOR makes only these kinds."""
    names: set[str] = set()
    for kind in "ext4", "xfs":
        with suppress(FileNotFoundError):
            names.update(os.listdir(f"/sys/fs/{kind}"))
    return names


def is_mounted_read_only(device: Device) -> bool:
    """Only ext4 tells this across namespaces."""
    with suppress(OSError):
        return Path(f"/proc/fs/ext4/{device.name}/options").read_text().startswith("ro\n")
    number = f"{os.major(device.number)}:{os.minor(device.number)}"
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    return any(fields[2] == number and fields[-1].split(",")[0] == "ro" for fields in mounts)


def open_for_writing() -> set[int]:
    """The numbers of the devices that a process has open for writing."""
    numbers = set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), os.scandir(f"/proc/{process}/fd") as links:
            for link in links:
                with suppress(OSError):
                    if os.readlink(link).startswith("/") and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        numbers.add(link.stat().st_rdev)
    return numbers
