"""Check that healthctl is installed correctly.

It looks at the config, file permissions, the systemd units, the agent and its mounts, the validate gate and
Slurm. It changes nothing and runs no load.

Exit code: 0 all is well, 1 a warning, 2 something is broken, 3 could not tell.

Examples:
    # After an installation or an upgrade, as root
    healthctl doctor
"""

import argparse
import os

from agent import display
from agent.cli.arguments import add_config, add_json, duration
from agent.text import EXIT_CODES, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
        default=12,
        metavar="TIME",
        help="the time limit for each topic (default: 12s)",
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.tools import doctor
    from agent.tools.install import layout
    from checks.contract.findings import worst
    from checks.contract.judging import plain

    named = arguments.config or os.environ.get("HEALTHCTL_CONFIG")
    config_file = os.path.abspath(named) if named else None  # children start in /
    topics = doctor.examine(config_file, layout.executable(), arguments.timeout)
    status = worst(notes.status for notes in topics.values())
    if arguments.json:
        checks = [
            {
                "name": name,
                "status": notes.status,
                "summary": "" if notes.findings else notes.summary,
                "findings": plain(notes.findings),
            }
            for name, notes in topics.items()
        ]
        display.print_json({"schema": 1, "node": os.uname().nodename, "status": status, "checks": checks})
        return EXIT_CODES[status]
    for name, notes in topics.items():
        for finding in notes.findings:
            print(printable(f"{finding.status.upper()} {name}: {finding}"))
            print(printable(f"     -> {finding.action}"))
        if not notes.findings:
            print(printable(f"{notes.status.upper()} {name}: {notes.summary}"))
    return EXIT_CODES[status]
