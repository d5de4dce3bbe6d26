"""Take the maintenance lease, for a GPU reset or a driver upgrade.

Waits for running probes, starts no new ones and closes the gates; the kernel log is still read. It outlasts a
reboot, and ends with the validate gate, at healthctl resume or when its time is up.
"""

import argparse

from agent.cli.arguments import duration
from agent.cli.commands._acting import act, add_why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="seconds", type=duration, required=True, metavar="TIME", help="such as 10m"
    )
    parser.add_argument(
        "--when-idle",
        action="store_true",
        help="close the gates now, and wait for running jobs to end; TIME counts from then",
    )
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    # Sent only if given, since an older agent refuses a field that it does not know.
    when_idle = {"when_idle": True} if arguments.when_idle else {}
    return act(arguments, "pause", seconds=arguments.seconds, **when_idle)
