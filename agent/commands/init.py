"""Look at this healthy node and print a config for its kind.

The config is tried here before it is printed. Nothing is written, and no load is run. Exit code: 0 if it
passes or only warns, 2 if it fails here, 3 if a part of the node could not be checked.
"""

import argparse

from agent import display
from agent.commands import add_config, duration
from agent.text import EXIT_CODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=duration,
        default=15.0,
        metavar="SECONDS",
        help="how long to wait for a slow device or share (default 15)",
    )
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.init.trial import propose

    proposal = propose(arguments.config, arguments.budget)
    print(proposal.text, end="")
    for trouble in proposal.troubles:
        display.complain(trouble)
    if proposal.status not in ("fail", "error"):
        return 0
    display.complain("this config is unproven; mend the above and run init again")
    return EXIT_CODES[proposal.status]
