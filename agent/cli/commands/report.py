"""Merge burn-in results into one table, and mark the outliers.

Where a node ran a stage more than once, the latest run counts. Exit code: that of the worst node, and 1
for an outlier.

Examples:
    # Compare the nodes of two burn-in jobs, and write a web page
    healthctl report burnin-1234 burnin-1240 --html rack7.html
"""

import argparse

from agent import display
from agent.cli.arguments import add_json, names
from agent.text import EXIT_CODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a burn-in's folder, or one that holds many"
    )
    parser.add_argument("--html", metavar="FILE", help="also write a web page")
    parser.add_argument("--csv", metavar="FILE", help="also write a spreadsheet")
    parser.add_argument(
        "--expect",
        type=names,
        action="extend",
        default=[],
        metavar="NODE,...",
        help="nodes that count as an error if they left no result",
    )
    parser.add_argument(
        "--tolerance",
        type=_percent,
        default=10.0,
        metavar="PERCENT",
        help="no value this near the median is an outlier (default 10)",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.tools.burnin import exports, views
    from agent.tools.burnin.merge import merge
    from checks.contract.judging import plain

    table = merge(arguments.folders, arguments.expect, arguments.tolerance / 100)
    for path, render in ((arguments.html, exports.as_html), (arguments.csv, exports.as_csv)):
        if path:
            with open(path, "w", encoding="utf-8", newline="") as file:
                file.write(render(table))
    if arguments.json:
        display.print_json(plain(table))
    else:
        views.show_table(table)
    return EXIT_CODES[table.status]


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
