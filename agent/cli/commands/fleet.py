"""Show the results of many nodes in one table.

It reads each agent's latest results over TCP, and runs no check. A finding that many nodes share is shown once.
With --job or --since it reads the agents' history instead.

Exit code, for the worst node: 0 pass or skip, 1 warn, 2 fail, 3 error or unreachable. With --job: 0 the job met
no fault, 1 a warning, 2 a failure, 3 some node cannot tell. With --since: 0, or 3 if a node is unreachable.

Examples:
    # Look at one rack
    healthctl fleet 'gpu[001-072]'
    # Find out whether a hardware fault hit a job
    healthctl fleet --job 4211
    # List the nodes of a partition that failed most in 30 days
    healthctl fleet -p gpu --since 30d
"""

import argparse
import os
import re
import shutil
import time

from agent import display
from agent.cli.arguments import add_config, add_json, duration
from agent.config import files
from agent.errors import UsageError
from agent.text import EXIT_CODES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.tools.fleet.asking import Access
    from agent.tools.fleet.of_job import JobOverview
    from agent.tools.fleet.targets import Target

_DEFAULT_PORT = 19400
_NO_NODES = "name the nodes, as in healthctl fleet 'gpu[001-072]', or give --partition"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "hosts",
        nargs="*",
        metavar="HOSTLIST",
        help="the nodes, such as gpu[001-072] or HOST:PORT (default: the job's, or all with --since)",
    )
    parser.add_argument("-p", "--partition", metavar="NAME", help="every node of this Slurm partition")
    past = parser.add_mutually_exclusive_group()
    past.add_argument("--job", metavar="ID", help="say whether a fault hit this Slurm job, and on which node")
    past.add_argument(
        "--since",
        type=duration,
        metavar="TIME",
        help="rank the nodes by their drains for hardware faults in this time, such as 30d",
    )
    parser.add_argument("--gate", default="prolog", metavar="GATE", help="the gate to show (default: prolog)")
    parser.add_argument(
        "--port", type=int, help="the agents' port (default: the one in this machine's config)"
    )
    parser.add_argument(
        "--timeout",
        type=duration,
        default=5,
        metavar="TIME",
        help="how long to wait for each node (default: 5s)",
    )
    parser.add_argument("--tls", action="store_true", help="use HTTPS, with the system's CA certificates")
    parser.add_argument("--ca-file", metavar="FILE", help="use HTTPS, with this CA certificate")
    parser.add_argument("--token-file", metavar="FILE", help="send the bearer token that is in this file")
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.display import lines
    from agent.tools.fleet import asking, folding, grid, of_job, ranking, targets
    from checks.contract.judging import plain

    port = _local_port(arguments.config) if arguments.port is None else arguments.port
    if not 0 < port < 65536:
        raise UsageError("--port must be between 1 and 65535")
    access = asking.Access(
        arguments.timeout,
        asking.tls_context(arguments.ca_file) if arguments.tls or arguments.ca_file else None,
        asking.read_token(arguments.token_file) if arguments.token_file else None,
    )
    nodes = _named(arguments, port)
    overview: folding.Overview | ranking.Ranking | JobOverview
    if arguments.job is not None:
        overview = _of_job(arguments, nodes, port, access)
        shown = of_job.lines(overview)
    elif arguments.since:
        query = {"kind": "drain", "since": int(time.time() - arguments.since)}
        nodes = nodes or targets.from_partition(None, port, arguments.config)
        overview = ranking.fold(asking.recall_all(nodes, access, lambda _: [query]), arguments.since)
        shown = ranking.lines(overview)
    else:
        if not (nodes := nodes or targets.from_hostlist(os.environ.get("SLURM_JOB_NODELIST", ""), port)):
            raise UsageError(_NO_NODES)
        overview = folding.fold(asking.ask_all(nodes, access), arguments.gate)
        shown = grid.lines(overview, shutil.get_terminal_size().columns if display.on_terminal() else None)
    if arguments.json:
        display.print_json(plain(overview))
    else:
        lines.show(shown)
    return EXIT_CODES[overview.status]


def _named(arguments: argparse.Namespace, port: int) -> "list[Target]":
    from agent.tools.fleet import targets

    nodes = targets.from_hostlist(",".join(arguments.hosts), port)
    if arguments.partition:
        nodes += targets.from_partition(arguments.partition, port, arguments.config)
    if arguments.hosts and not nodes:
        raise UsageError(_NO_NODES)
    return list({node.name: node for node in nodes}.values())


def _of_job(
    arguments: argparse.Namespace, named: "list[Target]", port: int, access: "Access"
) -> "JobOverview":
    from agent.tools.fleet import asking, of_job, targets

    job = arguments.job
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise UsageError(f"{job!r} is not a Slurm job id, such as 4211 or 4211_7")
    if named and job.isdecimal():
        found = targets.JobNodes(named, {}, [job], whole=False)
    else:
        found = targets.of_job(job, port, arguments.config)
    if not (named or found.whole):
        display.complain(f"Slurm no longer knows all of job {job}'s nodes, so every node is asked")
    answers = asking.recall_all(
        named or found.targets,
        access,
        lambda node: [
            {"job": each, "kind": "job,gate,finding"} for each in found.ids_on.get(node, found.ids)
        ],
    )
    return of_job.fold(job, answers, its_nodes=found.ids_on.keys())


def _local_port(config_file: str | None) -> int:
    """Nodes share a config, so theirs is most likely ours."""
    try:
        return files.split_address(files.locate(config_file)["listen"])[1] or _DEFAULT_PORT
    except ValueError:
        return _DEFAULT_PORT
