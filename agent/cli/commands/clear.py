"""Forget a fault or a missing part, after the repair.

The check then runs again, so a fault that the hardware still reports stays.

Exit code: 0, or 2 if the check still fails.

Examples:
    # Forget the Xid errors of one GPU
    healthctl clear xid --subject 0009:06:00.0 --why "GPU replaced"
    # Reset the node's count of drains, which ends REPEAT_OFFENDER
    healthctl clear node --why "tray replaced"
"""

import argparse

from agent.cli.arguments import unicode
from agent.cli.commands._acting import act, add_why
from agent.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "check",
        type=unicode,
        metavar="CHECK",
        help="a check's name, node for the node's count of drains, or collective for that command's verdict",
    )
    parser.add_argument(
        "--subject", type=unicode, metavar="PART", help="only this part, such as a GPU's PCI address"
    )
    add_why(parser, required=True)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.why.strip():
        raise UsageError("--why needs a few words, for whoever reads the history")
    return act(arguments, "clear", check=arguments.check, subject=arguments.subject)
