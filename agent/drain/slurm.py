"""Slurm's commands, each in a child with a deadline of its own."""

import errno
import os
import re

from msgspec import Struct

from agent.children.group import ChildGroup
from agent.config.schema import SlurmTable
from agent.errors import SlurmError

_SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin"
_STATE = re.compile(r"^[ \t]*State=(\S+)", re.MULTILINE)
_REASON = re.compile(r"^   Reason=(.*?)(?: \[[^\[\]]*@([^\[\]@]*)\])?$", re.MULTILINE)
_NO_SUCH_NODE = re.compile(r"Node \S+ not found")
_LISTING_BYTES = 16 << 20


class NotInstalledError(SlurmError):
    pass


class UnknownNodeError(SlurmError):
    pass


class NodeState(Struct, frozen=True):
    flags: frozenset[str]  # the base state among them
    reason: str = ""
    reason_at: float | None = None


def node_name(slurm: SlurmTable) -> str:
    return slurm.node or os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def parse_node(text: str) -> NodeState:
    """From `scontrol show node`, whose flags, unlike sinfo's one word, hide nothing."""
    if not (state := _STATE.search(text)):
        raise SlurmError(f"scontrol show node gave no state: {text.strip()[:100]}")
    flags = frozenset(flag.rstrip("*~#!%$@^-") for flag in state[1].upper().split("+"))
    if not (reason := _REASON.search(text)):
        return NodeState(flags)
    return NodeState(flags, reason[1], _seconds(reason[2]))


def parse_fleet(text: str) -> dict[str, NodeState]:
    """A node has a line for each partition, and a reason can run over several."""
    rows = [line.split("|", 2) for line in text.split("\n") if line.count("|") >= 2]
    return {name: NodeState(frozenset(), reason, _seconds(at)) for name, at, reason in rows}


def _seconds(text: str | None) -> float | None:
    return float(text) if text and text.isdecimal() else None


async def read_node(children: ChildGroup, slurm: SlurmTable) -> NodeState:
    return parse_node(await _run(children, slurm, "scontrol", "--all", "show", "node", node_name(slurm)))


async def show_config(children: ChildGroup, slurm: SlurmTable) -> str:
    return await _run(children, slurm, "scontrol", "show", "config")


async def update_node(children: ChildGroup, slurm: SlurmTable, *changes: str) -> None:
    await _run(children, slurm, "scontrol", "update", f"NodeName={node_name(slurm)}", *changes)


async def request_reboot(children: ChildGroup, slurm: SlurmTable) -> None:
    # With nextstate=RESUME the node would return unchecked; with a reason of its own, it would lose ours.
    await _run(children, slurm, "scontrol", "reboot", node_name(slurm))


async def fleet(children: ChildGroup, slurm: SlurmTable) -> dict[str, NodeState]:
    """Every node of the cluster, with its reason but not its flags."""
    return parse_fleet(
        await _run(children, slurm, "sinfo", "--all", "--noheader", "--Node", "--format=%N|%H|%E")
    )


async def addresses(children: ChildGroup, slurm: SlurmTable, partition: str) -> str:
    """A line `NodeName|NodeAddr|NodeHostName` for each node of a partition."""
    return await _run(
        children, slurm, "sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N|%o|%n"
    )


async def jobs_here(children: ChildGroup, slurm: SlurmTable) -> set[str]:
    """Jobs allocated to this node, whether or not they have started anything on it."""
    listing = await _run(
        children, slurm, "squeue", "--all", "--noheader", "--format=%A", f"--nodelist={node_name(slurm)}"
    )
    return set(listing.split())


async def _run(children: ChildGroup, slurm: SlurmTable, program: str, *arguments: str) -> str:
    # SQUEUE_* and SINFO_* would filter or reformat the answer.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_", "SCONTROL_"))}
    env["PATH"] = slurm.bin_dir or ":".join(filter(None, [env.get("PATH"), _SEARCH_PATH]))
    env["SLURM_TIME_FORMAT"] = "%s"
    if slurm.conf:
        env["SLURM_CONF"] = slurm.conf
    outcome = await children.execute(
        [program, *arguments],
        lease=program,
        timeout=slurm.timeout_seconds,
        env=env,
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
