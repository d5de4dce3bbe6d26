import pytest

from agent.config.hostlist import compress, expand
from agent.errors import UsageError
from agent.tools.collective import topology
from agent.tools.collective.model import NodeFacts

TREE = """\
SwitchName=leaf1 Level=0 LinkSpeed=1 Nodes=gpu[01-04]
SwitchName=leaf2 Level=0 LinkSpeed=1 Nodes=gpu[05-08]
SwitchName=leaf3 Level=0 LinkSpeed=1 Nodes=gpu[09-12]
SwitchName=unused Level=0 LinkSpeed=1
SwitchName=pod1 Level=1 LinkSpeed=1 Nodes=gpu[01-08] Switches=leaf[1-2]
SwitchName=pod2 Level=1 LinkSpeed=1 Nodes=gpu[09-12] Switches=leaf3,unused
SwitchName=spine Level=2 LinkSpeed=1 Nodes=gpu[01-12] Switches=pod[1-2]
"""
CONF = """\
# Names are read in any case.
switchname=leaf1 NODES=gpu[01-04]  # the first row
SwitchName=leaf2 \\
  Nodes=gpu[05-08]
SwitchName = leaf3 Nodes= "gpu[09-12]"
SwitchName=pod1 Switches=leaf[1-2]
SwitchName=pod2 Switches=leaf3
SwitchName=spine Switches=pod[1-2]
"""


def named(groups):
    return {group.name: compress(group.nodes) for group in groups}


def in_cliques(**cliques):
    return {node: NodeFacts(clique=name) for name, nodes in cliques.items() for node in expand(nodes)}


def test_a_tree_has_a_rack_for_each_leaf_and_a_pod_for_each_switch_above_them():
    tree = topology.parse(TREE)
    leaves = {"leaf1": "gpu[01-04]", "leaf2": "gpu[05-08]", "leaf3": "gpu[09-12]"}
    assert named(tree.racks) == named(tree.leaves) == leaves
    assert (named(tree.pods), tree.spine) == ({"pod1": "gpu[01-08]", "pod2": "gpu[09-12]"}, "spine")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "topology.conf").write_bytes(CONF.replace("\n", "\r\n").encode(encoding))
    assert topology.read(path) == topology.parse(TREE, str(path))


@pytest.mark.parametrize(
    ("text", "racks", "pods"),
    [
        (
            "BlockName=b1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\n"
            "BlockName=b2 BlockIndex=1 Nodes=n[3-4] BlockSize=2\n"
            "BlockName=b3 BlockIndex=2 BlockSize=2\nAggregatedBlock=b[1-2] BlockIndex=3 Nodes=n[1-4] BlockSize=4\n"
            "AggregatedBlock=b[1-3] BlockIndex=4 Nodes=n[1-4] BlockSize=8",
            {"b1": "n[1-2]", "b2": "n[3-4]"},
            {"b[1-2]": "n[1-4]"},
        ),
        ("BlockName=b1 Nodes=n[1-2]\nBlockSizes=2,4", {"b1": "n[1-2]"}, {}),
        ("RingName=r1 Nodes=n[1-4] RingSize=4", {"r1": "n[1-4]"}, {}),
        (
            "TorusName=t Dims=2x2x1 Nodes=n[1-4]\n  TorusName=t PlacementDims=2x1x1(2)",
            {"t": "n[1-4]"},
            {},
        ),
        (
            "SwitchName=a1 Nodes=n[1-2]\nSwitchName=a2 Nodes=n[1-2]\nSwitchName=b Nodes=n[3-4]\n"
            "SwitchName=s1 Switches=a[1-2],b\nSwitchName=s2 Switches=a[1-2],b",
            {"a[1-2]": "n[1-2]", "b": "n[3-4]"},
            {"s[1-2]": "n[1-4]"},
        ),
        ("SwitchName=a Nodes=n[1-2] Switches=b\nSwitchName=b Switches=a", {}, {}),
        ("", {}, {}),
    ],
    ids=["blocks", "blocks in a file", "ring", "torus", "switches side by side", "a loop", "flat"],
)
def test_other_plugins(text, racks, pods):
    found = topology.parse(text)
    assert (named(found.racks), named(found.pods)) == (racks, pods)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (None, "cannot read .*No such file"),
        (b"\xff\x80\x81", "is not text"),
        (b"- topology: tree\n", "for a topology.yaml, save the output"),
        (b"\nSwitchName=a Nodes=n[1-", "line 2: .* an unmatched bracket"),
        (b"SwitchName=a Nodes=n[1-999999999]", "longer than"),
        (b"".join(b"SwitchName=s%d Nodes=n[1-99999]\n" % n for n in range(9999)), "line 3: .* more than"),
        (b" " * (topology.MAX_BYTES + 1), "larger than"),
    ],
    ids=["absent", "binary", "yaml", "bracket", "a huge range", "many large ranges", "a huge file"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, monkeypatch, data, complaint):
    monkeypatch.setattr(topology, "MAX_NAMES", 200_000)
    path = tmp_path / "topology.conf"
    if data:
        path.write_bytes(data)
    with pytest.raises(UsageError, match=complaint):
        topology.read(path)


def test_the_nodes_that_each_spine_switch_repeats_do_not_count_toward_the_limit(monkeypatch):
    monkeypatch.setattr(topology, "MAX_NAMES", 20)
    assert topology.parse(TREE).spine == "spine"


def test_narrowing_points_out_what_is_partial_and_keeps_unknown_nodes():
    found = topology.arrange([*expand("gpu[01-06]"), "new1"], {}, topology.parse(TREE))
    assert named(found.racks) == {"leaf1": "gpu[01-04]", "leaf2": "gpu[05-06]", "unplaced": "new1"}
    assert [(kind, group.name, group.size) for kind, group in found.partial()] == [
        ("rack", "leaf2", 4),
        ("pod", "pod1", 8),
    ]


def test_with_nothing_known_all_nodes_are_one_rack():
    assert named(topology.arrange(expand("n[1-5]"), {}).racks) == {"nodes": "n[1-5]"}


def test_cliques_are_racks_and_a_short_one_is_partial():
    found = topology.arrange(expand("n[1-5]"), in_cliques(a="n[1-3]", b="n[4-5]"))
    assert named(found.racks) == {"clique1": "n[1-3]", "clique2": "n[4-5]"}
    assert [group.name for _, group in found.partial()] == ["clique2"]


def test_a_clique_outranks_the_description_where_they_differ():
    facts = in_cliques(a="gpu[01-08]", b="gpu[09-11]", alone="gpu12")
    found = topology.arrange(list(facts), facts, topology.parse(TREE))
    assert named(found.racks) == {"clique1": "gpu[01-08]", "leaf3": "gpu[09-12]"}
    assert list(named(found.leaves)) == ["leaf1", "leaf2", "leaf3"]
