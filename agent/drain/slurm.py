"""Slurm's commands, each in a child with a deadline of its own."""

import contextlib
import errno
import os
import re

from agent.children.group import ChildGroup
from agent.config.schema import SlurmTable
from agent.errors import SlurmError
from agent.state.standing import NodeState

_SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin"
_STATE = re.compile(r"^[ \t]*State=(\S+)", re.MULTILINE)
_REASON = re.compile(r"^   Reason=(.*?)(?: \[[^\[\]]*@([^\[\]@]*)\])?$", re.MULTILINE)
_PARTITIONS = re.compile(r"^   Partitions=(\S+)", re.MULTILINE)
_FIELD = re.compile(r"(?:^| )(PartitionName|Nodes|TotalNodes)=(\S{1,1000000})")
_ONE_NODE = "--Format=NodeList:|,PartitionName:|,StateComplete:|,TimeStamp:|,Reason:"
_LISTING = "--format=%N %R %T|%H|%E"
_IN_SERVICE = (
    "idle",
    "mix",
    "alloc",
    "comp",
    "plan",
    "reserved",
    "maint",
    "block",
    "power",
    "future",
    "unknown",
)
_NO_SUCH_NODE = re.compile(r"Node \S+ not found")
_LISTING_BYTES = 16 << 20
_RESHAPING = (
    "SQUEUE_",
    "SINFO_",
    "SCONTROL_",
    "SLURM_TOPO_LEN",
)  # these would filter, reformat or cut an answer


class NotInstalledError(SlurmError):
    pass


class UnknownNodeError(SlurmError):
    pass


def parse_node(text: str) -> NodeState:
    """From `scontrol show node`."""
    if not (state := _STATE.search(text)):
        raise SlurmError(f"scontrol show node gave no state: {text.strip()[:100]}")
    flags = _flags(state[1])
    partitions = tuple(found[1].split(",")) if (found := _PARTITIONS.search(text)) else ()
    if not (reason := _REASON.search(text)):
        return NodeState(flags, partitions=partitions)
    return NodeState(flags, reason[1], _seconds(reason[2]), partitions)


def parse_rows(text: str, name: str) -> NodeState | None:
    """From `_ONE_NODE`, which gives a line for each of the node's partitions."""
    rows = [row for line in text.split("\n") if len(row := line.split("|", 4)) == 5 and row[0] == name]
    if not rows:
        return None
    _, _, state, at, reason = rows[0]
    partitions = tuple(row[1] for row in rows)
    return NodeState(_flags(state), "" if reason == "none" else reason, _seconds(at), partitions)


def parse_listing(text: str) -> dict[str, NodeState]:
    """From `_LISTING`. A node has a line for each partition, and a reason can run over several.

    sinfo has one word for the state, so the flags say only whether the node is out.
    """
    nodes: dict[str, NodeState] = {}
    for line in text.split("\n"):
        if line.count("|") >= 2:
            head, at, reason = line.split("|", 2)
            name, partition, word = (*head.split(), "", "", "")[:3]
            partitions = (*nodes[name].partitions, partition) if name in nodes else (partition,)
            flag = "IDLE" if word.lower().startswith(_IN_SERVICE) else "DRAIN"
            nodes[name] = NodeState(frozenset([flag]), reason, _seconds(at), partitions)
    return nodes


def parse_partitions(text: str) -> dict[str, tuple[int, str]]:
    """The size and the host list of each partition, from `scontrol --oneliner show partition`."""
    rows = (dict(_FIELD.findall(line)) for line in text.split("\n"))
    return {
        row["PartitionName"]: (int(row["TotalNodes"]), row["Nodes"])
        for row in rows
        if {"PartitionName", "Nodes"} <= row.keys() and row.get("TotalNodes", "").isdecimal()
    }


def _flags(state: str) -> frozenset[str]:
    return frozenset(flag.rstrip("*~#!%$@^-") for flag in state.upper().split("+"))


def _seconds(text: str | None) -> float | None:
    return float(text) if text and text.isdecimal() else None


