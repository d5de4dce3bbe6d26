"""Bring the node's state in Slurm into line with its prolog gate, once.

This is the step that the agent takes by itself with [slurm] manage = true. Exit code: 0, or 3 if Slurm
could not be asked.
"""

import argparse
import os
from urllib.parse import quote

from agent import display
from agent.cli.arguments import add_config, add_json
from agent.cli.commands import _agent
from agent.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync"])
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    name = os.environ.get("SLURMD_NODENAME", "")
    step = _agent.perform(
        arguments.config,
        "slurm/sync",
        None,
        lambda parts: parts.link.sync(name),
        query=f"?node={quote(name)}",
    )
    if arguments.json:
        display.print_json(step)
    else:
        print(printable(f"{step['move']}: {step['why']}"))
    return 0
