"""Run checks now, and show their results.

With no CHECK it runs all passive checks, which are safe beside jobs. An active check, such as all_reduce, puts
load on the hardware and runs only if you name it.

The agent runs the checks if it answers. If it does not, or with any option but --json, this command runs them
itself.

Exit code: 0 pass or skip, 1 warn, 2 fail, 3 error (a check could not run).

Examples:
    # Run all passive checks
    healthctl check
    # Check one NFS mount, with no config
    healthctl check vast --set path=/data
    # Look for GPU faults in a saved kernel log
    healthctl check xid --log /var/log/kern.log
    # See what a new config would say of saved snapshots
    healthctl check --config new.toml --replay snapshots/*.json
"""

import argparse
import contextlib

from agent import display
from agent.cli.arguments import add_config, add_json, duration, own_job
from agent.tools import client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="CHECK", help="a check's name or type; healthctl explain lists the types"
    )
    add_json(parser)
    add_config(parser)
    parser.add_argument(
        "--local", action="store_true", help="run the checks in this process, without the agent"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting of CHECK for this run; VALUE is TOML or plain text",
    )
    parser.add_argument(
        "--budget", type=duration, metavar="TIME", help="the time limit for the whole run, such as 30s"
    )
    # Several are taken only to be refused, or all but the last would pass unread.
    parser.add_argument(
        "--log",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="read one saved kernel log in place of this node's (- for standard input)",
    )
    parser.add_argument(
        "--replay",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="check saved snapshots in place of this node, with their own config or --config",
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
