"""Save this node's condition in one file, for a ticket.

The file holds what the checks saw, their findings, the history, versions and the config, with secrets removed.
healthctl check --replay FILE reads it on any machine. The data comes from the agent if that answers; if not,
this command runs the checks itself.

Examples:
    # Save the evidence before a reboot
    healthctl snapshot -o /var/tmp --note "ticket 4711"
    # Print one page for the hardware vendor
    healthctl snapshot --ticket
"""

import argparse
import os
import re
import sys

from agent import display
from agent.cli.arguments import add_config, unicode
from agent.errors import UsageError
from agent.text import printable
from agent.tools import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a file, a folder, or - for standard output (default: NODE-TIME.json here)",
    )
    parser.add_argument(
        "--note",
        type=unicode,
        default="",
        metavar="TEXT",
        help="a note for the reader, such as a ticket number",
    )
    parser.add_argument(
        "--ticket",
        action="store_true",
        help="print a page for the vendor instead: the fault, its history and the part",
    )
    parser.add_argument(
        "--local", action="store_true", help="run the checks in this process, without the agent"
    )
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.tools.snapshots import file

    content, asked = None, {"note": arguments.note} | ({"ticket": True} if arguments.ticket else {})
    if not (arguments.local or arguments.config):
        try:
            content = client.post(None, "/v1/snapshot", asked)
        except client.UnreachableError as error:
            display.complain(f"{error}; running the checks here")
    content = content or _take_here(arguments.config, arguments.note, arguments.ticket)
    text = content if arguments.ticket else file.dump(content)
    if arguments.output == "-" or (arguments.ticket and not arguments.output):
        sys.stdout.write(text)
        return 0
    path = arguments.output or ""
    if arguments.ticket and os.path.isdir(path):
        path = os.path.join(path, f"{os.uname().nodename}-ticket.txt")
    elif not path or os.path.isdir(path):
        name = f"{content['node']}-{content['taken_at'].replace('-', '')}"
        path = os.path.join(path, re.sub(r"[^\w.-]", "", name) + ".json")
    try:
        _write(path, text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    print(printable(path))
    return 0


def _take_here(config_file: str | None, note: str, ticket: bool) -> "Any":
    from agent.daemon import local
    from agent.daemon.parts import Parts
    from agent.daemon.snapshot import snapshot
    from agent.engine.configuration import read_config, read_or_last_good
    from agent.reasons import CONFIG_REJECTED

    config, rejection = (read_config(config_file), None) if config_file else read_or_last_good(None)

    async def work(parts: Parts) -> object:
        parts.notices.set(CONFIG_REJECTED, rejection)
        return await snapshot(parts, note, ticket=ticket)

    return local.run(config, work, rejection=rejection)


def _write(path: str, text: str) -> None:
    """Whole or not at all, and for its owner alone: it names users, processes and mounts."""
    import tempfile

    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
        with open(path, "w") as stream:
            stream.write(text)
        return
    descriptor, draft = tempfile.mkstemp(prefix=".healthctl-", dir=os.path.dirname(path) or ".")
    try:
        with open(descriptor, "w") as stream:
            stream.write(text)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
