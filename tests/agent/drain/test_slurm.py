"""Reading what Slurm's commands print."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.drain.reasons import is_out_for
from agent.drain.slurm import parse_listing, parse_node, parse_partitions, parse_rows
from agent.errors import SlurmError
from agent.state.standing import NodeState
from agent.text import drain_reason


@given(st.text())
def test_any_finding_makes_a_reason_that_comes_back_from_slurm_as_ours(detail):
    reason = drain_reason(f"X[A]: {detail}")
    assert (reason.isascii(), reason.isprintable(), len(reason) <= 200) == (True, True, True)
    shown = f"NodeName=n1 Arch=x86_64\n   State=IDLE+DRAIN ThreadsPerCore=1\n   Reason={reason} [root@1700000000]\n"
    assert parse_node(shown) == NodeState(frozenset(["IDLE", "DRAIN"]), reason, 1700000000)
    assert is_out_for(parse_listing(f"n1 main drained|1700000000|{reason}\n")["n1"], "x", "X[A]")


def test_a_long_comment_or_reason_is_read_in_one_go():
    reason = "a [" + "@" * 300_000
    shown = "   Comment=" + "\n" * 300_000 + f"end\n   State=IDLE\n   Reason={reason}\n"
    assert parse_node(shown) == NodeState(frozenset(["IDLE"]), reason)


def test_an_answer_with_no_state_is_an_error():
    with pytest.raises(SlurmError, match="Node n1 not found"):
        parse_node("Node n1 not found\n")


def test_a_listing_tells_which_nodes_are_really_out_and_in_which_partitions():
    rows = [
        "n1 gpu drained*",
        "n1 all drained*",
        "n2 gpu idle~",
        "n3 gpu mixed-",
        "n4 gpu inval",
        "n5 gpu down",
    ]
    nodes = parse_listing("".join(f"{row}|17|hc: X[A]: bad\n" for row in rows))
    assert [name for name, node in nodes.items() if node.is_out] == ["n1", "n4", "n5"]
    assert nodes["n1"].partitions == ("gpu", "all")


def test_partitions_are_read_with_their_sizes():
    shown = "PartitionName=gpu AllocNodes=ALL MaxNodes=UNLIMITED Nodes=n[1-2] State=UP TotalNodes=2 \n"
    assert parse_partitions(shown) == {"gpu": (2, "n[1-2]")}


def test_one_node_is_read_with_all_its_flags_and_partitions():
    rows = "".join(f"n1|{partition}|down+drain+reboot_requested|17|hc: a|b\n" for partition in ("gpu", "all"))
    flags = frozenset(["DOWN", "DRAIN", "REBOOT_REQUESTED"])
    assert parse_rows(rows, "n1") == NodeState(flags, "hc: a|b", 17, ("gpu", "all"))
    assert parse_rows("n1|gpu|idle|Unknown|none\n", "n1") == NodeState(
        frozenset(["IDLE"]), partitions=("gpu",)
    )
    assert parse_rows(rows, "n2") is None
