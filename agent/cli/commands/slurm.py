"""Drain or return this node in Slurm, as its checks require.

It follows the prolog gate, and takes one step. With manage = true under [slurm] in the config, the agent does
this by itself.

Exit code: 0, or 3 if Slurm could not be asked.

Examples:
    # Update the node's state in Slurm now
    healthctl slurm sync
"""

import argparse
import os
from urllib.parse import quote

from agent import display
from agent.cli.arguments import add_config, add_json
from agent.cli.commands import _agent
from agent.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync"], help="make Slurm's state of the node agree with the gate")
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
