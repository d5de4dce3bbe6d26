"""Take racks and pods through every phase of an acceptance.

It submits Slurm jobs in order, each on the nodes that passed the phase before: nodes (a burn-in of each), racks
(collectives and NVLoom), pods (and the whole), soak, and workloads (the config's checks that have `across`).
Run it in a folder that all nodes share, as root or as a user who may run sudo -n healthctl on them.

Stopping it leaves its jobs running, and the same command resumes. healthctl report shows its folder at any time.

Exit code: 0 pass, 1 warn or partial, 2 fail, 3 a node is unproven, 130 interrupted.

Examples:
    # Accept four racks in their reservation
    healthctl accept 'gpu[001-072]' --for 48h --sbatch='--reservation=new --gpus-per-node=4'
    # The same, taking a repaired node through again
    healthctl accept 'gpu[001-072]' --for 48h --sbatch='--reservation=new --gpus-per-node=4' --rerun gpu017
    # End its jobs
    healthctl accept 'gpu[001-072]' --cancel
"""

import argparse
import math
import os
import re
import shlex
import signal

from agent import display
from agent.cli.arguments import add_config, add_json, duration, names, own_job
from agent.cli.commands import burnin
from agent.errors import UsageError
from agent.text import EXIT_CODES, printable

_PHASES = ("nodes", "racks", "pods", "soak", "workloads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("nodes", nargs="?", metavar="HOSTLIST", help="the nodes, such as 'gpu[001-072]'")
    add("--output", metavar="DIR", help="the acceptance's folder (default: accept-HOSTLIST, here)")
    add(
        "--for", dest="soak", type=duration, default="48h", metavar="TIME", help="soak so long (default: 48h)"
    )
    add(
        "--skip",
        type=_phases,
        action="extend",
        default=[],
        metavar="PHASE,...",
        help="leave these phases out",
    )
    for flag, text in (
        ("--sbatch", "options for every sbatch, as in --sbatch=--partition=new"),
        ("--burnin", "options for each node's healthctl burnin, as in --burnin='--repeat 2'"),
    ):
        add(flag, type=_words, action="extend", default=[], metavar="OPTIONS", help=text)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for healthctl collective")
    add(
        "--drain",
        action="store_true",
        help="drain each node that fails, with a reason that only an operator lifts",
    )
    add("--topology", metavar="FILE", help="racks and switches (default: scontrol show topology)")
    add(
        "--nvloom",
        type=_words,
        default=[],
        metavar="COMMAND",
        help="the MPI launcher and nvloom_cli, with {gpus}, {ranks} and {hosts} (default: by srun)",
    )
    add("--nvloom-floor", type=_rate, metavar="GBPS", help="the lowest rate of one GPU's copies in NVLoom")
    add(
        "--wait",
        type=duration,
        default="1h",
        metavar="TIME",
        help="give up on a queued job, or a silent controller, after this (default: 1h)",
    )
    add("--rerun", default="", metavar="HOSTLIST", help="take these nodes through again, from their burn-in")
    add("--retry", action="store_true", help="repeat the tests that stopped nodes without blaming them")
    add("--cancel", action="store_true", help="cancel its jobs, and wait until they are gone")
    # How its own jobs call it.
    add("--in-job", help=argparse.SUPPRESS)
    add("--on-node", help=argparse.SUPPRESS)
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.in_job:
        return _in_job(arguments.in_job)
    if arguments.on_node:
        return _on_node(arguments.on_node, arguments.config)

    from pathlib import Path

    from agent.config import hostlist
    from agent.engine.configuration import read_config
    from agent.tools.accept import driver
    from agent.tools.accept.jobs import Options

    if not (nodes := hostlist.expand(arguments.nodes or "")):
        raise UsageError("name the nodes, as in healthctl accept 'gpu[001-072]'")
    rerun = hostlist.expand(arguments.rerun)
    if foreign := set(rerun).difference(nodes):
        raise UsageError(f"--rerun names {hostlist.compress(foreign)}, which the host list does not have")
    if arguments.cancel and (rerun or arguments.retry):
        raise UsageError("--cancel submits nothing, so it takes no --rerun or --retry")
    burnin_options = _burnin_options(arguments.burnin)
    config = read_config(arguments.config)
    _check_settings(arguments.config, arguments.set)
    order = driver.Order(
        nodes=nodes,
        folder=Path(arguments.output or _default_folder(hostlist.compress(nodes))).absolute(),
        soak_seconds=arguments.soak,
        burnin_seconds=burnin_options.seconds or 0.0,
        skip=arguments.skip,
        wait=arguments.wait,
        sbatch=arguments.sbatch,
        rerun=rerun,
        retry=arguments.retry,
        drain=arguments.drain,
        cancel=arguments.cancel,
        options=Options(
            settings=arguments.set,
            topology=arguments.topology and os.path.abspath(arguments.topology),
            config=arguments.config and os.path.abspath(arguments.config),
            burnin=arguments.burnin,
            nvloom=arguments.nvloom,
            nvloom_floor=arguments.nvloom_floor,
        ),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    driver.accept(config, order)
    return 0 if order.cancel else _report(str(order.folder), as_json=arguments.json)


def _report(folder: str, *, as_json: bool) -> int:
    from agent.tools.report import exports, views
    from agent.tools.report.merge import merge
    from checks.contract.judging import plain

    table = merge([folder], [], 0.1)
    exports.write(table, html=f"{folder}/report.html", csv=f"{folder}/report.csv")
    if as_json:
        display.print_json(plain(table) | {"folder": folder})
    else:
        views.show_table(table)
        print(f"report: {printable(folder)}/report.html")
    return EXIT_CODES[table.status]


def _in_job(path: str) -> int:
    from pathlib import Path

    from agent.daemon import local
    from agent.engine.configuration import read_config
    from agent.tools.accept.folder import JOB_FILE, read
    from agent.tools.accept.in_job import GroupTest
    from agent.tools.accept.jobs import Job

    folder = Path(path)
    job = read(folder / JOB_FILE, Job)
    job.id = own_job()
    config = read_config(job.options.config)
    return EXIT_CODES[
        local.run(config, lambda parts: GroupTest(parts.node, parts.monitor, job, folder).run(), state="none")
    ]


def _on_node(text: str, config_file: str | None) -> int:
    from agent.daemon import local
    from agent.engine.configuration import read_config
    from agent.tools.accept import on_node
    from agent.tools.accept.allocation import Task
    from decoding import decode

    try:
        task = decode(text, Task)
    except ValueError as error:
        raise UsageError(f"--on-node is for the jobs of healthctl accept: {error}") from None
    config = read_config(config_file)
    display.print_json(
        local.run(config, lambda parts: on_node.run(parts.node, parts.monitor, task, config_file))
    )
    return 0


def _burnin_options(words: list[str]) -> argparse.Namespace:
    """A mistake in them is refused now, rather than in every node's job."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    burnin.add_arguments(parser)
    try:
        options, unknown = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(f"--burnin: {error}") from None
    if unknown:
        raise UsageError(f"--burnin: healthctl burnin does not take {unknown[0]}")
    return options


def _check_settings(config_file: str | None, given: list[str]) -> None:
    """Now, rather than after hours of burn-in."""
    from agent.cli import adhoc
    from agent.tools.collective import settings

    local = adhoc.configure(config_file, ["all_reduce"], [], None).checks["all_reduce"].settings
    settings.build(local, adhoc.with_settings([], [settings.NAME], given)[0])


def _default_folder(hosts: str) -> str:
    name = re.sub(r"[\[\]]", "", hosts).replace(",", "+")
    if len(name) > 100:
        raise UsageError("the host list is too long to name a folder; name one with --output")
    return f"accept-{name}"


def _phases(text: str) -> list[str]:
    if unknown := [name for name in names(text) if name not in _PHASES]:
        raise argparse.ArgumentTypeError(f"there is no phase {unknown[0]}; they are {', '.join(_PHASES)}")
    return names(text)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r} as a shell would: {error}") from None


def _rate(text: str) -> float:
    try:
        if 0 < (rate := float(text)) < math.inf:
            return rate
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate in GB/s above 0")
