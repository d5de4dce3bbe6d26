import asyncio
import random

import pytest
from msgspec import structs

from agent.config.schema import SlurmTable
from agent.drain import jobs, telling
from agent.errors import SlurmError
from agent.events.kinds import FindingRaised
from agent.gates.brief import brief
from agent.text import drain_reason
from checks.contract.findings import TIMEOUT
from checks.vast.reasons import HUNG, NOT_MOUNTED
from tests.agent.record.scene import BROKEN, play, xid

MANAGED = "[checks.xid]\n[slurm]\nmanage = true"


class Controller:
    """One job, and Slurm's answers about it. tests/lab/test_jobs.py has the real ones."""

    def __init__(self, monkeypatch, size, comment=""):
        self.job = jobs.Job("7", "7", "RUNNING", size, 0, "", comment)
        self.reads = self.writes = self.failures = 0
        self.messages = []
        for name in ("read", "set_admin_comment", "notify"):
            monkeypatch.setattr(jobs, name, getattr(self, name))
        for name, seconds in {
            "_TURN_SECONDS": 0.02,
            "_VERIFY_SECONDS": 0.02,
            "_SHARED_SECONDS": 0.05,
        }.items():
            monkeypatch.setattr(telling, name, seconds)
        monkeypatch.setattr(telling, "_RETRY_SECONDS", (0.01,))
        monkeypatch.setattr(telling, "random", random.Random(1))

    async def read(self, children, table, job):
        self.reads += 1
        if self.reads <= self.failures:
            raise SlurmError("squeue gave no answer")
        seen = self.job
        await asyncio.sleep(0)
        return [seen]

    async def set_admin_comment(self, children, table, job, comment):
        self.writes += 1
        self.job = structs.replace(self.job, admin_comment=comment)

    async def notify(self, children, table, job, message):
        self.messages.append(message)


def raise_on(node, count, *findings, config=MANAGED, waived=""):
    """`count` agents hear of these findings at once, and do all that they will."""

    async def story(scene):
        for number in range(count):
            table = SlurmTable(node=f"n{number}")
            telling.Teller(scene.node, lambda table=table: table).follow(failures=True)
        for finding in findings:
            before = asyncio.all_tasks()
            scene.publish(
                FindingRaised(check="xid", finding=finding, hardware=True, jobs=["7"], waived=waived)
            )
            await asyncio.gather(*asyncio.all_tasks() - before)

    node.configure(config)
    play(node, story)


def test_a_job_is_told_once_after_what_others_wrote_though_the_first_try_fails(node, monkeypatch):
    slurm = Controller(monkeypatch, 1, "billing=7\nsecond line")
    slurm.failures = 1
    raise_on(node, 1, xid(79), xid(79))
    assert len(slurm.messages) == 1
    assert slurm.job.admin_comment == f"billing=7\nsecond line; {slurm.messages[0]}"


def test_nodes_that_overwrite_each_other_all_end_up_in_the_comment(node, monkeypatch):
    slurm = Controller(monkeypatch, 3)
    monkeypatch.setattr(telling, "_TURN_SECONDS", 0)
    raise_on(node, 3, xid(79))
    assert slurm.writes > 3
    assert sorted(slurm.job.admin_comment.split("; ")) == sorted(slurm.messages)
    assert len(slurm.messages) == 3


def test_an_outage_under_a_large_job_costs_about_one_question_a_node(node, monkeypatch):
    slurm = Controller(monkeypatch, 500)
    raise_on(node, 500, HUNG("/vast", "/vast gave no answer in 10 s"))
    assert slurm.job.admin_comment.count("healthctl:") == 1
    assert slurm.writes < 100
    assert slurm.reads <= 2 * 500 + slurm.writes


@pytest.mark.parametrize(
    ("finding", "how"),
    [
        (BROKEN, {}),
        (xid(31, status="warn"), {}),
        (xid(79), {"waived": "silenced"}),
        (xid(79), {"config": "[checks.xid]"}),
    ],
)
def test_slurm_is_not_asked_for_less_than_a_failure_that_counts(node, monkeypatch, finding, how):
    slurm = Controller(monkeypatch, 1)
    raise_on(node, 1, finding, **how)
    assert slurm.reads == 0


def test_squeue_s_rows_are_read_whatever_a_comment_holds():
    assert jobs.parse("5|2_3|RUNNING|2|0|n[1-2]|a|b\nc\n2|2_4|PENDING|1-4|1||(null)\n") == [
        jobs.Job("5", "2_3", "RUNNING", 2, 0, "n[1-2]", "a|b\nc"),
        jobs.Job("2", "2_4", "PENDING", 1, 1, "", ""),
    ]


@pytest.mark.parametrize(
    ("finding", "detail", "left"),
    [
        (
            xid(79),
            "GPU 0009:06:00.0: It fell (index 1, GPU-5ca1ab1e-0000-4000-8000-000000000001, serial 165): "
            '"NVRM: Xid (PCI:0009:06:00): 79, pid=4242" (2 records, the last at 7 s after boot)',
            "GPU 0009:06:00.0: It fell (index 1, serial 165)",
        ),
        (xid(79), "GPU 1 is lost (GPU-5ca1ab1e-0000-4000-8000-000000000001)", "GPU 1 is lost"),
        (xid(79), '"EDAC MC0: 1 UE on DIMM#0" (at 70 s after boot)', "'EDAC MC0: 1 UE on DIMM#0'"),
        (HUNG("/vast1", ""), "/vast1 gave no answer to stat in 10.2 s (pid 7, state D)", "/vast1"),
        (NOT_MOUNTED("/vast1", ""), "/vast1 is not a mount point", "/vast1 is not a mount point"),
        (
            TIMEOUT("", ""),
            "the probe timed out at open after 11.5 s (pid 7, state S)",
            "the probe timed out at open",
        ),
    ],
)
def test_a_drain_reason_says_what_and_where_and_nothing_that_differs_between_nodes(finding, detail, left):
    assert (
        drain_reason(str(brief(structs.replace(finding, detail=detail)))) == f"hc: {finding.marker}: {left}"
    )