async def read_node(children: ChildGroup, slurm: SlurmTable, name: str = "") -> NodeState:
    """sinfo asks slurmctld for the one node, where `scontrol show node NAME` fetches every node of the cluster."""
    name = name or slurm.node_name()
    with contextlib.suppress(NotInstalledError):
        rows = await run(
            children, slurm, "sinfo", "--all", "--noheader", "--Node", f"--nodes={name}", _ONE_NODE
        )
        if node := parse_rows(rows, name):
            return node
    # sinfo is silent about a node that is in no partition, and about one that does not exist.
    return parse_node(await run(children, slurm, "scontrol", "--all", "show", "node", name))


async def show_config(children: ChildGroup, slurm: SlurmTable) -> str:
    return await run(children, slurm, "scontrol", "show", "config")


async def update_node(children: ChildGroup, slurm: SlurmTable, *changes: str) -> None:
    await run(children, slurm, "scontrol", "update", f"NodeName={slurm.node_name()}", *changes)


async def request_reboot(children: ChildGroup, slurm: SlurmTable) -> None:
    # With nextstate=RESUME the node would return unchecked; with a reason of its own, it would lose ours.
    await run(children, slurm, "scontrol", "reboot", slurm.node_name())


async def list_nodes(children: ChildGroup, slurm: SlurmTable) -> dict[str, NodeState]:
    return parse_listing(await run(children, slurm, "sinfo", "--all", "--noheader", "--Node", _LISTING))


async def list_partitions(children: ChildGroup, slurm: SlurmTable) -> dict[str, tuple[int, str]]:
    return parse_partitions(
        await run(children, slurm, "scontrol", "--all", "--oneliner", "show", "partition")
    )


async def gres(children: ChildGroup, slurm: SlurmTable) -> str:
    """What Slurm hands out on this node, such as `gpu:h100:8(S:0-1)`."""
    shown = await run(children, slurm, "scontrol", "--all", "show", "node", slurm.node_name())
    return found[1] if (found := re.search(r"^ +Gres=(\S+)", shown, re.MULTILINE)) else ""


async def addresses(children: ChildGroup, slurm: SlurmTable, partition: str | None) -> str:
    """A line `NodeName|NodeAddr|NodeHostName` for each node of a partition, or of each partition."""
    which = f"--partition={partition}" if partition else "--all"
    return await run(children, slurm, "sinfo", "--noheader", "--Node", which, "--format=%N|%o|%n")


async def jobs_here(children: ChildGroup, slurm: SlurmTable) -> set[str]:
    """Jobs allocated to this node, whether or not they have started anything on it."""
    listing = await run(
        children, slurm, "squeue", "--all", "--noheader", "--format=%A", f"--nodelist={slurm.node_name()}"
    )
    return set(listing.split())


def environment(slurm: SlurmTable) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(_RESHAPING)}
    env["PATH"] = slurm.bin_dir or ":".join(filter(None, [env.get("PATH"), _SEARCH_PATH]))
    env["SLURM_TIME_FORMAT"] = "%s"
    if slurm.conf:
        env["SLURM_CONF"] = slurm.conf
    return env


async def run(children: ChildGroup, slurm: SlurmTable, program: str, *arguments: str) -> str:
    outcome = await children.execute(
        [program, *arguments],
        lease=program,
        timeout=slurm.timeout_seconds,
        env=environment(slurm),
        keep_bytes=_LISTING_BYTES,
    )
    if outcome.error == f"{program}: {os.strerror(errno.ENOENT)}":
        raise NotInstalledError(outcome.error)
    if outcome.end != "done":
        raise SlurmError(outcome.error or f"{program} gave no answer in {outcome.seconds:.0f} s")
    if outcome.exit_code:
        said = (outcome.stderr.strip() or outcome.stdout.strip()).rpartition("\n")[2]
        raise (UnknownNodeError if _NO_SUCH_NODE.fullmatch(said) else SlurmError)(
            f"{program} failed: {said[:200]}"
        )
    return outcome.stdout
