"""Show the agent's latest results for this node.

It runs no check, so it is safe at any time.

Exit code: 0 pass or skip, 1 warn, 2 fail, 3 error or no agent.

Examples:
    # See what is wrong, and what to do about it
    healthctl status
    # The same for a script
    healthctl status --json
"""

import argparse

from agent import display
from agent.cli.arguments import add_config, add_json
from agent.cli.commands import _agent
from agent.errors import UsageError
from agent.tools import client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        report = _agent.latest_report(arguments.config)
    except client.UnreachableError as error:
        raise UsageError(f"{error}. Start it with healthctl serve, or run healthctl check") from None
    return display.show_report(report, as_json=arguments.json)
