"""Run checks now (default: all passive ones).

They run through the agent if it is reachable, and in this process if it is not or if any flag below but
--json is given. Exit code: 0 pass or skip, 1 warn, 2 fail, 3 error.
"""

import argparse
import contextlib

from agent import display
from agent.cli.arguments import add_config, add_json, duration, own_job
from agent.tools import client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="a check's name or type")
    add_json(parser)
    add_config(parser)
    parser.add_argument("--local", action="store_true", help="do not ask the agent")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the named check; the value is TOML, or else a string",
    )
    parser.add_argument("--budget", type=duration, metavar="SECONDS", help="the deadline of the whole run")
    # Several are taken only to be refused, or all but the last would pass unread.
    parser.add_argument(
        "--log",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="judge one saved kernel log (- for standard input)",
    )
    parser.add_argument(
        "--replay",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="judge snapshots again, under --config or else their own, and probe nothing",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.replay:
        from agent.cli import replay

        return replay.run(arguments)
    report = None
    with display.Watch(as_json=arguments.json) as watch:
        if not (arguments.local or arguments.config or arguments.set or arguments.budget or arguments.log):
            with contextlib.suppress(client.UnreachableError):
                report = client.post(
                    None, "/v1/check", {"names": arguments.names}, job=own_job(), watch=watch
                )
        if report is None:
            from agent.cli import adhoc

            report = adhoc.check(arguments, watch)
    # A saved log is not this node's.
    return display.show_report(
        report, as_json=arguments.json, coverage=not arguments.names, heading=not arguments.log
    )
