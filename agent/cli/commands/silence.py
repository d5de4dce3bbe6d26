"""Stop a check from denying for a while. It keeps running and reporting.

With --reason or --subject only those findings are silenced, and any other still closes the gates.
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
    term.add_argument("--for", dest="seconds", type=duration, default=0, metavar="TIME", help="such as 2h")
    term.add_argument("--stop", action="store_true", help="end this silence now, or all of the check's")
    term.add_argument("--list", action="store_true", help="show the silences that are in force")
    parser.add_argument("--reason", type=unicode, metavar="REASON", help="such as 119 or XID_ERROR[119]")
    parser.add_argument("--subject", type=unicode, metavar="PART", help="such as a GPU's PCI address")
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
