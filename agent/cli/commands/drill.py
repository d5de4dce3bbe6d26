"""Close the gates with a labelled fake failure, to prove drain, alert and return."""

import argparse

from agent.cli.arguments import duration
from agent.cli.commands._acting import act, add_why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    term = parser.add_mutually_exclusive_group(required=True)
    term.add_argument("--for", dest="seconds", type=duration, default=0, metavar="TIME", help="such as 2m")
    term.add_argument("--stop", action="store_true", help="end the drill now")
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    return act(arguments, "drill", seconds=arguments.seconds)
