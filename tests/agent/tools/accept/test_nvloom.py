import math

import pytest

from agent.tools.accept.allocation import complaint
from agent.tools.accept.nvloom import judge
from checks import Outcome
from tests.standins.nvloom import BISECT, TO_RACK, case, head, wrong_data

NODES = ["n1", "n2", "n3"]
HEAD = head([f"{node}.example.com" for node in NODES for _ in range(4)])
SOUND = [770.0] * 12


def slow(*ranks, rate=400.0):
    return [rate if rank in ranks else 770.0 for rank in range(12)]


def said(verdict):
    found = {"rack": verdict.findings, **verdict.by_node}
    return {where: [f"{f.status} {f.reason}" for f in each] for where, each in found.items() if each}


@pytest.mark.parametrize(
    ("stdout", "floor", "expected"),
    [
        (HEAD + case(TO_RACK, SOUND) + case(BISECT, SOUND), 700, {}),
        (HEAD + case(TO_RACK, slow(10)), None, {"n3": ["warn SLOW"]}),
        (HEAD + case(BISECT, slow(4, 10)) + case(TO_RACK, slow(10)), 700, {"n3": ["fail SLOW"]}),
        (HEAD + case(BISECT, slow(4)) + case(TO_RACK, SOUND), 700, {"rack": ["fail SLOW"]}),
        (HEAD + case(TO_RACK, slow(0, rate=0)), None, {"n1": ["fail SLOW"]}),
        (HEAD + case(TO_RACK, [400.0] * 12), 700, {"rack": ["fail SLOW"]}),
        (HEAD + case(TO_RACK), None, {"rack": ["error NO_RESULT"]}),
        (HEAD + case(TO_RACK) + case(BISECT, SOUND), None, {"rack": ["warn NO_RESULT"]}),
        (HEAD + case("rack_to_rack_unidir", [0]), None, {"rack": ["error NO_RESULT"]}),
        (HEAD + case(TO_RACK, SOUND) + f"Running {BISECT}\n", None, {"rack": ["error NO_RESULT"]}),
        (HEAD + case(TO_RACK, slow(*range(7), rate=0)), None, {"rack": ["fail SLOW"]}),
        (HEAD + case(TO_RACK, [0] * 12), 700, {"rack": ["error NO_RESULT"]}),
        (HEAD + case(TO_RACK, slow(3, 7, 11)), 700, {"rack": ["fail SLOW"]}),
        (HEAD + case(TO_RACK, slow(3, rate=math.nan)), 700, {"rack": ["error NO_RESULT"]}),
        (HEAD + case(TO_RACK, slow(3)).replace("\t", " "), None, {"rack": ["error NO_RESULT"]}),
        (HEAD + case("pairwise_device_to_device", slow(3)), 700, {"rack": ["error NO_RESULT"]}),
        ((HEAD + case(TO_RACK, slow(10))).replace("\n", "\r\n"), 700, {"n3": ["fail SLOW"]}),
        (head(NODES) + case(TO_RACK, SOUND[:3]), None, {"rack": ["error NO_RESULT"]}),
        (HEAD, None, {"rack": ["error NO_RESULT"]}),
        ("", None, {"rack": ["error NO_RESULT"]}),
        (head(["n1", "n2"]) + case(TO_RACK, SOUND[:2]), None, {"rack": ["error NO_RESULT"]}),
        ("".join(head([node]) + case(BISECT, [3000]) for node in NODES), None, {"rack": ["error NO_RESULT"]}),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_what_an_exit_code_of_zero_can_hide(stdout, floor, expected):
    assert said(judge(stdout, "", "", NODES, 12, floor)) == expected


def test_a_slow_gpu_is_named_with_its_figure():
    verdict = judge(HEAD + case(TO_RACK, slow(10)), "", "", NODES, 12, 700)
    assert verdict.by_node["n3"][0].detail.startswith("GPU 2 of n3, NVIDIA GB200 (00000008:01:00): 400 GB/s")
    assert [(each.name, each.value, each.unit) for each in verdict.figures] == [(TO_RACK, 400, "GB/s")]


def test_wrong_data_fails_the_rack_and_any_other_crash_is_an_error():
    def ended(stderr):
        stderr += "srun: error: n2: task 5: Exited with exit code 1\n"
        return judge(HEAD, stderr, complaint(Outcome("done", exit_code=1, stderr=stderr)), NODES, 12, None)

    assert said(ended(wrong_data("n2", 1))) == {"rack": ["fail WRONG_DATA"]}
    [finding] = ended("MPI_Init failed\n").findings
    assert (finding.status, finding.detail) == ("error", "nvloom_cli: it exited with code 1: MPI_Init failed")
