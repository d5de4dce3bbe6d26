"""Bring the node's state in Slurm into line with its prolog gate, once.

This is the step that the agent takes by itself with [slurm] manage = true. Exit code: 0, or 3 if Slurm
could not be asked.
"""

import argparse

from agent import client, display
from agent.commands import add_config, add_json
from agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync"])
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        step = client.post(arguments.config, "/v1/slurm/sync")
    except client.UnreachableError:
        step = _sync_locally(arguments.config)
    if arguments.json:
        display.print_json(step)
    else:
        print(printable(f"{step['move']}: {step['why']}"))
    return 0


def _sync_locally(config_file: str | None) -> "Any":
    from agent import local
    from agent.config.last_good import load_or_last_good
    from agent.gates import Gates
    from agent.slurm.follower import Follower

    config, rejection = load_or_last_good(config_file)
    return local.run(
        config,
        lambda monitor: Follower(Gates(monitor)).sync(),
        state="write",
        gating=True,
        rejection=rejection,
    )
