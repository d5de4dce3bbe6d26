"""Show what the processes of a hung job are doing.

It also lists this node's recent findings. It only reads /proc, so the job is not disturbed.

Exit code: 0, or 3 if there is no such process.

Examples:
    # Look at a job's processes on this node
    healthctl diagnose --job 4211
    # Watch two processes for five seconds
    healthctl diagnose 3032 3033 --watch 5s
"""

import argparse
import contextlib
import os
import time

from agent import display
from agent.cli.arguments import add_config, add_json, duration
from agent.cli.commands import _agent, history
from agent.errors import UsageError
from agent.text import printable, span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from agent.tools.diagnose import Process

_RECENT = 20
_UNWELL = ("warn", "error", "fail")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pids", nargs="*", type=int, metavar="PID", help="the processes to look at")
    parser.add_argument("--job", metavar="ID", help="all of this Slurm job's processes on this node")
    parser.add_argument(
        "--watch", type=duration, default=1, metavar="TIME", help="how long to watch them (default: 1s)"
    )
    parser.add_argument(
        "--since",
        type=duration,
        default=86400,
        metavar="TIME",
        help="list findings this far back (default: 1d)",
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from msgspec import structs

    from agent.tools import diagnose

    if bool(arguments.pids) == bool(arguments.job):
        raise UsageError("give either PIDs or --job ID")
    procfs = _procfs(arguments.config)
    pids = list(dict.fromkeys(arguments.pids)) or diagnose.pids_of_job(arguments.job, procfs)
    if not (processes := diagnose.examine(pids, procfs, arguments.watch)):
        wanted = f"of job {arguments.job}" if arguments.job else " or ".join(map(str, pids))
        raise UsageError(f"no living process {wanted} is visible on this node")
    conclusion = diagnose.conclude(processes)
    report = {
        "schema": 1,
        "node": os.uname().nodename,
        "job": arguments.job,
        "processes": [structs.asdict(process) for process in processes],
        "gone": sorted(set(arguments.pids) - {process.pid for process in processes}),
        "suspects": conclusion.suspects,
        "conclusion": conclusion.text,
        **_findings(arguments.config, arguments.since),
    }
    if arguments.json:
        display.print_json(report)
    else:
        _show_processes(processes, report)
        _show_findings(report, arguments.since)
    return 0


def _procfs(config_file: str | None) -> str:
    """A config that is broken, or closed to this user, is no reason to leave a job undiagnosed."""
    from agent.engine.configuration import read_config

    try:
        return read_config(config_file).paths.procfs
    except UsageError:
        if config_file:
            raise
        return "/proc"


def _findings(config_file: str | None, seconds: float) -> "dict[str, Any]":
    """Each is None where it could not be read, which is not the same as there being none."""
    current = recent = None
    with contextlib.suppress(UsageError):
        checks = _agent.latest_report(config_file)["checks"]
        current = [f for check in checks for f in check["findings"] if f["status"] in _UNWELL]
    with contextlib.suppress(UsageError):
        recent = [
            {key: event[key] for key in ("at", "check", "status", "text")}
            for event in history.read(config_file, since=time.time() - seconds, limit=10_000)
            if event["kind"] == "status" and event["status"] in _UNWELL
        ][-_RECENT:]
    return {"findings": current, "history": recent}


def _show_processes(processes: "list[Process]", report: "dict[str, Any]") -> None:
    print(f"{'PID':>8} {'RANK':>5}  {'NAME':16} STATE  CPU  {'WAIT CHANNEL':24} DOING")
    for p in processes:
        start = f"{p.pid:8} {'-' if p.rank is None else p.rank:>5}  {printable(p.name):16} {p.state:4}"
        print(f"{start} {p.busy:5.0%}  {printable(p.wait_channel) or '-':24} {p.doing}")
        if p.hang == "driver" and p.kernel_stack:
            print(f"{'':16}{' < '.join(p.kernel_stack[:8])}")
    if report["gone"]:
        print(f"Ended or not visible: {', '.join(map(str, report['gone']))}")
    print(f"\n{report['conclusion']}\n")


def _show_findings(report: "dict[str, Any]", seconds: float) -> None:
    def section(title: str, lines: list[str], otherwise: str) -> None:
        print(f"{title}:", *lines or [otherwise], sep="\n  " if lines else " ")

    current, recent = report["findings"], report["history"]
    section(
        "Findings now",
        [f"{finding['status'].upper()} {display.finding_text(finding)}" for finding in current or ()],
        "unknown, since the agent does not answer" if current is None else "none",
    )
    section(
        f"In the last {span(seconds)}",
        [printable(f"{event['at']} {event['status'].upper()} {event['text']}") for event in recent or ()],
        "unknown, since the history cannot be read" if recent is None else "none",
    )
