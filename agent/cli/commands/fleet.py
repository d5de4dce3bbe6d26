"""Ask many nodes' agents, and show a node-by-check grid with identical findings folded together.

It reads their latest results over TCP and starts no probe.
Exit code, for the worst node: 0 pass or skip, 1 warn, 2 fail, 3 error or unreachable.
"""

import argparse
import os
import shutil

from agent import display
from agent.cli.arguments import add_config, add_json, duration
from agent.config import files
from agent.errors import UsageError
from agent.text import EXIT_CODES

_DEFAULT_PORT = 19400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "hosts",
        nargs="*",
        metavar="HOSTLIST",
        help="such as gpu[001-072] or HOST:PORT (default: the nodes of this Slurm job)",
    )
    parser.add_argument("-p", "--partition", metavar="NAME", help="every node of this Slurm partition")
    parser.add_argument("--gate", default="prolog", metavar="NAME", help="the gate to show (default prolog)")
    parser.add_argument("--port", type=int, help="the agents' port (default: that of agent.listen here)")
    parser.add_argument(
        "--timeout", type=duration, default=5, metavar="SECONDS", help="for each node (default 5)"
    )
    parser.add_argument("--tls", action="store_true", help="use HTTPS, trusting the system's authorities")
    parser.add_argument("--ca-file", metavar="FILE", help="use HTTPS, trusting this authority")
    parser.add_argument("--token-file", metavar="FILE", help="send this file's bearer token")
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.display import lines
    from agent.tools.fleet import asking, folding, grid, targets
    from checks.contract.judging import plain

    port = _local_port(arguments.config) if arguments.port is None else arguments.port
    if not 0 < port < 65536:
        raise UsageError("--port must be between 1 and 65535")
    named = arguments.hosts or arguments.partition
    nodes = targets.from_hostlist(
        ",".join(arguments.hosts) if named else os.environ.get("SLURM_JOB_NODELIST", ""), port
    )
    if arguments.partition:
        nodes += targets.from_partition(arguments.partition, port, arguments.config)
    if not nodes:
        raise UsageError("name the nodes, as in healthctl fleet 'gpu[001-072]', or give --partition")
    access = asking.Access(
        arguments.timeout,
        asking.tls_context(arguments.ca_file) if arguments.tls or arguments.ca_file else None,
        asking.read_token(arguments.token_file) if arguments.token_file else None,
    )
    distinct = list({node.name: node for node in nodes}.values())
    overview = folding.fold(asking.ask_all(distinct, access), arguments.gate)
    if arguments.json:
        display.print_json(plain(overview))
    else:
        lines.show(
            grid.lines(overview, shutil.get_terminal_size().columns if display.on_terminal() else None)
        )
    return EXIT_CODES[overview.status]


def _local_port(config_file: str | None) -> int:
    """Nodes share a config, so theirs is most likely ours."""
    try:
        return files.split_address(files.locate(config_file)["listen"])[1] or _DEFAULT_PORT
    except ValueError:
        return _DEFAULT_PORT
