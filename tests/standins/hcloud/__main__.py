"""A stateful stand-in for the Hetzner Cloud API and metadata service, whose volumes are real block devices.

It prints its URL once it listens, and serves until SIGTERM or SIGINT:

  URL/v1                                 the API (HCLOUD_ENDPOINT)
  URL/servers/ID/hetzner/v1/metadata     one server's metadata (STOWAGE_HCLOUD_METADATA_URL)
  URL/hetzner/v1/metadata                that of the server with the caller's address, or of the only server

A volume is the sparse file STATE/ID.img. Attaching it makes a loop device, and a link to that at
ROOT/dev/disk/by-id/scsi-0HC_Volume_ID, where ROOT is the server's. After a detach, I/O to the device fails.
As at Hetzner, an action locks its volume and its server.

The control endpoint takes and gives JSON, and needs no token:

  GET    /control/state        volumes (with "image" and "device"), servers and actions
  GET    /control/requests     {"total", "by_route", "log"} of the API's requests; DELETE starts again from zero
  POST   /control/settings     any of: action_seconds, rate_limit, remaining, refill_per_second, token, read_only,
                               volume_quota
  POST   /control/faults       adds a fault; DELETE removes all
  POST   /control/finish       ends the running actions now
  POST   /control/servers      {"id", "name", "location", "root", "address"}
  POST   /control/servers/ID   {"status": "off"}, or another of Hetzner's. Its volumes stay attached
  DELETE /control/servers/ID   destroys a server, which frees its volumes
  POST   /control/volumes      a volume as hetznercloud/csi-driver left it: {"name", "release": "1.6.0", "size",
                               "location", "server", "filesystem": "ext4", "files": {"name": "text"}}. The answer has
                               the "topology" and "publish_context" that the orchestrator would have stored.

A fault is {"match": a regular expression for all of a route such as "POST /volumes/{id}/actions/attach" or
"GET /metadata/instance-id", "times": 1 (-1 for ever), "skip": 0} and any of:

  "status": 503, "code": "unavailable"   answers so and does nothing; without a code the body is a proxy's HTML
  "message": "..."                       that answer's message
  "takes_effect": true                   does the work before it gives that answer
  "lose_reply": true                     does the work, then hangs up
  "delay": 2.5                           does the work, then waits before it answers
  "action_seconds": 60                   the action takes this long
  "action_error": "action_failed"        the action fails with this code
  "device_delay": 3                      the device appears this long after the action has succeeded
"""

import argparse
import signal
import sys
from pathlib import Path

from gateway import Gateway
from model import Server, Settings
from project import Project
from server import Handler, Listener


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="default: a free loopback port")
    parser.add_argument("--state", type=Path, required=True, metavar="DIR", help="where the volumes' files go")
    parser.add_argument("--token", default="t" * 64, help="default: the letter t, 64 times")
    parser.add_argument(
        "--server",
        type=Server.parse,
        action="append",
        default=[],
        metavar="id=N[,name=NAME][,location=fsn1][,root=DIR][,address=IP]",
        help="may be repeated; the default root is STATE/servers/N",
    )
    parser.add_argument("--action-seconds", type=float, default=0.2, help="an action's length; default: 0.2")
    options = parser.parse_args()

    options.state.mkdir(parents=True, exist_ok=True)
    project = Project(options.state.resolve(), Settings(options.token, options.action_seconds))
    for server in options.server:
        project.add_server(server)
    host, _, port = options.listen.rpartition(":")
    listener = Listener((host, int(port)), Handler)
    listener.gateway = Gateway(project)
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: sys.exit(0))
    print(f"http://{host}:{listener.server_address[1]}", flush=True)
    try:
        listener.serve_forever()
    finally:
        project.disks.close()


if __name__ == "__main__":
    main()
