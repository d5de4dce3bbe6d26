"""Check the config for mistakes, or show it.

Exit code: 0, or 3 if the config is not valid.

Examples:
    # Check this node's config before a reload
    healthctl config validate
    # Check a new config for a whole fleet, on any machine
    healthctl config validate new/config.toml --node 'gpu[001-072],login1'
    # See the settings that the agent would use
    healthctl config show
"""

import argparse
import os

from agent import display
from agent.cli.arguments import add_config, add_json
from agent.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=["validate", "show"],
        help="validate looks for mistakes; show prints every key, defaults included",
    )
    # Not nargs="?", with which argparse before Python 3.12 refuses a file that follows a flag.
    parser.add_argument("file", metavar="[FILE]", help="the same as --config").required = False
    parser.add_argument(
        "--content-only",
        action="store_true",
        help="check only the text, and not file owners, the token, the certificate or the hardware",
    )
    parser.add_argument(
        "--fragment", action="store_true", help="FILE is one file for conf.d; check only its text"
    )
    parser.add_argument(
        "--node", metavar="HOSTLIST", help="read the config as these nodes would; implies --content-only"
    )
    parser.add_argument(
        "--preset", metavar="NAME", help='the preset to assume for preset = "auto"; implies --content-only'
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    from agent.config.show import as_toml, effective
    from agent.tools import validation

    file = arguments.file or arguments.config
    elsewhere = arguments.node is not None or arguments.preset is not None
    validating = arguments.action == "validate"
    if arguments.fragment and (elsewhere or not (validating and file)):
        raise UsageError("--fragment judges one file alone, as in: healthctl config validate --fragment FILE")
    in_conf_d = file and os.path.basename(os.path.dirname(os.path.abspath(file))) == "conf.d"
    if in_conf_d and elsewhere:
        raise UsageError("--node and --preset need the whole config; name the config.toml beside conf.d")
    if arguments.fragment or (validating and in_conf_d):
        views = [validation.of_fragment(file)]
    elif elsewhere or arguments.content_only:
        views = validation.by_content(file, arguments.node, arguments.preset)
    else:
        views = [validation.here(file)]

    if validating and arguments.json:
        display.print_json(validation.as_json(views))
    elif validating:
        print("\n\n".join("\n".join(view.lines()) for view in views))
    elif len(views) > 1 or not (config := views[0].config):
        raise UsageError(f"different files apply to {views[0].nodes} and {views[1].nodes}; show one of them")
    elif arguments.json:
        display.print_json(effective(config))
    else:
        print(as_toml(config), end="")
    for warning in dict.fromkeys(warning for view in views for warning in view.warnings):
        display.complain(f"warning: {warning}")
    return 0
