"""DRBD's rules: who is connected, who has quorum, and who may write."""

import time
from dataclasses import dataclass

import devices
from model import QUORUM, Cluster, Definition, Replica, Term

POLL_SECONDS = 0.05
SCAN_SECONDS = 0.5


@dataclass
class Drbd:
    """One resource, on all its nodes."""

    cluster: Cluster
    definition: Definition

    def is_linked(self, replica: Replica) -> bool:
        """Whether the peers count on this node. They refuse one that comes back as a second primary."""
        return replica.node.replication.seems_to_work and not replica.is_superseded and not replica.is_deleting

    def side_of(self, replica: Replica) -> list[Replica]:
        """The node and those that it believes it is connected to."""
        if not (self.definition.has_drbd and self.is_linked(replica)):
            return [replica]
        peers = (peer for peer in self.definition.members if self.is_linked(peer))
        return [one for one in peers if one.name not in replica.node.cut_from and replica.name not in one.node.cut_from]

    def reach_of(self, replica: Replica) -> list[Replica]:
        """A promotion needs the consent of these, since peers pass the request on."""
        found = [replica]
        for known in found:
            found.extend(peer for peer in self.side_of(known) if peer not in found)
        return found

    def has_quorum(self, replica: Replica) -> bool:
        """After calc_quorum in DRBD 9's drbd_state.c. No node leaves in good order here, so all remain voters."""
        own, shared = replica.props, self.definition.group.props | self.definition.props
        rule = (self.cluster.props | replica.node.props | shared | own).get(QUORUM, "").lower()
        if rule in ("", "off") or not self.definition.has_drbd:
            return True
        side, voters = self.side_of(replica), len(self.definition.diskful)
        disks = [peer for peer in side if not peer.is_diskless]
        if replica.is_diskless and any(self.has_quorum(peer) for peer in disks):
            return True
        needed = voters // 2 + 1 if rule == "majority" else voters if rule == "all" else int(rule)
        is_tie = voters > 0 and voters % 2 == 0 and len(disks) == needed - 1
        has_most_diskless = 2 * (len(side) - len(disks)) > len(self.definition.members) - voters
        return len(disks) >= needed or (is_tie and has_most_diskless and replica.had_quorum)

    def has_data(self, replica: Replica) -> bool:
        return self.has_quorum(replica) and any(not peer.is_diskless for peer in self.side_of(replica))

    def serves(self, replica: Replica) -> bool:
        return self.has_data(replica) and not replica.is_failing

    def can_do_io(self, replica: Replica) -> bool:
        # A write waits for every peer that still seems connected, so none completes before the loss is noticed.
        link = replica.node.replication
        is_waiting = not link.works and link.seems_to_work and len(self.side_of(replica)) > 1
        return replica.node.is_running and not is_waiting and self.serves(replica)

    def allows_two_primaries(self) -> bool:
        return self.cluster.setting(self.definition, "DrbdOptions/Net/allow-two-primaries") == "yes"

    def may_write(self, replica: Replica) -> bool:
        rivals = sum(peer.is_primary for peer in self.reach_of(replica) if peer is not replica)
        return self.can_do_io(replica) and (replica.is_primary or rivals <= self.allows_two_primaries())

    def may_promote(self, replica: Replica) -> bool:
        return self.serves(replica) and not any(peer.is_primary for peer in self.side_of(replica))

    def promotion_score(self, replica: Replica) -> int:
        if not self.serves(replica):
            return 0
        disks = sum(not peer.is_diskless for peer in self.side_of(replica))
        return disks + (0 if replica.is_diskless else 10100)

    def disk_state(self, replica: Replica) -> str:
        if replica.is_diskless:
            return "Diskless"
        return "UpToDate" if self.has_quorum(replica) or replica.is_primary else "Outdated"

    def follow_use(self, mounted: set[str]) -> None:
        """Promotes and demotes as auto-promote would have, then makes each device behave as its node's would."""
        replicas, wrote = list(self.definition.replicas), set()
        for replica in replicas:
            replica.had_quorum = self.has_quorum(replica)
            own = replica.devices.values()
            if any([device.has_written() and not device.is_cut for device in own]):
                wrote.add(replica)
            # An unmount still writes after it has left sysfs, and a device that is cut must stay so until then.
            mounts = [device for device in own if device.name in mounted or (device.is_cut and device.is_claimed())]
            if replica.is_failing:
                replica.is_primary, replica.is_failing = False, bool(mounts) or replica.is_open
            elif replica.is_primary and not replica.node.is_running:
                # Its peers take it for the primary until they notice, whatever became of its mounts.
                replica.is_primary = bool(mounts) or replica.is_open or replica.node.replication.seems_to_work
            elif replica.is_primary:
                replica.is_primary = bool(mounts) or replica.is_open
            elif not any(device.is_read_only for device in own):
                replica.is_primary = replica.is_open or not all(map(devices.is_mounted_read_only, mounts))
            replica.is_superseded &= replica.is_primary
        self.record(wrote)
        for replica in replicas:
            for device in replica.devices.values():
                device.set_read_only(not self.may_write(replica))
                is_held = replica.is_primary or replica.is_failing or not replica.node.is_running
                device.set_cut(is_held and not self.can_do_io(replica))

    def record(self, wrote: set[Replica]) -> None:
        now, history = time.time(), self.definition.history
        running = {term.node: term for term in history if term.end is None}
        writers = [replica for replica in self.definition.replicas if replica.is_primary and self.can_do_io(replica)]
        names = {replica.name for replica in writers}
        for name, term in running.items():
            if name not in names:
                term.end = now
        # These came and went between two looks.
        brief = [replica for replica in wrote if replica.name not in names and replica.name not in running]
        for name in [replica.name for replica in brief] + sorted(names - running.keys()):
            # The writes of a mount before it shows, and of an unmount after it is gone, are no terms of their own.
            last = history[-1] if history and history[-1].node == name else None
            if last and (name not in names or last.end == last.start):
                last.end = None if name in names else last.end
            else:
                history.append(Term(name, now, None if name in names else now))
        if not self.definition.has_drbd:
            return
        if len(names) > 1 or (brief and names & running.keys()):
            self.cluster.two_writers.add(self.definition.name)
        for replica in self.definition.replicas:
            if (
                replica.is_primary
                and not self.is_linked(replica)
                and any(one is not replica for one in writers + brief)
            ):
                replica.is_superseded = True


def follow_use(cluster: Cluster, thorough: bool) -> None:
    """Looking through every process is dear, so it is done only for raw volumes, and seldom unless `thorough`."""
    deployed = [definition for definition in cluster.definitions if definition.replicas]
    if not deployed:
        return
    raw = [one for one in deployed if not all(volume.has_filesystem for volume in one.volumes.values())]
    if raw and (thorough or time.monotonic() > cluster.processes_scanned_at + SCAN_SECONDS):
        cluster.processes_scanned_at, numbers = time.monotonic(), devices.open_for_writing()
        for replica in (replica for definition in raw for replica in definition.replicas):
            replica.is_open = any(device.number in numbers for device in replica.devices.values())
    mounted = devices.mounted()
    for definition in deployed:
        Drbd(cluster, definition).follow_use(mounted)
