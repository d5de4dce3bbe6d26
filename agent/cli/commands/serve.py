"""Run the agent in the foreground.

On a node, systemd runs this as healthctl.service. SIGHUP reloads the config. SIGTERM or SIGINT stops the agent.

Examples:
    # Try it, with no config, GPU or root
    healthctl serve
    # Run it with a config of your own
    healthctl serve --config test.toml
"""

import argparse

from agent.cli.arguments import add_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.daemon import startup

    startup.serve(arguments.config)
    return 0
