"""The `healthctl` command. Each module in `agent.cli.commands` is a subcommand, imported only when used."""

import os
import sys

from agent import display
from agent.cli.catalog import NAMES
from agent.cli.parser import build
from agent.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

ERROR = 3  # never argparse's 2, which here means that the node is unfit
INTERRUPTED = 130


def run(argv: list[str]) -> int:
    parser = build(argv[:1] if argv and argv[0] in NAMES else NAMES)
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
