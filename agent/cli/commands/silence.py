"""Let jobs start for a while although a check fails.

The check still runs and reports. With --reason or --subject only those findings are silenced, and any other
still denies jobs.

Examples:
    # Accept one known error on one GPU for two hours
    healthctl silence xid --reason 119 --subject 0009:06:00.0 --for 2h --why "driver bug"
    # See what is silenced
    healthctl silence --list
    # End all silences of a check
    healthctl silence xid --stop
"""

import argparse

from agent import display
from agent.cli.arguments import duration, unicode
from agent.cli.commands import _agent
from agent.cli.commands._acting import act, add_why
from agent.errors import UsageError
from agent.text import printable
from agent.tools import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.daemon.parts import Parts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "check", nargs="?", type=unicode, metavar="CHECK", help="the name of an enabled check"
    )
    term = parser.add_mutually_exclusive_group(required=True)
    term.add_argument(
        "--for", dest="seconds", type=duration, default=0, metavar="TIME", help="how long, such as 2h"
    )
    term.add_argument(
        "--stop",
        action="store_true",
        help="end the check's silences; with --reason or --subject, only that one",
    )
    term.add_argument("--list", action="store_true", help="list the current silences")
    parser.add_argument(
        "--reason", type=unicode, metavar="REASON", help="only this reason, such as 119 or XID_ERROR[119]"
    )
    parser.add_argument(
        "--subject", type=unicode, metavar="PART", help="only this part, such as a GPU's PCI address"
    )
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        return _list(arguments)
    if arguments.check is None:
        raise UsageError(
            "name the check to silence, as in healthctl silence xid --reason 119 --for 2h --why TEXT"
        )
    if not (arguments.stop or arguments.why.strip()):
        raise UsageError("a silence needs --why TEXT, for whoever reads the history")
    narrowed = {key: value for key in ("reason", "subject") if (value := getattr(arguments, key)) is not None}
    return act(arguments, "silence", check=arguments.check, seconds=arguments.seconds, **narrowed)


def _list(arguments: argparse.Namespace) -> int:
    try:
        silences = _agent.latest_report(arguments.config).get("silences")
    except client.UnreachableError:
        silences = None
    if silences is None:
        silences = _agent.run_without_agent(arguments.config, _stored, state="read")
    silences = [each for each in silences if arguments.check in (None, each["check"])]
    if arguments.json:
        display.print_json(silences)
    else:
        print("\n".join(printable(display.silence_text(each)) for each in silences) or "nothing is silenced")
    return 0


async def _stored(parts: "Parts") -> object:
    return parts.reports.silences()
