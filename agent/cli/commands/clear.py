"""Make a check forget a fault or a missing part, once it has been dealt with.

The check then looks again, so what the hardware still reports stays. Exit code: 0, or 2 if it still fails.
"""

import argparse

from agent.cli.arguments import unicode
from agent.cli.commands._acting import act, add_why
from agent.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "check", type=unicode, metavar="CHECK", help="a check, or node for the node's count of drains"
    )
    parser.add_argument(
        "--subject", type=unicode, metavar="SUBJECT", help="only this one, such as a PCI address"
    )
    add_why(parser, required=True)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.why.strip():
        raise UsageError("--why needs a few words, for whoever reads the history")
    return act(arguments, "clear", check=arguments.check, subject=arguments.subject)
