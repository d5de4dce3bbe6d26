"""Look at this healthy node and print a config for its kind.

The config is tried here before it is printed. Nothing is written, and no load is run. Exit code: 0 if it
passes or only warns, 2 if it fails here, 3 if a part of the node could not be checked.
"""

import argparse

from agent import display
from agent.cli.arguments import add_config, duration, own_job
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
    import msgspec

    from agent.daemon import local
    from agent.tools.init.trial import Proposal, propose, starting_config

    proposed = local.run(
        starting_config(arguments.config),
        lambda parts: propose(parts.node, parts.monitor, arguments.budget, own_job()),
        state="none",
    )
    proposal = msgspec.convert(proposed, Proposal)
    print(proposal.text, end="")
    for trouble in proposal.troubles:
        display.complain(trouble)
    if proposal.status not in ("fail", "error"):
        return 0
    display.complain("this config is unproven; mend the above and run init again")
    return EXIT_CODES[proposal.status]
