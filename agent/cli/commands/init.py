"""Print a config that fits this healthy node.

It looks at the hardware, and tries the config here before it prints it. It changes nothing and runs no load.
With --from-nhc it translates a config of LBNL Node Health Check (NHC) instead.

Exit code: 0 the config passes here or only warns, 2 it fails here, 3 a part of the node could not be checked.

Examples:
    # Write a config for all nodes like this one
    healthctl init >node.toml
    # Translate an NHC config
    healthctl init --from-nhc /etc/nhc/nhc.conf --output new/conf.d
"""

import argparse

from agent import display
from agent.cli.arguments import add_config, duration, own_job
from agent.errors import UsageError
from agent.text import EXIT_CODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=duration,
        default=15.0,
        metavar="TIME",
        help="how long to wait for a slow device or share (default: 15s)",
    )
    parser.add_argument("--from-nhc", metavar="FILE", help="translate this nhc.conf; nothing in it is run")
    parser.add_argument(
        "--output",
        metavar="DIR",
        help="with --from-nhc: write files for conf.d here, one for each host mask",
    )
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.from_nhc is not None:
        return _from_nhc(arguments.from_nhc, arguments.output)
    if arguments.output is not None:
        raise UsageError("--output goes with --from-nhc; redirect what init prints instead")
    import msgspec

    from agent.daemon import local
    from agent.tools.init.trial import Proposal, propose, starting_config

    proposed = local.run(
        starting_config(arguments.config),
        lambda parts: propose(parts.node, parts.monitor, arguments.budget, own_job()),
        state="none",
    )
    proposal = msgspec.convert(proposed, Proposal)
    print(proposal.text, end="")
    for trouble in proposal.troubles:
        display.complain(trouble)
    if proposal.status not in ("fail", "error"):
        return 0
    display.complain("this config is unproven; mend the above and run init again")
    return EXIT_CODES[proposal.status]


def _from_nhc(path: str, folder: str | None) -> int:
    from agent.config.files import read_text
    from agent.tools.nhc import lines, saving, translation

    text = read_text(path)
    try:
        parsed = lines.parse(text)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    made = translation.translate(parsed, path, by_host=folder is not None)
    if folder is None:
        print(*made.files.values(), end="")
    else:
        print(*saving.save(made.files, folder), sep="\n")
    for remark in translation.remarks(made.entries):
        display.complain(remark)
    return 0
