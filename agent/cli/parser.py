"""The command line's parser, put together from the commands' modules."""

import argparse
import importlib
from collections.abc import Iterable

from agent import __version__
from agent.cli.catalog import NAMES
from agent.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_HELP = """Check the health of a GPU cluster node, and say whether a job may start on it.

The agent (healthctl serve) runs checks all the time. A gate turns their results into admit or deny: Slurm asks
the prolog gate before each job, and a repaired node must pass the validate gate, which also runs load tests.

Exit code, unless a command's help says otherwise: 0 success, 1 warning, 2 the node is unfit, 3 no answer or
wrong usage, 130 interrupted.

Examples:
    # See how this node is doing
    healthctl status
    # Look up the reason that Slurm shows for a drained node
    healthctl explain 'XID_ERROR[79]'
    # See a command's options and examples
    healthctl check --help
"""


class Parser(argparse.ArgumentParser):
    """Its `description` is a whole help text, in the form of a command's docstring."""

    def error(self, message: str) -> "NoReturn":
        raise UsageError(f"{message}; see {self.prog} --help")

    def format_help(self) -> str:
        from agent.cli import help_pages

        return help_pages.for_terminal(self)


def build(names: Iterable[str] = NAMES) -> Parser:
    """Imports the named commands and no others."""
    parser = Parser(prog="healthctl", description=_HELP, allow_abbrev=False)
    parser.add_argument(
        "--version", action="version", version=f"healthctl {__version__}", help="show the version and exit"
    )
    parser.add_argument("--config", metavar="FILE", help=argparse.SUPPRESS)
    parser.set_defaults(build_parser=build)  # for `completion`, which describes all commands
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in names:
        command = importlib.import_module(f"agent.cli.commands.{name}")
        subparser = subparsers.add_parser(name, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser
