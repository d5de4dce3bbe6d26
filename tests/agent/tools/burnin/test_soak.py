"""Long burn-ins, and the inventory."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.engine.results import Result
from agent.tools.burnin.drift import Drift
from agent.tools.burnin.figures import figures
from agent.tools.burnin.plan import Stage
from agent.tools.burnin.results import CheckRun, Dropped, Measurement, conclude
from agent.tools.burnin.thinning import thin
from checks import BUSY, Reason
from tests.agent.tools.burnin.test_burnin import burn_in, saved, stages
from tests.node import markers
from tests.plugins import Puppet
from tests.standins.nvme import install_drives
from tests.standins.nvml import install_gpus
from tests.standins.rdma import install_ports

BAD = Reason("LOAD", "BAD", "It is bad.", "Look.")
LOAD = Stage("load", ["its check"], True)


def run(number, status="pass", speed=100.0, subject=""):
    findings = {"pass": [], "busy": [BUSY("", "busy", status="pass")]}.get(
        status, [BAD(subject, "bad", status=status)]
    )
    result = Result("load", "plugin", status.replace("busy", "pass"), None, 1.0, findings)
    return CheckRun(number, result, [Measurement("speed", {}, speed, "higher")])


def thinned(runs):
    kept, dropped = [], Dropped()
    for each in runs:
        kept.append(each)
        thin("load", kept, dropped)
    return conclude(LOAD, kept, len(runs), "", dropped)


@pytest.mark.parametrize(
    ("better", "values", "rounds"),
    [
        ("higher", [100, 100, 50, 50], [4]),
        ("higher", [100, 50, 100, 50, 100], []),
        ("higher", [100, 86, 86, 86], []),
        ("higher", [100, 100, 200, 200], []),
        ("higher", [100, 100, 100, 100, 100, 96, 92, 88, 84, 80], [10]),
        ("higher", [0, 0, 0], []),
        ("lower", [10, 10, 20, 20], [4]),
        (None, [100, 50, 50], []),
    ],
)
def test_a_drop_in_speed_counts_when_it_holds_for_two_rounds(better, values, rounds):
    drift = Drift()
    seen = [drift.see(at, "load", [Measurement("speed", {}, v, better)]) for at, v in enumerate(values, 1)]
    assert [at for at, found in enumerate(seen, 1) if found] == rounds


def test_a_digest_that_changes_names_the_gpu_at_once():
    def digests(*values):
        return [Measurement("compute_digest", {"gpu": f"g{at}"}, value) for at, value in enumerate(values)]

    drift = Drift(of_speed=False)
    assert drift.see(1, "compute", digests(1, 2)) == drift.see(2, "compute", digests(1, 2)) == []
    assert [str(finding) for finding in drift.see(3, "compute", digests(1, 3))] == [
        "BURNIN[DIGEST_CHANGED]: digest (g1) is 000000000003, but was 000000000002 in round 1"
    ]


@settings(max_examples=15)
@given(
    st.dictionaries(
        st.integers(1, 50), st.tuples(st.sampled_from(["pass", "warn", "fail", "busy"]), st.integers(1, 200))
    )
)
def test_dropping_rounds_changes_no_verdict_count_time_or_figure(odd):
    runs = [run(number, *odd.get(number, ())) for number in range(1, 51)]
    whole, kept = conclude(LOAD, runs, 50, ""), thinned(runs)
    assert len(kept.runs) + kept.rounds_dropped == 50 > len(kept.runs)
    assert (kept.status, kept.findings, kept.duration_seconds) == (whole.status, whole.findings, 50)
    assert figures(kept.runs) == figures(runs)


def test_the_result_stays_small_though_every_round_has_a_new_finding():
    result = thinned([run(n, "fail" if n == 333 else "warn", subject=f"pid {n}") for n in range(1, 401)])
    assert (result.status, len(result.runs) < 40, len(msgspec.json.encode(result)) < 30_000) == (
        "fail",
        True,
        True,
    )


def commands(*loads):
    """A passive check, and these loads."""
    table = '[checks.{}]\ntype = "command"\ncommand = ["/bin/true"]\n'
    return table.format("watch") + "".join(f"{table.format(name)}active = true\n" for name in loads)


def test_for_repeats_whole_rounds_until_the_time_has_passed(node):
    node.configure(commands("first", "second", "training") + 'across = "rack"')
    done = burn_in(node, "--for", "1.1s")
    result = saved(node)
    assert result["across"] == ["training"]
    assert (done.returncode, result["for_seconds"], "[round 1, 2/4] first" in done.stderr) == (0, 1.1, True)
    assert [len(stage["runs"]) for stage in result["stages"] if stage["required"]] == [result["rounds"]] * 4


def test_a_soak_that_is_cut_short_is_not_green():
    result = conclude(LOAD, [run(1), run(2)], 2, "it was interrupted", short_of="48 h")
    assert (result.status, result.findings[0].detail) == (
        "error",
        "load finished 2 rounds, not 48 h: it was interrupted",
    )


@pytest.mark.slow
def test_it_stops_at_a_drop_in_speed_and_still_looks_at_the_node(node):
    first = Puppet(node, "first", "load_puppet")
    first.do("speeds", "100 60")
    node.configure(first.table + commands("second"))
    done = burn_in(node, "--for", "48h", "--stop-on-failure")
    assert (done.returncode, saved(node)["stopped"]) == (2, "it stopped when first failed in round 3")
    assert [len(stages(node)[name]["runs"]) for name in ("first", "second", "passive_after")] == [3, 2, 3]
    assert markers(stages(node)["first"])[0] == "BURNIN[SLOWED]"
    assert "60, 40% worse than the first rounds' 100, and slow since round 2" in done.stdout
    assert 'type="BURNIN[SLOWED]"' in next(node.root.glob("out/*/junit.xml")).read_text()


@pytest.mark.slow
def test_a_retest_prints_what_ran_and_a_new_gpu_voids_the_rest(node):
    node.configure(commands("first", "second"))
    gpus = install_gpus(node, count=2)
    install_drives(node, 1)
    install_ports(node, 1)
    node.write("sys/class/dmi/id/board_serial", "B7\n")
    burn_in(node, "--only", "first")
    inventory = saved(node)["inventory"]
    assert [(part["kind"], part["serial"]) for part in inventory["parts"]][:4] == [
        ("Board", "B7"),
        ("GPU", "1650000000000"),
        ("GPU", "1650000000001"),
        ("NVMe drive", "S0"),
    ]
    assert (inventory["parts"][1]["uuid"], inventory["parts"][4]["kind"]) == (gpus.uuid(0), "RDMA card")
    assert {"healthctl", "kernel"} <= inventory["versions"].keys()

    gpus.set(1, uuid=gpus.uuid(9), serial="1659")
    shown = burn_in(node, "--only", "second").stdout.splitlines()
    assert (shown[0].split()[:2], shown[3].startswith("left out: passive, "), len(shown)) == (
        ["PASS", "second"],
        True,
        5,
    )
    [row] = json.loads(node.healthctl("report", node.root / "out", "--json").stdout)["nodes"]
    assert [row["stages"][name]["void"] for name in ("first", "second")] == [True, False]
    assert row["swaps"][0].endswith(f"GPU {gpus.addresses[1]} (1650000000001 to 1659)")
