import asyncio
import contextlib
import json
import sqlite3
import time

import pytest

from agent.daemon.http.history import HistoryPages
from agent.daemon.http.page import Page
from agent.errors import UsageError
from agent.record.jobs import RunningJobs
from agent.state import database, entries
from agent.state.entries import HistoryEntry, Query
from agent.tasks import Tasks
from checks.vast.reasons import HUNG
from tests.agent.record.scene import BROKEN, CHECKS, GPU0, GPU1, play, xid
from tests.node import eventually
from tests.standins.nvml import install_gpus


@pytest.fixture(autouse=True)
def configured(node):
    node.configure(CHECKS)


async def findings(scene):
    return [(e.name, e.finding.reason, e.jobs) for e in await scene.history(kinds=("finding",))]


def test_each_finding_is_raised_once_and_gone_once_with_the_jobs_of_the_moment(node):
    async def first_life(scene):
        scene.prolog("1")
        scene.result(xid(119))
        scene.prolog("2")
        scene.result(xid(119), xid(48, GPU1))
        scene.epilog("1")

    async def second_life(scene):
        scene.result(xid(119), xid(48, GPU1))
        scene.result(BROKEN)  # which does not show that the faults are gone
        scene.result(xid(48, GPU1))
        return await findings(scene)

    play(node, first_life)
    assert play(node, second_life) == [
        ("raised", "119", ("1",)),
        ("raised", "48", ("1", "2")),
        ("raised", "TIMEOUT", ("2",)),
        ("gone", "TIMEOUT", ("2",)),
        ("gone", "119", ("2",)),
    ]


def test_a_job_is_judged_by_what_happened_under_it(node):
    async def story(scene):
        for job, found in {
            "clean": [],
            "hardware": [xid(79)],
            "fault": [HUNG("/vast", "no answer")],
            "warned": [xid(31, status="warn")],
            "unchecked": [BROKEN],
        }.items():
            scene.prolog(job)
            scene.result(*found)
            scene.epilog(job)
            scene.result()
        scene.prolog("denied", admits=False, check="xid", finding=xid(79))
        scene.epilog("denied")
        scene.epilog("unknown")
        for job in ("clean", "hardware", "fault", "warned", "unchecked", "denied", "unknown"):
            assert await scene.verdict(job) == job
        assert await scene.verdict("79") == await scene.verdict("clea") == "unknown"

        scene.prolog("killed")
        scene.epilog("killed")
        scene.result(xid(48))  # at the first look after it
        scene.prolog("waived", check="xid", finding=xid(48), waived="silenced")
        assert await scene.verdict("killed") == await scene.verdict("waived") == "hardware"
        assert await scene.verdict("clean") == "clean"

    play(node, story)


def test_a_job_whose_hooks_found_no_agent_is_found_and_later_missed(node):
    node.write("proc/70/comm", "slurmstepd\n")
    node.write("proc/70/cmdline", "slurmstepd: [7.batch]")

    async def first_life(scene):
        for job in ("5", "6"):
            scene.prolog(job)
        scene.result(xid(79))
        await scene.parts.running_jobs.look()
        assert await scene.verdict("7") == "hardware"

    async def second_life(scene):
        async def allocated(children):
            return {"6", "7"}

        jobs = RunningJobs(scene.node, allocated)
        await jobs.look()
        assert jobs.running() == ["6", "7"]

    async def after_a_reboot(scene):
        watching = asyncio.create_task(scene.parts.running_jobs.watch())
        await asyncio.sleep(0)
        watching.cancel()
        return (await scene.history(job="6"))[-1].text

    play(node, first_life)
    play(node, second_life)
    node.reboot()
    assert play(node, after_a_reboot) == "the node rebooted before the agent saw its epilog"


def test_a_stream_of_jobs_starts_no_write_and_pushes_out_no_fault(node, monkeypatch):
    monkeypatch.setattr(entries, "ROWS", 5)
    monkeypatch.setattr(entries, "ROUTINE_ROWS", 20)

    async def story(scene):
        scene.result(xid(79))
        scene.prolog("first", check="xid", finding=xid(79), waived="silenced")
        await scene.store.flush()
        await asyncio.sleep(0)
        tasks = asyncio.all_tasks()
        scene.prolog("second", check="xid", finding=xid(79), waived="silenced")
        assert asyncio.all_tasks() <= tasks
        for job in map(str, range(100)):
            scene.prolog(job, check="xid", finding=xid(79), waived="silenced")
            scene.epilog(job)
        assert [entry.kind for entry in await scene.history()] == ["status", "finding", "gate"]
        assert [entry.name for entry in await scene.history(job="99")] == ["prolog", "start", "end"]
        assert await scene.verdict("0") == "unknown"

    play(node, story)


