"""Takes a volume through its life with LINBIT's own client, which parses each answer. The argument is the URL."""

import subprocess
import sys
from typing import Any

import linstor
from linstor import sharedconsts as codes

MIB = 1024


def succeeds(replies: list[linstor.ApiCallResponse]) -> None:
    assert replies and all(reply.is_success() for reply in replies), replies


def fails(replies: list[linstor.ApiCallResponse], code: int) -> None:
    assert any(reply.is_error(code) for reply in replies), replies


def replicas(client: linstor.Linstor, name: str) -> dict[str, Any]:
    return {one.node_name: one for one in client.resource_list_raise(filter_by_resources=[name]).resources}


def filesystem_on(client: linstor.Linstor, name: str, node: str) -> str:
    device = replicas(client, name)[node].volumes[0].device_path
    return subprocess.check_output(["blkid", "--probe", "-o", "value", "-s", "TYPE", device], text=True).strip()


def survey(client: linstor.Linstor) -> None:
    assert client.controller_version().rest_api_version == "1.28.0"
    succeeds(client.controller_set_prop("Aux/site", "test"))
    assert client.controller_props()[0].properties["Aux/site"] == "test"
    nodes = client.node_list_raise(filter_by_props=["Aux/zone=a"]).nodes
    assert [(node.name, node.connection_status) for node in nodes] == [("n1", "ONLINE"), ("n2", "ONLINE")]
    pools = client.storage_pool_list_raise(filter_by_stor_pools=["POOL_K8S"]).storage_pools
    assert [(pool.is_thin(), pool.free_space.free_capacity) for pool in pools] == [(True, 10 << 20)] * 3


def create(client: linstor.Linstor) -> None:
    succeeds(client.resource_group_create("group", place_count=2, storage_pool=["pool_k8s"]))
    fails(client.resource_group_create("GROUP"), codes.FAIL_EXISTS_RSC_GRP)
    succeeds(client.volume_group_create("group"))
    succeeds(client.volume_group_modify("group", 0, {"FileSystem/Type": "ext4"}))
    assert client.resource_group_list_raise(["group"]).resource_groups[0].select_filter.place_count == 2
    assert len(client.resource_group_query_size_info("group").space_info.next_spawn_result) == 2

    succeeds(client.resource_dfn_create("data", resource_group="group"))
    fails(client.resource_dfn_create("Data"), codes.FAIL_EXISTS_RSC_DFN)
    fails(client.resource_dfn_create("1st"), codes.FAIL_INVLD_RSC_NAME)
    fails(client.resource_dfn_modify("data", {"Nonsense": "1"}), codes.FAIL_INVLD_PROP)
    succeeds(client.volume_dfn_create("data", 32 * MIB, volume_nr=0))
    fails(client.volume_dfn_create("data", 32 * MIB, volume_nr=0), codes.FAIL_EXISTS_VLM_DFN)
    fails(client.resource_auto_place("data", 4), codes.FAIL_NOT_ENOUGH_NODES)
    succeeds(client.resource_auto_place("data", 2))
    fails(client.resource_group_delete("group"), codes.FAIL_EXISTS_RSC_DFN)

    definition = client.resource_dfn_list_raise(filter_by_resource_definitions=["DATA"]).resource_definitions[0]
    assert definition.properties["DrbdOptions/Resource/quorum"] == "majority"
    assert codes.FLAG_TIE_BREAKER in replicas(client, "data")["bare"].flags
    assert filesystem_on(client, "data", "n2") == "ext4"


def use(client: linstor.Linstor) -> None:
    succeeds(client.resource_make_available("n3", "data"))
    assert list(replicas(client, "data")) == ["n1", "n2", "n3"]
    with_client = replicas(client, "data")["n3"]
    assert with_client.volumes[0].storage_pool_driver_name == "DISKLESS"
    assert all(link.connected for link in with_client.layer_data.drbd_resource.connections.values())
    succeeds(client.resource_delete("n3", "data", keep_tiebreaker=True))
    assert codes.FLAG_TIE_BREAKER in replicas(client, "data")["n3"].flags

    succeeds(client.resource_toggle_disk("n3", "data", storage_pool="pool_k8s"))
    states = client.resource_list_raise(filter_by_resources=["data"]).resource_states
    assert [(state.in_use, state.volume_states[0].disk_state) for state in states] == [(False, "UpToDate")] * 3
    succeeds(client.volume_dfn_modify("data", 0, size=48 * MIB))
    fails(client.volume_dfn_modify("data", 0, size=16 * MIB), codes.FAIL_INVLD_VLM_SIZE)
    assert replicas(client, "data")["n3"].volumes[0].usable_size == 48 * MIB


def copy(client: linstor.Linstor) -> None:
    succeeds(client.snapshot_create([], "data", "first"))
    fails(client.snapshot_create_multi([], ["data"], "FIRST"), codes.FAIL_EXISTS_SNAPSHOT_DFN)
    (snapshot,) = client.snapshot_dfn_list_raise().snapshots
    assert (snapshot.flags, snapshot.nodes) == ([codes.FLAG_SUCCESSFUL], ["n1", "n2", "n3"])

    succeeds(client.resource_dfn_create("restored"))
    succeeds(client.snapshot_volume_definition_restore("data", "first", "restored"))
    succeeds(client.snapshot_resource_restore(["n2"], "data", "first", "restored"))
    fails(client.snapshot_resource_restore(["n2"], "data", "first", "restored"), codes.FAIL_EXISTS_RSC)
    assert filesystem_on(client, "restored", "n2") == "ext4"

    assert client.resource_dfn_clone("data", "cloned").clone_name == "cloned"
    assert client.resource_dfn_clone_wait_complete("data", "cloned", wait_interval=0.05, timeout=30)
    assert filesystem_on(client, "cloned", "n1") == "ext4"


def delete(client: linstor.Linstor) -> None:
    fails(client.resource_dfn_delete("data"), codes.FAIL_EXISTS_SNAPSHOT_DFN)
    succeeds(client.snapshot_delete("data", "first"))
    for name in "data", "restored", "cloned":
        succeeds(client.resource_dfn_delete(name))
    assert client.resource_dfn_delete("data")[0].is_warning()
    succeeds(client.resource_group_delete("group"))


with linstor.Linstor(sys.argv[1], keep_alive=True) as connection:
    for step in survey, create, use, copy, delete:
        step(connection)
        print(step.__name__, "passed")
