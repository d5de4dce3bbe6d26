"""Check the config, or show it as the agent would use it."""

import argparse

from agent import display
from agent.cli.arguments import add_config, add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=["validate", "show"], help="show prints every key, defaults included"
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="the same as --config")
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.config import credentials
    from agent.config.show import as_toml, effective
    from agent.engine.configuration import read_config

    config = read_config(arguments.file or arguments.config)
    credentials.read(config.agent)
    files = [file for file, _ in config.documents]
    if arguments.action == "validate" and arguments.json:
        display.print_json({"valid": True, "files": files, "checks": list(config.checks)})
    elif arguments.action == "validate":
        print(f"valid: {', '.join(files) or 'no config file, so the defaults'}")
        print(f"checks: {', '.join(config.checks) or 'none'}")
    elif arguments.json:
        display.print_json(effective(config))
    else:
        print(as_toml(config), end="")
    return 0
