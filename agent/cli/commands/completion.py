"""Print a script for Tab completion in bash or zsh.

The deb and the rpm install both scripts. Use this command after an installation with pip.

Examples:
    # Turn it on in this bash, or put the line in ~/.bashrc
    eval "$(healthctl completion bash)"
    # Install it for every user of zsh
    healthctl completion zsh >/usr/local/share/zsh/site-functions/_healthctl
"""

import argparse
import re


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh"], help="the shell that the script is for")


def run(arguments: argparse.Namespace) -> int:
    import shtab

    parser = arguments.build_parser()
    _prepare(parser)
    script = shtab.complete(parser, arguments.shell)
    if arguments.shell == "zsh":
        # shtab writes a list of arguments as "(*):", with which zsh completes only the first of them.
        script = re.sub(r'"\(\*\)::?', '"*:', script)
    print(script)
    return 0


def _prepare(parser: argparse.ArgumentParser) -> None:
    """Tell shtab what each kind of value completes to. An argument's metavar says its kind."""
    import shtab

    from agent.cli import help_pages
    from checks.catalog import built_in_types

    paths = {"FILE": shtab.FILE, "DIR": shtab.DIRECTORY}
    words = {"CHECK": built_in_types(), "GATE": ["prolog", "validate"]}
    parser.description = help_pages.page_of(parser).summary  # zsh shows it beside the command's name
    for action in help_pages.actions(parser):
        kind = str(action.metavar).strip("[]")
        if kind in paths:
            action.complete = paths[kind]  # type: ignore[attr-defined]
        elif kind in words:
            action.choices = words[kind]
    for subparser in help_pages.subparsers(parser).values():
        _prepare(subparser)
