"""Show what happened on this node, oldest first.

It lists findings as they came and went, gate denials, drains and operators' actions. With --job it shows what
happened while that job ran, and says whether the hardware was at fault.

Examples:
    # See the last two hours
    healthctl history --since 2h
    # List the drains for hardware faults
    healthctl history --kind drain
    # Find out whether this node made a job fail
    healthctl history --job 4211
"""

import argparse
import os
import time

from agent import display
from agent.cli.arguments import add_config, add_json, duration, names, unicode
from agent.cli.hidden_state import why_state_is_hidden
from agent.config import files
from agent.errors import UsageError
from agent.text import printable
from agent.tools import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST = 1_000_000
_JOBS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", type=unicode, metavar="CHECK", help="only the events of this check")
    parser.add_argument("--since", type=duration, metavar="TIME", help="only this far back, such as 2h")
    parser.add_argument("--job", type=unicode, metavar="ID", help="only the events of this Slurm job")
    parser.add_argument(
        "--kind",
        type=names,
        default=[],
        metavar="KIND,...",
        help="only these kinds: status, finding, gate, slurm, drain, operator, agent, job",
    )
    parser.add_argument(
        "--limit", type=int, default=200, metavar="N", help="only the newest N events (default: 200)"
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.limit <= _MOST:
        raise UsageError(f"--limit must be between 1 and {_MOST}")
    if arguments.kind:
        from agent.state.entries import KINDS

        if unknown := [kind for kind in arguments.kind if kind not in KINDS]:
            raise UsageError(f"no kind of event is named {unknown[0]}; there are: {', '.join(KINDS)}")
    events = read(
        arguments.config,
        check=arguments.check,
        since=time.time() - arguments.since if arguments.since else 0,
        job=arguments.job,
        kinds=arguments.kind,
        limit=arguments.limit,
    )
    if arguments.json:
        display.print_json(events)
        return 0
    # A change of status says nothing more than the findings that came and went in the same run.
    explained = {(event["check"], event["run_id"]) for event in events if event["kind"] == "finding"}
    for event in events:
        if not (event["kind"] == "status" and (event["check"], event["run_id"]) in explained):
            print(printable(_line(event, arguments.job)))
    if arguments.job is not None:  # whatever the other flags leave out still counts
        print(printable(_verdict(arguments.job, read(arguments.config, job=arguments.job, limit=_MOST))))
    return 0


def _line(event: "dict[str, Any]", job: str | None) -> str:
    check = event["check"] if event["kind"] in ("finding", "drain") else ""
    what = " ".join(filter(None, [event["name"], check, event["status"]]))
    tags = {
        "who": event["who"],
        "job": event["job"] or _some(event.get("jobs", []), job),
        "just_after_job": _some(event.get("ended_jobs", []), job),
        "run_id": event["run_id"],
    }
    shown = "".join(f" {key}={value}" for key, value in tags.items() if value)
    return f"{display.local_time(event['at'])} {event['kind']:8} {what}: {event['text']}{shown}"


def _some(jobs: list[str], wanted: str | None) -> str:
    shown = sorted(jobs, key=lambda job: job != wanted)[:_JOBS_SHOWN]
    return ",".join(shown) + (",..." if len(jobs) > len(shown) else "")


def _verdict(job: str, events: "Any") -> str:
    import msgspec

    from agent.record import verdict

    judged = verdict.judge(msgspec.convert(events, list[verdict.Event]))
    line = f"job {job}: {judged.verdict.upper()}: {verdict.VERDICTS[judged.verdict][1]}"
    if judged.verdict == "unknown":
        return f"{line}. healthctl fleet --job {job} asks all of the job's nodes"
    worst = [
        e.finding for e in judged.events if e.finding and verdict.rank(e) == verdict.rank(judged.events[0])
    ]
    markers = [f"{about.code}[{about.reason}] {about.subject}" for about in worst]
    line += f": {', '.join(list(dict.fromkeys(map(str.strip, markers)))[:3])}" if markers else ""
    return line + (" (it is still running)" if judged.running else "")


def read(config_file: str | None, **query: "Any") -> "Any":
    """From the agent, which also has what it could not save; else from the state file."""
    try:
        events = client.post(config_file, "/v1/history", query)
    except client.UnreachableError as unreachable:
        hidden = why_state_is_hidden(files.locate(config_file)["state_dir"])
        if hidden or isinstance(unreachable, client.ForbiddenError):
            return _read_over_tcp(config_file, query)
        events = _read_here(config_file, query, unreachable)
    return [event | {"at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(event["at"]))} for event in events]


def _read_over_tcp(config_file: str | None, query: "dict[str, Any]") -> "Any":
    from urllib.parse import urlencode

    asked = {key: query[key] for key in ("check", "since", "job") if query.get(key) is not None}
    asked["kind"] = ",".join(query.get("kinds", ()))
    events: list[Any] = []
    while len(events) < query["limit"]:
        asked["limit"] = min(1000, query["limit"] - len(events))
        try:
            page = client.get_over_tcp(config_file, f"/v1/history?{urlencode(asked)}")
        except UsageError as error:
            raise UsageError(f"this user may read the history only over TCP: {error}") from None
        events[:0] = page["events"]
        if not (page["older"] and page["events"]):
            break
        asked["before"] = page["older"]
    return events


def _read_here(config_file: str | None, query: "dict[str, Any]", unreachable: UsageError) -> "Any":
    import asyncio

    import msgspec

    from agent.state import database
    from agent.state.entries import Query
    from agent.state.store import Store
    from checks.contract.judging import plain

    store = Store(files.locate(config_file)["state_dir"])
    if store.unreadable:
        raise UsageError(f"cannot read the history in {store.folder}: {store.unreadable}")
    if not os.path.exists(f"{store.folder}/{database.FILE}"):
        raise UsageError(
            f"this node has no history in {store.folder}, and there is {unreachable}. "
            "For other nodes' history, run healthctl fleet --job ID or --since TIME"
        )
    return plain(asyncio.run(store.history(msgspec.convert(query, Query))))
