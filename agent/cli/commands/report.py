"""Merge burn-ins and tests across nodes into one table.

It has a row for each node, rack and pod, and marks the outliers. Where a stage ran more than once, the
latest run counts and earlier failures are named. Results from before a part was swapped are void.

Exit code: that of the worst row, and 1 for an outlier.

Examples:
    # Compare the nodes of two burn-in jobs, and write a web page
    healthctl report burnin-1234 burnin-1240 --html rack7.html
    # See which nodes are still missing, and why
    healthctl report burnin-1234 --expect 'gpu[001-072]'
    # One rack, with a saved test across its nodes
    healthctl report burnin-1234 collective.json --rack rack7
"""

import argparse

from agent import display
from agent.cli.arguments import add_config, add_json, names, unicode
from agent.text import EXIT_CODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="a folder of burn-ins or of an acceptance, or a file from collective --json",
    )
    parser.add_argument("--html", metavar="FILE", help="also write a web page")
    parser.add_argument("--csv", metavar="FILE", help="also write a spreadsheet")
    parser.add_argument(
        "--expect",
        type=_hosts,
        action="extend",
        default=[],
        metavar="HOSTLIST",
        help="nodes that count as an error if they left no result; Slurm is asked why",
    )
    parser.add_argument(
        "--rack", type=names, action="extend", default=[], metavar="RACK,...", help="show only these racks"
    )
    parser.add_argument(
        "--topology", metavar="FILE", help="a topology.conf that names the racks, if the results do not"
    )
    parser.add_argument(
        "--tolerance",
        type=_percent,
        default=10.0,
        metavar="PERCENT",
        help="no value this near the median is an outlier (default 10)",
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from pathlib import Path

    from agent.tools.collective import topology
    from agent.tools.report import absence, exports, views
    from agent.tools.report.merge import merge
    from agent.tools.report.reading import folder_for_reruns, groups_of
    from checks.contract.judging import plain

    table = merge(
        arguments.folders,
        arguments.expect,
        arguments.tolerance / 100,
        described=groups_of(topology.read(Path(arguments.topology))) if arguments.topology else (),
        racks=arguments.rack,
        ask_slurm=lambda nodes: absence.ask(arguments.config, nodes, folder_for_reruns(arguments.folders)),
    )
    exports.write(table, html=arguments.html, csv=arguments.csv)
    if arguments.json:
        display.print_json(plain(table))
    else:
        views.show_table(table)
    return EXIT_CODES[table.status]


def _hosts(text: str) -> list[str]:
    from agent.config import hostlist

    return hostlist.expand(unicode(text)) if "[" in text or "]" in text else names(text)


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