def test_pages_give_every_entry_once_and_in_order(node):
    async def story(scene):
        for number in range(7):
            scene.prolog(str(number))
            scene.result(xid(number))
            scene.epilog(str(number))
        whole = [(e.kind, e.name, e.job, e.text) for e in await scene.history(kinds=("job", "finding"))]
        pages, paged, asked = HistoryPages(scene.node), [], {"kind": "job,finding", "limit": "4"}
        while asked:
            page = await pages.page(asked)
            paged[:0] = [(e["kind"], e["name"], e["job"], e["text"]) for e in page["events"]]
            asked = page["older"] and asked | {"before": page["older"]}
        assert paged == whole
        assert [name for _, name, _, _ in whole[:7]] == [
            "start",
            "raised",
            "end",
            "start",
            "gone",
            "raised",
            "end",
        ]
        for name, value in [
            ("limit", "1001"),
            ("since", "nan"),
            ("before", "7"),
            ("kind", "x"),
            ("jobs", "1"),
        ]:
            with pytest.raises(UsageError, match=name):
                await pages.page({name: value})

    play(node, story)


def test_a_password_that_an_earlier_release_recorded_does_not_reach_tcp(node):
    node.configure('[checks.bmc]\ntype = "command"\ncommand = ["ipmitool", "-P", "hunter2", "sdr"]')

    async def story(scene):
        text, parts = "ipmitool -P hunter2 sdr is not in PATH", scene.parts
        for kind in ("status", "gate", "slurm"):
            scene.store.append(HistoryEntry(time.time(), kind, "bmc", "error", text, check="bmc"))
        events = (await HistoryPages(scene.node).page({}))["events"]
        assert [event["text"] for event in events] == ["ipmitool -P REDACTED sdr is not in PATH"] * 3
        shown = await Page(scene.node, parts.gates, parts.reports, Tasks()).body()
        assert (b"REDACTED" in shown, b"hunter2" in shown) == (True, False)

    play(node, story)


def test_a_version_that_knows_only_format_2_can_still_read_and_write_the_file(tmp_path):
    columns = 'at, kind, name, status, text, run_id, job, who, "check"'
    insert = f"INSERT INTO history ({columns}) VALUES (4e9, 'status', ?, '', '', '', NULL, '', '')"
    with contextlib.closing(database.connect(str(tmp_path), create=True)) as file:
        file.execute(insert, ["before"])
        assert [entry.name for _, entry in entries.read(file, Query(kinds=("status", "job")))] == ["before"]
        database.write(file, {}, [HistoryEntry(time.time(), "finding", "upgraded", jobs=("7",))])
    with contextlib.closing(sqlite3.connect(tmp_path / database.FILE)) as file:
        assert file.execute("PRAGMA user_version").fetchone() == (2,)
        file.execute(insert, ["rolled back"])
        assert [entry.name for _, entry in entries.read(file, Query())] == [
            "before",
            "upgraded",
            "rolled back",
        ]


@pytest.mark.slow
def test_the_command_and_the_route_name_the_fault_that_hit_a_job(node):
    nowhere = node.healthctl("history", "--job", "1")
    assert (nowhere.returncode, "this node has no history" in nowhere.stderr) == (3, True)

    install_gpus(node, "gb300")
    token = node.write("token", "made-up-token\n")
    node.configure("[checks.xid]", agent=f'autodetect = false\ntoken_file = "{token}"')
    assert node.serve().gate(job=1) == "ADMIT"
    for gpu, number in ((GPU0, 119), (GPU1, 48)):
        node.log_kernel(f"NVRM: Xid (PCI:{gpu[:-2]}): {number}, pid=1, name=python3, it broke")
        eventually(lambda number=number: f"XID_ERROR[{number}]" in node.log())
    node.request("/v1/epilog?job=1", "POST")

    assert node.request("/v1/history", tcp=True)[0] == 401
    page = node.request(
        "/v1/history?job=1&kind=finding", tcp=True, headers={"Authorization": "Bearer made-up-token"}
    )
    assert [event["finding"]["serial"] for event in json.loads(page[1])["events"]] == [
        "1650000000000",
        "1650000000001",
    ]
    node.reboot()
    assert node.healthctl("history", "--job", "1").stdout.splitlines()[-1] == (
        f"job 1: HARDWARE: a part of the node failed: XID_ERROR[119] {GPU0}, XID_ERROR[48] {GPU1}"
    )
