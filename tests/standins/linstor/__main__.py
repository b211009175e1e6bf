"""A stateful stand-in for a LINSTOR cluster: the controller's REST API, and DRBD's rules on real block devices.

It prints its URL once it listens, serves until SIGTERM or SIGINT, and then frees its loop devices.

A volume is one sparse file. Each node that has the resource gets a device of its own onto that file. A node is primary
while it has its device mounted or open for writing. The device of a node that DRBD would not promote is read-only
(BLKROGET), and that of a node that is down, or is primary without quorum, fails all I/O. Use is noticed within 50 ms
(500 ms for a raw device) and before any request is served; two nodes that start within that time are both recorded.

The control endpoint takes and gives JSON, and needs no credentials:

  GET  /control/state         nodes, groups, resources, snapshots, remotes, stores, "held" requests, and
                              "two_writers": the resources, deleted ones too, that two nodes could write to at once
  GET  /control/requests      {"total", "by_route", "log"} of the API's requests; DELETE starts again from zero
  POST /control/settings      any of: drbd_seconds, satellite_seconds, clone_seconds, snapshot_seconds,
                              shipping_seconds, and release, from "1.29.0" on, for clones and shipping
  POST /control/nodes         {"name", "pools": {"pool_k8s": {"gib": 100, "kind": "LVM_THIN"}}, "props"}
  POST /control/nodes/N/down            the machine stops
  POST /control/nodes/N/satellite-down  only its satellite does; DRBD carries on
  POST /control/nodes/N/partition       only DRBD loses its peers, or at once those in {"from": [nodes]}
  POST /control/nodes/N/up              all is well again
                              The peers notice a loss after "drbd_seconds" and the controller after
                              "satellite_seconds", from the body or else from the settings.
  POST /control/nodes/N/demote          {"resource"}: as `drbdsetup secondary --force` there
  POST /control/nodes/N/properties      {"props"} for the node, or with "resource" for its replica
  POST /control/faults        adds a fault; DELETE removes all
  POST /control/release       lets the held requests go on
  POST /control/volumes       a volume as piraeusdatastore/linstor-csi left it: {"name", "release": "1.12.0", "nodes",
                              "size_kib", "filesystem": "ext4" or "", "files": {"name": "text"}, "parameters",
                              "attached": [nodes], "snapshots": [names], "exported": true for ReadWriteMany}. The
                              answer has the "volume_context" and "snapshot_ids" that the orchestrator would have stored.

A fault is {"match": a regular expression for all of a route such as "POST /v1/resource-definitions/{resource}/clone",
"times": 1 (-1 for ever), "skip": 0} and any of:

  "code": 998, "message": "..."   answers with this LINSTOR error and does nothing
  "status": 503                   answers with a proxy's HTML and does nothing
  "takes_effect": true            does the work before it gives either answer
  "lose_reply": true              does the work, then hangs up
  "hold": "before" or "after"     waits for /control/release before or after the work
  "spoil": true                   the clone, snapshot or transfer that the request starts fails, or its mkfs is killed

With LINSTOR_OPENAPI=FILE (docs/rest_v1_openapi.yaml of linstor-server; needs PyYAML), each request and answer is
checked against that file. Departures are in the state's "violations", and each exchange adds a line to the file that
LINSTOR_OPENAPI_REPORT names.
"""

import argparse
import os
import signal
import ssl
import threading
from pathlib import Path

import drbd
import satellite
from gateway import Credentials, Gateway
from model import Cluster, Node, Pool
from openapi import Checker
from server import Listener


def parse_node(text: str) -> Node:
    pairs = [(key, value) for key, _, value in (part.partition("=") for part in text.split(","))]
    given = dict(pairs)
    pools = [value for key, value in pairs if key == "pool"] or ["pool_k8s"]
    kind, gib = given.get("kind", "LVM_THIN"), int(given.get("gib", 100))
    props = {key: value for key, value in pairs if key not in ("name", "pool", "kind", "gib")}
    return Node.with_pools(given["name"], [Pool(name, kind, gib << 20) for name in pools if name], props)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="default: a free loopback port")
    parser.add_argument("--state", type=Path, required=True, metavar="DIR", help="where the volumes' files go")
    parser.add_argument(
        "--node",
        type=parse_node,
        action="append",
        default=[],
        metavar="name=NAME[,pool=pool_k8s]...[,kind=LVM_THIN][,gib=100][,Aux/KEY=VALUE]...",
        help="may be repeated; `pool=` gives a node without disks",
    )
    parser.add_argument("--tls", type=Path, metavar="PEM", help="certificate and key; a second line is the https URL")
    parser.add_argument("--client-ca", type=Path, metavar="PEM", help="https clients need a certificate from this CA")
    parser.add_argument("--basic", default="", metavar="USER:PASSWORD", help="the API asks for these")
    parser.add_argument("--bearer", default="", metavar="TOKEN", help="the API asks for this")
    return parser.parse_args()


def tls_context(identity: Path, client_ca: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity)
    if client_ca:
        context.load_verify_locations(client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def main() -> None:
    options = parse_options()
    options.state.mkdir(parents=True, exist_ok=True)
    cluster = Cluster(options.state.resolve())
    for node in options.node:
        cluster.nodes.add(node)
    specification = os.environ.get("LINSTOR_OPENAPI")
    checker = Checker(Path(specification), os.environ.get("LINSTOR_OPENAPI_REPORT")) if specification else None
    gateway = Gateway(cluster, Credentials(options.basic, options.bearer), checker)

    host, _, port = options.listen.rpartition(":")
    listeners = [Listener((host, int(port)), gateway, None)]
    if options.tls:
        listeners.append(Listener((host, 0), gateway, tls_context(options.tls, options.client_ca)))
    stop = threading.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: stop.set())
    for listener in listeners:
        threading.Thread(target=listener.serve_forever, args=[60], daemon=True).start()
        print(listener.url, flush=True)
    try:
        while not stop.wait(drbd.POLL_SECONDS):
            with cluster.lock:
                satellite.catch_up(cluster, thorough=False)
    finally:
        # The lock is kept, so that no request makes another device.
        cluster.lock.acquire()
        for definition in cluster.definitions:
            for replica in definition.replicas:
                satellite.remove_devices(replica)


main()
