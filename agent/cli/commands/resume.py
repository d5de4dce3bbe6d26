"""End a pause, and test the node with the validate gate.

Exit code: 0, or 2 if validate denies.

Examples:
    # After maintenance
    healthctl resume --why "driver upgraded"
"""

import argparse

from agent.cli.commands._acting import act, add_why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    return act(arguments, "resume")
