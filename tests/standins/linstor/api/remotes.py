"""Remotes, the snapshots that are sent to them, and the store of keys and values."""

import time
from dataclasses import replace

import satellite
from codes import CREATED, DELETED, MODIFIED, Fail, Json, Refusal, Subject, entry
from model import DEFAULT_GROUP, Backup, Cluster, Definition, Remote, Snapshot

from .copies import take_snapshots, twin
from .routes import Call, route

BACKUPS = "/v1/remotes/{remoteName}/backups"
STORE = "/v1/key-value-store/{instance}"


@route("GET", "/v1/remotes")
def remotes(call: Call) -> Json:
    def listed(kind: str) -> list[Json]:
        return [{"remote_name": one.name} for one in call.cluster.remotes if one.kind == kind]

    return {"s3_remotes": listed("s3"), "linstor_remotes": listed("linstor")}


def add_remote(call: Call, kind: str, required: set[str]) -> list[Json]:
    if lacking := [name for name in required if not call.body.get(name)]:
        raise Refusal(Fail.INVALID_REQUEST, f"The remote lacks {lacking}.")
    call.cluster.remotes.add(Remote(call.body["remote_name"], kind, call.body))
    return [entry(CREATED, "The remote is created.")]


@route("POST", "/v1/remotes/s3")
def add_bucket(call: Call) -> list[Json]:
    return add_remote(call, "s3", {"endpoint", "bucket", "region", "access_key", "secret_key"})


@route("POST", "/v1/remotes/linstor")
def add_cluster(call: Call) -> list[Json]:
    return add_remote(call, "linstor", {"url"})


def remote_of(call: Call, kind: str) -> Remote:
    remote = call.cluster.remotes[call.names["remoteName"]]
    if remote.kind != kind:
        raise Refusal(Fail.INVALID_REMOTE_NAME, f"The remote {remote.name} is not of the type {kind}.")
    return remote


def start_transfer(call: Call, snapshot: Snapshot, remote: Remote, is_upload: bool) -> None:
    """Before 1.33 the state is in flags, and since then in properties."""
    key = "BackupTargetRemote" if is_upload else "BackupSrcRemote"
    if call.cluster.settings.is_before(1, 33):
        snapshot.flags += ["BACKUP", "SHIPPING"]
        snapshot.props[f"BackupShipping/{key}"] = remote.name
    else:
        namespace = f"BackupShipping/Source/{remote.name}" if is_upload else "BackupShipping/Target"
        snapshot.props |= {f"{namespace}/{key}": remote.name, f"{namespace}/ShippingStatus": "Shipping"}
    snapshot.transfer = time.monotonic(), call.is_spoiled


def send(call: Call, remote: Remote, definition: Definition, name: str) -> Snapshot:
    take_snapshots(replace(call, is_spoiled=False), [(definition, {"name": name})])
    start_transfer(call, definition.snapshots[name], remote, is_upload=True)
    return definition.snapshots[name]


def duplicate(cluster: Cluster, source: Snapshot) -> Snapshot:
    copy = Snapshot(source.name, dict(source.pools), dict(source.definition_props), list(map(twin, source.volumes)), {})
    for volume in source.volumes:
        satellite.copy(cluster.snapshot_image(source, volume.number), cluster.snapshot_image(copy, volume.number))
    return copy


@route("POST", BACKUPS, Subject.SNAPSHOT, 201)
def back_up(call: Call) -> list[Json]:
    """An increment needs the snapshot of the volume's last backup to be in the cluster still."""
    remote, definition = remote_of(call, "s3"), call.cluster.definitions[call.body["rsc_name"]]
    last = next((one for one in reversed(remote.backups) if one.resource == definition.name and one.is_whole), None)
    base = last if call.body.get("incremental") and last and definition.snapshots.get(last.data.name) else None
    snapshot = send(call, remote, definition, call.body["snap_name"])
    backup_id = f"{definition.name}_back_{time.strftime('%Y%m%d_%H%M%S')}^{snapshot.name}"
    remote.backups.append(Backup(backup_id, definition.name, snapshot, duplicate(call.cluster, snapshot), base))
    return [entry(CREATED, "Shipping is in progress.")]


