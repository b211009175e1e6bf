"""Volumes as hetznercloud/csi-driver left them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from model import Fault, Json, require
from project import Project


def seed(project: Project, wish: Json) -> Json:
    release = tuple(int(part) for part in wish.get("release", "2.22.1").split("."))
    server = project.find("server", wish["server"]) if wish.get("server") else None
    labels = {"managed-by": "csi-driver"} if release >= (2, 14) else {}
    usual = {"size": 10, "location": server.location if server else "fsn1", "labels": labels}
    volume = project.add_volume(usual | wish)
    volume.status = "available"
    past = ["create_volume"] + ["attach_volume", "detach_volume"] * bool(wish.get("filesystem"))
    for command in past + ["attach_volume"] * bool(server):
        project.start(command, Fault(action_seconds=0), volume, None, lambda: None)
    if wish.get("filesystem"):
        make_filesystem(volume.image, wish["filesystem"], wish.get("files", {}))
    if server:
        project.disks.attach(server, volume)
        volume.server = server.id
    key = "topology.kubernetes.io/region" if release == (2, 0, 0) else "csi.hetzner.cloud/location"
    context = {"devicePath": volume.linux_device} if release >= (2,) else {}
    return project.reveal(volume) | {"topology": {key: volume.location}, "publish_context": context}


def make_filesystem(image: Path, filesystem: str, files: dict[str, str]) -> None:
    require(filesystem == "ext4" or (filesystem == "xfs" and not files), "filesystem")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, text in files.items():
            Path(folder, name).write_text(text)
        options = ["-F", "-m0", "-d", folder] if filesystem == "ext4" else []
        subprocess.run([f"mkfs.{filesystem}", "-q", *options, image], check=True, stdout=sys.stderr)
