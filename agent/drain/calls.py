"""Making the controller's calls to Slurm. Nothing is decided here."""

from collections.abc import Callable

from agent.children.group import ChildGroup
from agent.config import hostlist
from agent.config.schema import SlurmTable
from agent.drain import guard, slurm
from agent.drain import messages as m

# Slurm 23.11 to 25.11 without accounting keep a reason after a return, and ignore an empty one. Left there,
# ours would be taken for the reason of Slurm's own next drain, and counted by nodes on release 0.1.0.
_BLANK_REASON = "Reason= "


async def make(call: m.SlurmCall, children: Callable[[], ChildGroup], table: SlurmTable) -> m.News:
    """Raises SlurmError. `children` gives a group with a fresh deadline for each command."""
    match call:
        case m.ReadNode():
            return m.NodeRead(await slurm.read_node(children(), table))
        case m.ReadPeers():
            return await _read_peers(call, children, table)
        case m.Update("drain"):
            await slurm.update_node(children(), table, "State=DRAIN", f"Reason={call.why}")
        case m.Update("reboot"):
            await slurm.request_reboot(children(), table)
        case m.Update():
            await slurm.update_node(children(), table, f"State={call.move.upper()}", _BLANK_REASON)
    return m.Updated(call)


async def _read_peers(
    call: m.ReadPeers, children: Callable[[], ChildGroup], table: SlurmTable
) -> m.PeersRead:
    """Like nodes are those in all of this one's partitions, so a partition of the whole cluster changes nothing."""
    shared = call.partitions if table.guard_among == "partitions" else ()
    group = await _large_group(shared, children, table) if call.partitions else []
    if (names := guard.sample(table, group, table.node_name(), neighbours=call.neighbours)) is not None:
        return m.PeersRead(
            call, {name: await slurm.read_node(children(), table, name) for name in names}, True
        )
    nodes = await slurm.list_nodes(children(), table)
    return m.PeersRead(
        call, {name: node for name, node in nodes.items() if set(shared) <= set(node.partitions)}
    )


async def _large_group(
    shared: tuple[str, ...], children: Callable[[], ChildGroup], table: SlurmTable
) -> list[str]:
    """The nodes in all of these partitions, or with none those in any. Empty if they are certainly few."""
    partitions = await slurm.list_partitions(children(), table)
    chosen = [partitions[name] for name in shared or sorted(partitions) if name in partitions]
    sizes = [size for size, _ in chosen]
    if not chosen or (min(sizes) if shared else sum(sizes)) <= guard.LARGEST_LISTED:
        return []
    members = [hostlist.expand(nodes) for size, nodes in chosen if size]
    if not shared:
        return list(dict.fromkeys(name for names in members for name in names))
    in_all = set(members[0]).intersection(*members[1:])
    return [name for name in members[0] if name in in_all]
