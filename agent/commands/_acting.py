"""What the operators' commands share: who is acting, and telling them what came of it."""

import argparse
import os
import pwd
import sys

from agent import client, display
from agent.commands import add_config, add_json
from agent.config.files import SYSTEM_SOCKET
from agent.errors import UsageError
from agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def add_why(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("--why", metavar="TEXT", default="", required=required, help="kept in history")
    add_json(parser)
    add_config(parser)


def who() -> str:
    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def perform(config_file: str | None, name: str, **fields: object) -> "Any":
    """Through the agent, or on the stored state if none is running."""
    fields = {"who": who(), **fields}
    try:
        return client.post(config_file, f"/v1/{name}", fields)
    except client.UnreachableError as error:
        if "Permission denied" in str(error) or (os.geteuid() and os.path.exists(SYSTEM_SOCKET)):
            raise UsageError(f"only root may {name} on this node") from None

    import msgspec

    from agent import local
    from agent.config.last_good import load_or_last_good
    from agent.gates import Gates
    from agent.operators import Action, Operators

    config, rejection = load_or_last_good(config_file)
    action = msgspec.convert(fields, Action)
    receipt = local.run(
        config,
        lambda monitor: getattr(Operators(Gates(monitor)), name)(action),
        state="write",
        gating=True,
        rejection=rejection,
    )
    if not receipt["saved"]:
        raise UsageError(
            f"nothing was done: no agent is running, and {config.paths.state_dir} cannot be written"
        )
    return receipt


def act(arguments: argparse.Namespace, name: str, **fields: object) -> int:
    receipt = perform(arguments.config, name, why=arguments.why, **fields)
    if arguments.json:
        display.print_json(receipt)
    else:
        print(printable(receipt["message"]))
    if not receipt["saved"]:
        print(
            "healthctl: the state cannot be written, so a restart of the agent would undo this",
            file=sys.stderr,
        )
    return 2 if not receipt["admits"] else 0 if receipt["saved"] else 1
