import pytest
from msgspec import structs

from checks import Paths, Step, command, disk
from checks.testing import Bench


def test_a_bench_runs_a_probe_s_functions_and_programs(node):
    paths = Paths(procfs=str(node.procfs))
    verdict = Bench(disk.CHECK, paths=[str(node.root), "/no/such"], min_free_percent=0).run(paths)
    assert (verdict.status, verdict.findings[0].subject) == ("fail", "/no/such")
    assert Bench(command.CHECK, command=["sh", "-c", "echo full; exit 2"]).run().findings[0].detail == "full"
    assert Bench(command.CHECK, command=["sh", "-c", "kill $$"]).run().findings[0].reason == "CRASHED"
    assert Bench(command.CHECK, command=["/no/such"]).run().findings[0].reason == "MISCONFIGURED"


def mistyped(step: Step, argument: None) -> int:
    return "seven"


@pytest.mark.parametrize(
    ("probe", "problem"),
    [
        (lambda context, settings: context.call(mistyped, None), "Expected `int`"),
        (lambda context, settings: context.call(lambda step, argument: 1, None), "not at module level"),
        (lambda context, settings: context.launch(["true"]), "has no context.launch"),
    ],
)
def test_a_bench_refuses_what_would_not_work_in_a_child_or_what_it_cannot_do(probe, problem):
    with pytest.raises(Exception, match=problem):
        Bench(structs.replace(disk.CHECK, probe=probe)).run()
