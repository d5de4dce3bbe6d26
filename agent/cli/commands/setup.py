"""Install the systemd units, Slurm hooks and a first config.

That config only observes: it denies no job. Run this again after an upgrade. It overwrites no file that you
have edited, and starts nothing.

Examples:
    # Install on this node, as root
    healthctl setup
    # Install into a node image
    healthctl setup --root /srv/images/gpu
"""

import argparse
import os

from agent import display
from agent.cli.arguments import add_json
from agent.errors import UsageError
from agent.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root", metavar="DIR", default="/", help="write the files under this folder (default: /)"
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.tools.install import layout, setup

    if not arguments.root:  # an unset variable in a script that meant an image
        raise UsageError("--root is empty; name a folder, or leave it out for this node")
    root, executable = os.path.abspath(arguments.root).rstrip("/"), layout.executable()
    if executable.startswith(f"{root}/"):
        executable = executable.removeprefix(root)
    try:
        changes = setup.install(root, executable)
    except PermissionError as error:
        raise UsageError(f"cannot write {error.filename}; run this as root, or give --root DIR") from None
    if arguments.json:
        files = [change._asdict() for change in changes]
        display.print_json({"files": files, "executable": executable, "slurm_conf": layout.SLURM_CONF})
        return 0
    for change in changes:
        print(printable(f"{change.outcome:9} {change.path}" + (f" ({change.note})" if change.note else "")))
    print("\nAdd these to slurm.conf, merging the lists with any that it has:\n")
    print(*layout.SLURM_CONF, sep="\n")
    if root:
        print(f"\nThe image must have healthctl at {executable}. Then:\n")
        print(printable(f"systemctl --root={root} enable healthctl"))
    else:
        print("\nThen:\n\nsystemctl daemon-reload\nsystemctl enable healthctl\nsystemctl restart healthctl")
        print("healthctl doctor")
    return 0
