"""Stop a check from denying for a while. It keeps running and reporting."""

import argparse

from agent.cli.arguments import duration, unicode
from agent.cli.commands._acting import act, add_why
from agent.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("check", type=unicode, metavar="CHECK", help="the name of an enabled check")
    term = parser.add_mutually_exclusive_group(required=True)
    term.add_argument("--for", dest="seconds", type=duration, default=0, metavar="TIME", help="such as 2h")
    term.add_argument("--stop", action="store_true", help="end the silence now")
    add_why(parser)


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.stop or arguments.why.strip()):
        raise UsageError("a silence needs --why TEXT, for whoever reads the history")
    return act(arguments, "silence", check=arguments.check, seconds=arguments.seconds)
