"""Results on disk, as burn-ins and acceptances leave them. Each is later than the one before."""

import itertools

import msgspec

from agent.clock import iso
from agent.engine.results import Result
from agent.tools.burnin.groups import Acceptance, Group, GroupResult
from agent.tools.burnin.plan import Stage
from agent.tools.burnin.results import CheckRun, Inventory, Measurement, NodeResult, conclude
from agent.tools.report.merge import merge
from checks import Reason
from checks.contract.findings import worst
from checks.readers.labels import Label

BROKEN = Reason("DCGM_FAILED", "TEST_FAILED", "It failed.", "Call the vendor.")
CLOCK = itertools.count(1_790_000_000, 60)


def stage(name, *values, metric="nvme_fio_read_bytes_per_second", fails="", required=True, chosen=True):
    result = Result(name, name, "fail" if fails else "pass", None, 1.0, [BROKEN("", fails)] * bool(fails))
    measured = [Measurement(metric, {"drive": f"d{at}"}, value) for at, value in enumerate(values)]
    runs = [CheckRun(1, result, measured)] if required and chosen else []
    return conclude(Stage(name, ["its check"], required, "there is no GPU", chosen), runs, 1, "")


def gpus(*serials, bus=0, chassis=""):
    """In slot order. None is a GPU that is gone, and "" one that does not answer."""
    return [
        Label(
            "GPU", f"{bus:04}:{at:02}:00.0", "", "GB300", serial, serial and f"GPU-{serial}", chassis=chassis
        )
        for at, serial in enumerate(serials)
        if serial is not None
    ]


def leave(root, node, *stages, parts=(), versions=None):
    when = next(CLOCK)
    folder = root / f"{node}-20260105T100000Z-{when:x}"
    folder.mkdir()
    times = {"started": when, "started_at": iso(when), "finished_at": "", "stopped": "", "rounds": 1}
    result = NodeResult(
        node=node,
        run_id="",
        job=None,
        status=worst(each.status for each in stages),
        stages=stages,
        not_covered=[],
        inventory=Inventory(list(parts), versions or {}),
        **times,
    )
    (folder / "burnin.json").write_bytes(msgspec.json.encode(result))
    return folder


def leave_group(root, test, name, nodes, status="pass", *, kind="rack", blames=(), **more):
    when = next(CLOCK)
    folder = root / f"{when}-{test}"
    folder.mkdir()
    fields = {"started": when, "started_at": iso(when), "finished_at": iso(when + 1), "job": "7"} | more
    by_node = {node: [BROKEN(node, f"{node} spoils data")] for node in blames}
    result = GroupResult(test=test, group=Group(kind, name, nodes), status=status, by_node=by_node, **fields)
    (folder / "group.json").write_bytes(msgspec.json.encode(result))


def leave_acceptance(root, racks, notes=None, tests=()):
    nodes = [node for members in racks.values() for node in members]
    groups = [*(Group("rack", *rack) for rack in racks.items()), Group("pod", "pod1", nodes)]
    acceptance = Acceptance(id="a", nodes=nodes, groups=groups, notes=notes or {}, tests=[*tests])
    (root / "acceptance.json").write_bytes(msgspec.json.encode(acceptance))


def rows(root, **options):
    """Of nodes and of groups, by name."""
    table = merge([str(root)], [], 0.1, **options)
    return {row.title: row for row in [*table.nodes, *table.groups]}
