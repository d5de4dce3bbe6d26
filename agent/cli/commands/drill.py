"""Fake a failure, to test draining and alerts.

Every gate denies with MAINTENANCE[DRILL] until the time is up. Watch that Slurm drains the node, that the alert
arrives and that the node returns.

Examples:
    # Fail for five minutes
    healthctl drill --for 5m --why "testing the alerts"
    # End it early
    healthctl drill --stop
"""

import argparse

from agent.cli.arguments import duration
from agent.cli.commands._acting import act, add_why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    term = parser.add_mutually_exclusive_group(required=True)
    term.add_argument(
        "--for", dest="seconds", type=duration, default=0, metavar="TIME", help="how long, such as 2m"
    )
    term.add_argument("--stop", action="store_true", help="end the drill now")
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    return act(arguments, "drill", seconds=arguments.seconds)
