"""Run the agent in the foreground.

SIGHUP reloads the config; SIGTERM and SIGINT stop it.
"""

import argparse

from agent.cli.arguments import add_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.daemon import startup

    startup.serve(arguments.config)
    return 0
