"""What the operators' commands share: who is acting, and telling them what came of it."""

import argparse
import os
import pwd

from agent import display
from agent.cli.arguments import add_config, add_json, unicode
from agent.cli.commands import _agent
from agent.errors import UsageError
from agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.daemon.parts import Parts


def add_why(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument(
        "--why",
        type=unicode,
        metavar="TEXT",
        default="",
        required=required,
        help="your reason, which is kept in the history",
    )
    add_json(parser)
    add_config(parser)


def act(arguments: argparse.Namespace, name: str, **fields: object) -> int:
    """Have `Operators` do `name`. Exit code: 0, 1 if it is not saved, 2 if the node still denies."""
    action = {"who": unicode(_who()), "why": arguments.why, **fields}
    receipt = _agent.perform(arguments.config, name, action, lambda parts: _act_here(parts, name, action))
    if arguments.json:
        display.print_json(receipt)
    else:
        print(printable(receipt["message"]))
    if not receipt["saved"]:
        display.complain("the state cannot be written, so a restart of the agent would undo this")
    if not receipt["admits"]:
        return 2
    return 0 if receipt["saved"] else 1


def _who() -> str:
    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


async def _act_here(parts: "Parts", name: str, action: dict[str, object]) -> object:
    import msgspec

    from agent.gates.operators import Action

    receipt = await getattr(parts.operators, name)(msgspec.convert(action, Action))
    if not receipt.saved:
        folder = parts.node.config.paths.state_dir
        raise UsageError(f"nothing was done: no agent is running, and {folder} cannot be written")
    return receipt
