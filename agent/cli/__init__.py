"""The `healthctl` command. Each module in `agent.cli.commands` is a subcommand, imported only when used."""

import argparse
import importlib
import os
import sys

from agent import __version__, display
from agent.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

ERROR = 3  # never argparse's 2, which here means that the node is unfit
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> "NoReturn":
        raise UsageError(f"{message}; see {self.prog} --help")


def run(argv: list[str]) -> int:
    parser = _Parser(prog="healthctl", description="May a job start on this node?", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"healthctl {__version__}")
    parser.add_argument("--config", metavar="FILE", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    files = os.listdir(os.path.join(os.path.dirname(__file__), "commands"))
    names = sorted(file[:-3] for file in files if file.endswith(".py") and file[0] != "_")
    for name in [argv[0]] if argv and argv[0] in names else names:
        command = importlib.import_module(f"agent.cli.commands.{name}")
        text = command.__doc__ or ""
        subparser = subparsers.add_parser(
            name, help=text.partition("\n")[0], description=text, allow_abbrev=False
        )
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return ERROR
    code: int = arguments.run(arguments)
    return code


def main() -> "NoReturn":
    try:
        _open_streams()
        try:
            code = run(sys.argv[1:])
        except SystemExit as stop:  # --help and --version
            code = int(stop.code or 0)
        sys.stdout.flush()
    except UsageError as error:
        code = _complain(str(error))
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        code = ERROR
    except OSError as error:
        code = _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if os.environ.get("HEALTHCTL_DEBUG"):
            raise
        code = _complain(f"internal error: {error!r}; set HEALTHCTL_DEBUG=1 for the place")
    # Tearing the interpreter down takes time, and would wait for anything that is stuck.
    os._exit(code)


def _open_streams() -> None:
    # In place of a closed one, the next file that we open would take its number, and our output.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _complain(message: str) -> int:
    try:
        display.complain(message)
        sys.stdout.flush()
    except OSError:
        pass
    return ERROR
