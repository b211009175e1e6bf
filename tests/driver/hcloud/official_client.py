"""Drives the stand-in with Hetzner's own client. usage: official_client.py URL FIRST_SERVERS_DISK_FOLDER"""

import os
import sys
import time
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import requests
from hcloud import APIException, Client
from hcloud.actions import ActionFailedException
from hcloud.locations import Location
from hcloud.servers import Server
from hcloud.volumes import BoundVolume

URL, DISKS, TOKEN = sys.argv[1], Path(sys.argv[2]), os.environ["HCLOUD_TOKEN"]
FIRST, SECOND, FAR = Server(id=41), Server(id=42), Server(id=43)
FSN1 = Location(name="fsn1")
GIB = 1 << 30
client = Client(TOKEN, api_endpoint=f"{URL}/v1", poll_interval=0.02, poll_max_retries=3000)


def control(path: str, **body: object) -> None:
    requests.post(f"{URL}/control/{path}", json=body, timeout=60).raise_for_status()


def create(name: str) -> BoundVolume:
    created = client.volumes.create(size=10, name=name, location=FSN1)
    created.action.wait_until_finished()
    return created.volume


def size_of(device: Path) -> int:
    with open(device, "rb") as file:
        return file.seek(0, os.SEEK_END)


class Fidelity(unittest.TestCase):
    def setUp(self) -> None:
        control("settings", action_seconds=0.01, remaining=3600)

    @contextmanager
    def refused(self, code: str) -> Iterator[None]:
        with self.assertRaises(APIException) as caught:
            yield
        self.assertEqual(caught.exception.code, code)

    def test_a_volume_lives_its_whole_life(self) -> None:
        created = client.volumes.create(size=10, name="life", location=FSN1, labels={"a.example/team": "db"})
        self.assertEqual((created.volume.status, created.action.status), ("creating", "running"))
        created.action.wait_until_finished()
        self.assertLessEqual(created.action.started, created.action.finished)
        volume = client.volumes.get_by_name("life")
        self.assertEqual((volume.status, volume.size, volume.location.name), ("available", 10, "fsn1"))
        self.assertEqual([one.id for one in client.volumes.get_all(label_selector="a.example/team=db")], [volume.id])

        volume.attach(FIRST).wait_until_finished()
        link = DISKS / Path(volume.linux_device).relative_to("/dev/disk")
        self.assertEqual(client.volumes.get_by_id(volume.id).server.name, "server-41")
        self.assertIn(volume.id, [one.id for one in client.servers.get_by_name("server-41").volumes])
        self.assertEqual(size_of(link), 10 * GIB)
        volume.resize(12).wait_until_finished()
        self.assertEqual(size_of(link), 12 * GIB)
        volume.detach().wait_until_finished()
        self.assertFalse(link.is_symlink())
        commands = [action.command for action in volume.get_actions(status=["success"])]
        self.assertEqual(commands, ["create_volume", "attach_volume", "resize_volume", "detach_volume"])
        self.assertTrue(volume.delete())
        with self.refused("not_found"):
            client.volumes.get_by_id(volume.id)

    def test_lists_come_in_pages(self) -> None:
        made = {create(f"paged-{number}").id for number in range(60)}
        page = client.volumes.get_list()
        self.assertEqual((len(page.volumes), page.meta.pagination.next_page), (25, 2))
        self.assertEqual(len(client.volumes.get_list(per_page=100).volumes), 50)
        self.assertLessEqual(made, {volume.id for volume in client.volumes.get_all()})

    def test_bad_requests_get_hetzners_codes(self) -> None:
        volume = create("strict")
        with self.refused("uniqueness_error"):
            create("strict")
        with self.refused("invalid_input"):
            client.volumes.create(size=9, name="small", location=FSN1)
        with self.refused("invalid_input"):
            client.volumes.create(size=10, name="labelled", location=FSN1, labels={"a": "-b"})
        with self.refused("invalid_input"):
            volume.resize(10)
        with self.refused("invalid_input"):
            volume.attach(FAR)
        volume.change_protection(delete=True).wait_until_finished()
        with self.refused("protected"):
            volume.delete()
        volume.attach(FIRST).wait_until_finished()
        with self.refused("volume_already_attached"):
            volume.attach(SECOND)
        with self.refused("unauthorized"):
            Client("wrong", api_endpoint=f"{URL}/v1").volumes.get_all()

    def test_an_action_locks_its_volume_and_its_server(self) -> None:
        one, other = create("one"), create("other")
        control("settings", action_seconds=600)
        action = one.attach(FIRST)
        self.assertTrue(client.servers.get_by_id(FIRST.id).locked)
        with self.refused("locked"):
            one.resize(11)
        with self.refused("locked"):
            other.attach(FIRST)
        control("finish")
        action.wait_until_finished()

    def test_a_server_takes_sixteen_volumes(self) -> None:
        for number in range(16):
            create(f"full-{number}").attach(SECOND).wait_until_finished()
        last = create("one-too-many")
        with self.assertRaises(APIException):
            last.attach(SECOND)

    def test_a_failed_action_raises(self) -> None:
        volume = create("unlucky")
        control("faults", match="POST .*/attach", action_error="action_failed")
        with self.assertRaises(ActionFailedException):
            volume.attach(FIRST).wait_until_finished()

    def test_the_client_retries_its_way_past_a_gateway_error_and_the_rate_limit(self) -> None:
        control("faults", match="GET /servers/{id}", status=502)
        control("settings", remaining=0)
        self.assertEqual(client.servers.get_by_id(FAR.id).location.name, "hel1")
        statuses = [one["status"] for one in requests.get(f"{URL}/control/requests", timeout=60).json()["log"]]
        self.assertEqual(statuses[-2:], [502, 200])
        headers = requests.get(f"{URL}/v1/servers", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60).headers
        self.assertEqual(headers["RateLimit-Limit"], "3600")
        self.assertLess(int(headers["RateLimit-Remaining"]), 600)
        self.assertGreater(int(headers["RateLimit-Reset"]), time.time() + 3000)

    def test_metadata_goes_by_the_callers_address(self) -> None:
        connection = HTTPConnection(urlsplit(URL).netloc, source_address=(f"127.0.0.{FAR.id}", 0))
        for item, expected in ("instance-id", b"43"), ("availability-zone", b"hel1-dc14"):
            connection.request("GET", f"/hetzner/v1/metadata/{item}")
            self.assertEqual(connection.getresponse().read(), expected)
        connection.close()


unittest.main(argv=sys.argv[:1])
