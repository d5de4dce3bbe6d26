"""Show status changes, gate denials, drains and operators' actions, oldest first."""

import argparse
import time

from agent import display
from agent.cli.arguments import add_config, add_json, duration, unicode
from agent.config import files
from agent.errors import UsageError
from agent.text import printable
from agent.tools import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", type=unicode, metavar="NAME", help="only this check's")
    parser.add_argument("--since", type=duration, metavar="TIME", help="only this far back, such as 2h")
    parser.add_argument("--job", type=unicode, metavar="ID", help="only this Slurm job's")
    parser.add_argument("--limit", type=int, default=200, metavar="N", help="the newest N (default 200)")
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.limit <= 1_000_000:
        raise UsageError("--limit must be between 1 and 1000000")
    since = time.time() - arguments.since if arguments.since else 0
    events = read(
        arguments.config, check=arguments.check, since=since, job=arguments.job, limit=arguments.limit
    )
    if arguments.json:
        display.print_json(events)
        return 0
    for event in events:
        what = " ".join(filter(None, [event["name"], event["status"]]))
        tags = "".join(f" {key}={event[key]}" for key in ("who", "job", "run_id") if event[key])
        print(printable(f"{event['at']} {event['kind']:8} {what}: {event['text']}{tags}"))
    return 0


def read(config_file: str | None, **query: "Any") -> "Any":
    """From the agent, which also has what it could not save; else from the state file."""
    try:
        events = client.post(config_file, "/v1/history", query)
    except client.UnreachableError:
        events = _read_here(config_file, query)
    return [event | {"at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(event["at"]))} for event in events]


def _read_here(config_file: str | None, query: "dict[str, Any]") -> "Any":
    import asyncio

    from agent.state.database import Query
    from agent.state.store import Store
    from checks.contract.judging import plain

    store = Store(files.locate(config_file)["state_dir"])
    if store.unreadable:
        raise UsageError(f"cannot read the history in {store.folder}: {store.unreadable}")
    return plain(asyncio.run(store.history(Query(**query))))