@route("POST", f"{BACKUPS}/ship", Subject.SNAPSHOT, 201)
def ship(call: Call) -> list[Json]:
    name = f"back_{time.strftime('%Y%m%d')}_{next(call.cluster.serials):06}"
    send(call, remote_of(call, "linstor"), call.cluster.definitions[call.body["src_rsc_name"]], name)
    return [entry(CREATED, "Shipping is in progress.") | {"obj_refs": {"Snapshot": name}}]


def view(one: Backup) -> Json:
    return {
        "id": one.id,
        "origin_rsc": one.resource,
        "origin_snap": one.data.name,
        "start_timestamp": int(one.data.created * 1000),
        "vlms": [{"vlm_nr": volume.number} for volume in one.data.volumes],
        "success": one.is_whole,
        "restorable": one.is_whole,
        "based_on_id": f"{one.base.id}.meta" if one.base else None,
    }


@route("GET", BACKUPS)
def backups(call: Call) -> Json:
    """The resource's name is only a prefix of the keys in the bucket."""
    prefix = call.query.get("rsc_name", [""])[0]
    found = [one for one in remote_of(call, "s3").backups if one.id.startswith(prefix)]
    return {"linstor": {one.id: view(one) for one in found if call.wants("snap_name", one.data.name)}}


def backup_of(call: Call, backup_id: str) -> Backup:
    for backup in remote_of(call, "s3").backups:
        if backup.id == backup_id and backup.is_whole:
            return backup
    raise Refusal(Fail.NO_BACKUP, f"Could not find the backup {backup_id}.")


@route("POST", f"{BACKUPS}/info")
def info(call: Call) -> Json:
    backup = backup_of(call, call.body["last_backup"])
    pool = next(iter(backup.data.pools.values()))
    sizes = {"dl_size_kib": 0, "alloc_size_kib": 0}
    pools = [{"name": pool.name, "target_name": pool.name, "provider_kind": pool.kind, "vlms": []}]
    return {"rsc": backup.resource, "full": backup.id, "latest": backup.id, "storpools": pools} | sizes


@route("POST", f"{BACKUPS}/restore", Subject.SNAPSHOT, 201)
def download(call: Call) -> list[Json]:
    """Each backup of the chain becomes a snapshot, which is flagged as successful before it has its data."""
    cluster, name = call.cluster, call.body["target_rsc_name"]
    if not call.body.get("download_only"):
        raise Refusal(Fail.UNKNOWN, "The stand-in only downloads.")
    backup: Backup | None = backup_of(call, call.body["last_backup"])
    node, old = cluster.nodes[call.body["node_name"]], next(iter(backup.data.pools.values())).name
    pool = node.pools[call.body.get("stor_pool_map", {}).get(old, old)]
    holder = cluster.definitions.get(name) or cluster.define(name, cluster.groups[DEFAULT_GROUP], {}, [])
    while backup and not holder.snapshots.get(backup.data.name):
        snapshot = holder.snapshots.add(duplicate(cluster, backup.data))
        snapshot.pools, snapshot.flags = {node: pool}, ["SUCCESSFUL"]
        start_transfer(call, snapshot, remote_of(call, "s3"), is_upload=False)
        backup = backup.base
    return [entry(CREATED, "The download is in progress.")]


@route("DELETE", BACKUPS, Subject.SNAPSHOT)
def delete(call: Call) -> list[Json]:
    remote, backup = remote_of(call, "s3"), backup_of(call, call.query["id"][0])
    if any(other.base is backup for other in remote.backups):
        raise Refusal(Fail.DEPENDENT_BACKUP, f"{backup.id} is the base of another backup.")
    remote.backups.remove(backup)
    return [entry(DELETED, f"{backup.id} is deleted.")]


@route("GET", STORE)
def store(call: Call) -> list[Json]:
    if not (props := call.cluster.stores.get(call.names["instance"])):
        raise Refusal(Fail.NO_STORE, "Could not find the key value store instance.")
    return [{"name": call.names["instance"], "props": props}]


@route("PUT", STORE)
def modify_store(call: Call) -> list[Json]:
    props = call.cluster.stores.setdefault(call.names["instance"], {})
    props.update(call.body.get("override_props") or {})
    for key in call.body.get("delete_props") or []:
        props.pop(key, None)
    return [entry(MODIFIED, "The store is modified.")]
