"""Every fault at every stage of all_reduce, for either backend."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.checks.all_reduce.runs import POINTS, only_finding, run
from tests.node import Node, eventually

# CHILD_EXIT has the long limit, so it goes first and waits while the others run.
CASES = [(stage, fault) for stage in sorted(POINTS) for fault in ("killed", "stopped", "late")]
BUDGET = 55


@contextlib.contextmanager
def started(request, arrange):
    """The selected cases of a module, each on a node of its own, as futures of the check's JSON.

    `arrange(node, stage, fault)` gives the settings, and a function that tells when the fault has struck.
    From then on a case only waits for its limit, so the next one starts, and the limits can be generous.
    """
    selected = [
        (item.callspec.params["stage"], item.callspec.params["fault"])
        for item in request.session.items
        if item.module is request.module and request.fixturename in item.fixturenames
    ]
    with contextlib.ExitStack() as nodes, ThreadPoolExecutor(len(selected)) as pool:

        def start(case):
            root = nodes.enter_context(tempfile.TemporaryDirectory(prefix="hc-"))
            node = nodes.enter_context(contextlib.closing(Node(root)))
            settings, struck = arrange(node, *case)
            future = pool.submit(run, node, settings, "--budget", BUDGET)
            eventually(lambda: struck() or future.done(), BUDGET)
            return future

        yield {case: start(case) for case in selected}


def assert_named(result, stage, fault, subject):
    finding = only_finding(result, stage, "error" if stage == "IMPORT" else "fail")
    assert finding["subject"] == subject, finding
    assert {"killed": "signal 9", "stopped": "stopped", "late": "waiting for"}[fault] in finding["detail"]
    assert result["duration_seconds"] < BUDGET
    return finding
