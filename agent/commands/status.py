"""Show the agent's latest results, running nothing.

Exit code: 0 pass or skip, 1 warn, 2 fail, 3 error or no agent.
"""

import argparse
import os

from agent import client, display
from agent.commands import add_config, add_json
from agent.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        report = client.get(arguments.config, "/v1/report")
    except client.UnreachableError as unreachable:
        try:
            if os.geteuid() == 0:  # a job could have taken the port
                raise
            report = client.get_over_tcp(arguments.config, "/v1/report")
        except UsageError:
            raise UsageError(
                f"{unreachable}. Start it with healthctl serve, or run healthctl check"
            ) from None
    return display.show_report(report, as_json=arguments.json)
