"""Test collectives across a Slurm job's nodes, and name the bad one.

Run it once, inside an allocation of two whole nodes or more. It starts one rank for each GPU with srun,
verifies every element, and searches for the culprit if a group fails, hangs or is slow.
Exit code: 0 pass, 1 warn, 2 fail, 3 error, 130 interrupted.

Examples:
    # Test two racks, and have the agent of a bad node take it out of service
    salloc --nodes=36 --exclusive --gpus-per-node=4 healthctl collective --drain
    # Only the NICs of each rack, against a floor
    healthctl collective --scopes rack --paths nics --set min_busbw_gbps=180
"""

import argparse
import os
import sys
from typing import TypeVar

from agent import display
from agent.cli.arguments import add_config, add_json, duration, names, own_job
from agent.errors import UsageError
from agent.text import EXIT_CODES

T = TypeVar("T", bound=str)

_CHOICES = {
    "tests": ("TEST", "all_reduce, all_to_all (default: both)"),
    "paths": ("PATH", "nvlink, nics, rails, default (default: all that the nodes have)"),
    "scopes": ("SCOPE", "rack, pod, whole (default: all)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (word, text) in _CHOICES.items():
        parser.add_argument(f"--{flag}", type=names, action="extend", metavar=f"{word},...", help=text)
    parser.add_argument("--nodes", metavar="HOSTLIST", help="only these nodes of the job")
    parser.add_argument("--topology", metavar="FILE", help="a topology.conf, in place of Slurm's")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of all_reduce; the value is TOML, or else a string",
    )
    parser.add_argument(
        "--for", dest="long_run", type=duration, metavar="DURATION", help="keep each trial going this long"
    )
    parser.add_argument(
        "--beside-load", action="store_true", help="wait for a load, such as compute, and share its GPUs"
    )
    parser.add_argument("--drain", action="store_true", help="give the verdict to a blamed node's agent")
    parser.add_argument("--logs", metavar="DIR", help="keep the ranks' logs of each failed trial here")
    parser.add_argument("--node-side", action="store_true", help=argparse.SUPPRESS)
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.cli import adhoc
    from agent.daemon import local

    config = adhoc.configure(arguments.config, ["all_reduce"], [], None)
    if arguments.node_side:
        from agent.tools.collective.node_side import NodeSide

        local.run(config, lambda parts: NodeSide(parts.node).serve(), state="none")
        return 0

    from pathlib import Path

    import msgspec

    from agent.config import hostlist
    from agent.tools.collective import model, paths, settings, topology, views
    from agent.tools.collective.rounds import ALLOCATE, INTERRUPTED, Order, Rounds

    given = adhoc.with_settings([], [settings.NAME], arguments.set)[0]
    chosen, has_size = settings.build(config.checks["all_reduce"].settings, given)
    options = model.Options(
        tests=_choose("tests", arguments.tests, model.TESTS) or model.TESTS,
        paths=_choose("paths", arguments.paths, model.PATHS),
        scopes=_choose("scopes", arguments.scopes, model.SCOPES) or model.SCOPES,
        message_mib=chosen.message_mib,
        min_busbw_gbps=chosen.min_busbw_gbps,
        backend=chosen.torch_backend,
        beside_load=arguments.beside_load,
    )
    paths.refuse_what_defeats(chosen, options.paths)
    if arguments.nodes is not None and not hostlist.expand(arguments.nodes):
        raise UsageError("--nodes names no node")
    described = topology.read(Path(arguments.topology)) if arguments.topology else None
    if not (job := own_job()):
        raise UsageError(f"this runs inside a Slurm allocation. Type: {ALLOCATE}")
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise UsageError(f"this starts its own ranks, so run it once and not under srun. Type: {ALLOCATE}")
    if arguments.logs:
        os.makedirs(arguments.logs, exist_ok=True)
    order = Order(
        job=job,
        nodes=hostlist.expand(arguments.nodes or ""),
        options=options,
        settings=chosen,
        # A long run verifies more often with a small message, and may share the GPUs' memory.
        fits_size=not (has_size or arguments.long_run or arguments.beside_load),
        topology=described,
        long_run=arguments.long_run or 0.0,
        drain=arguments.drain,
        logs=arguments.logs,
    )
    ended = local.run(config, lambda parts: Rounds(parts.node, order).run(), state="none")
    conclusion = msgspec.convert(ended, model.Conclusion, str_keys=True)
    if arguments.json:
        display.print_json(ended)
    else:
        views.show(conclusion)
    if conclusion.run.stopped == INTERRUPTED:
        sys.stdout.flush()
        raise KeyboardInterrupt
    return EXIT_CODES[conclusion.status]


def _choose(flag: str, words: list[str] | None, choices: tuple[T, ...]) -> tuple[T, ...]:
    from agent.config.tables import suggestion

    for word in words or ():
        if word not in choices:
            raise UsageError(f"--{flag}: there is no {word}; {suggestion(word, choices)}")
    return tuple(choice for choice in choices if choice in (words or ()))
