"""Run load tests on this idle node, and keep other jobs off.

The stages are passive, all_reduce, all_reduce_ib, dcgm, compute, nvme_fio, nvme_selftest, storage_bench,
one for each other active check in the config, and passive_after. Exit code: 0 pass, 1 warn or partial,
2 fail, 3 a needed stage gave no verdict, 130 interrupted.

Examples:
    # See which stages this node would run
    healthctl burnin --list
    # Run two stages five times
    healthctl burnin --only dcgm,nvme_fio --repeat 5 --output /var/tmp
    # Burn the node for two days, or until something fails
    healthctl burnin --for 48h --stop-on-failure
"""

import argparse
import os
import re
import sys
import time

from agent import display
from agent.cli.arguments import add_config, add_json, duration, names, own_job, unicode
from agent.errors import UsageError
from agent.text import EXIT_CODES, printable, span

_MOST_ROUNDS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, text in (("--only", "run just these stages"), ("--skip", "leave these stages out")):
        parser.add_argument(flag, type=names, action="extend", default=[], metavar="STAGE,...", help=text)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--repeat", type=_rounds, metavar="N", help="run the sequence N times")
    length.add_argument(
        "--for",
        dest="seconds",
        type=duration,
        metavar="TIME",
        help="repeat the sequence for this long, such as 48h",
    )
    parser.add_argument(
        "--stop-on-failure",
        action="store_true",
        help="stop at the first failure or error, at a digest that changes, or at a drop in speed",
    )
    parser.add_argument(
        "--output", default=".", metavar="DIR", help="where the results' new folder goes (default: here)"
    )
    parser.add_argument("--list", action="store_true", help="show this node's stages, and run nothing")
    parser.add_argument(
        "--job",
        type=unicode,
        metavar="ID",
        default=own_job(),
        help="the job that it runs in (default: SLURM_JOB_ID)",
    )
    parser.add_argument("--node", metavar="NAME", help="the node's name in the results (default: Slurm's)")
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    import msgspec

    from agent.config.files import SYSTEM_SOCKET, user_runtime_folder
    from agent.daemon import local
    from agent.daemon.parts import Parts
    from agent.engine.configuration import read_config
    from agent.tools.burnin import views
    from agent.tools.burnin.plan import plan
    from agent.tools.burnin.progress import ProgressDisplay, say
    from agent.tools.burnin.sequence import INTERRUPTED, BurnIn, Ending, Order
    from checks.contract.findings import worst

    config = read_config(arguments.config)
    stages = plan(config, arguments.only, arguments.skip)
    if arguments.list:
        views.show_plan(stages, as_json=arguments.json)
        return 0
    # Anyone else's lease would lie in a folder of their own, where the node's agent and prolog never look.
    if (
        os.geteuid()
        and os.path.exists(os.path.dirname(SYSTEM_SOCKET))
        and config.paths.runtime == user_runtime_folder()
    ):
        raise UsageError("only root may run a burn-in on this node")
    if "SUDO_UID" in os.environ:
        os.umask(0o022)  # sudo keeps the user's umask, which could hide root's results from that user
    node = arguments.node or config.slurm.node_name()
    if not re.fullmatch(r"\w[\w.-]{0,127}", node):
        raise UsageError(f"{node!r} is not a node's name")
    output = os.path.abspath(arguments.output)
    rounds, seconds = arguments.repeat or 1, arguments.seconds
    order = Order(
        stages, rounds, node, arguments.job, output, arguments.config, seconds, arguments.stop_on_failure
    )
    progress = ProgressDisplay(stages, None if seconds else rounds, as_json=arguments.json)
    job_end = os.environ.get("SLURM_JOB_END_TIME", "")  # since Slurm 23.02
    if seconds and job_end.isdecimal() and (left := int(job_end) - time.time()) < seconds:
        say(f"this job ends in {span(left)}, which will cut --for short; raise its time limit")

    async def work(parts: Parts) -> Ending:
        with parts.holds.despite_pause():  # an operator may pause a node, repair it and burn it in
            return await BurnIn(parts.node, parts.monitor, parts.jobs, order, progress).run()

    ending = local.run(config, work)
    ended = msgspec.convert(ending, Ending)
    if arguments.json:
        display.print_json(ending["result"] | {"folder": ended.folder})
    else:
        views.show_node(ended.result)
        print(f"results: {printable(ended.folder)}")
    if ended.unsaved:
        display.complain(f"cannot save the results: {ended.unsaved}")
    if ended.result.stopped == INTERRUPTED:
        sys.stdout.flush()
        raise KeyboardInterrupt
    return EXIT_CODES[worst([ended.result.status, "error"]) if ended.unsaved else ended.result.status]


def _rounds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_ROUNDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_MOST_ROUNDS}")
    return int(text)
