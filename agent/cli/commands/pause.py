"""Take the maintenance lease, for a GPU reset or a driver upgrade.

Waits for running probes, starts no new ones and closes the gates. It outlasts a reboot, and ends with the
validate gate, at healthctl resume or when its time is up.
"""

import argparse

from agent.cli.arguments import duration
from agent.cli.commands._acting import act, add_why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="seconds", type=duration, required=True, metavar="TIME", help="such as 10m"
    )
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    return act(arguments, "pause", seconds=arguments.seconds)
