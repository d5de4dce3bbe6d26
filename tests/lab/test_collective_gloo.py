"""`healthctl collective` on six real Slurm nodes in two racks, with real PyTorch and gloo."""

import pytest

from checks.readers.processes import inspect
from tests.lab.racks import flags, two_racks
from tests.node import REPOSITORY

pytestmark = pytest.mark.full


@pytest.fixture
def gloo(slurm, lab_work):
    """A function that runs the command, with a fault on each of some nodes."""
    racks = two_racks(slurm, gpus=0)
    notes = racks.cluster.root / "notes"
    notes.mkdir()
    settings = flags(
        backend="torch",
        torch_backend="gloo",
        python=lab_work / "all-reduce/torch/bin/python",
        ranks=1,
        stall_timeout_seconds=8,
        **{"env.PYTHONPATH": REPOSITORY / "tests/standins/torch_faults", "env.TORCH_NOTES": notes},
    )

    def run(faults, *arguments):
        for name, node in racks.nodes.items():
            # A stage with no victim still makes the import cheaper.
            node.set_env(TORCH_FAULT=f"all TIMED {faults[name]}" if name in faults else "- IMPORT -")
        code, result, _ = racks.run(*settings, *arguments)
        assert not [pid for file in notes.glob("*.pid") if inspect(pid := int(file.stem))]
        return code, result

    return run


def test_healthy_racks_pass(gloo):
    code, result = gloo({})
    assert (code, result["blamed"], len(result["passed"])) == (0, [], 6)
    assert [(row["name"], row["nodes"]) for row in result["rows"] if row["scope"] == "rack"] == [
        ("rack1", ["node1", "node2", "node3"]),
        ("rack2", ["node4", "node5", "node6"]),
    ]
    assert {each["trial"]["test"] for each in result["results"]} == {"all_reduce", "all_to_all"}


@pytest.mark.parametrize(
    ("fault", "how"), [("spoils", "wrong"), ("late", "hung"), ("killed", "died"), ("slow", "slow")]
)
def test_a_bad_node_is_named_alone(gloo, fault, how):
    code, result = gloo({"node5": fault}, "--tests", "all_reduce", "--scopes", "rack")
    assert (code, [(blame["node"], blame["how"]) for blame in result["blames"]]) == (2, [("node5", how)])


def test_with_all_nodes_broken_none_is_blamed(gloo):
    code, result = gloo(
        {f"node{n}": "spoils" for n in range(1, 7)}, "--tests", "all_reduce", "--scopes", "rack"
    )
    assert (code, result["blamed"], result["passed"]) == (3, [], [])
