"""Stop checks and keep new jobs off, for maintenance.

Use it before a GPU reset or a driver upgrade. It waits for running checks to end, and every gate denies. The
kernel log is still read. A pause lasts across a reboot. It ends with healthctl resume or when its time is up,
and the node must then pass the validate gate.

Examples:
    # Pause now
    healthctl pause --for 1h --why "driver upgrade"
    # Let the running jobs end first
    healthctl pause --for 30m --when-idle
"""

import argparse

from agent.cli.arguments import duration
from agent.cli.commands._acting import act, add_why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="seconds", type=duration, required=True, metavar="TIME", help="how long, such as 10m"
    )
    parser.add_argument(
        "--when-idle",
        action="store_true",
        help="deny new jobs now, and wait for running jobs to end; TIME counts from then",
    )
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    # Sent only if given, since an older agent refuses a field that it does not know.
    when_idle = {"when_idle": True} if arguments.when_idle else {}
    return act(arguments, "pause", seconds=arguments.seconds, **when_idle)
