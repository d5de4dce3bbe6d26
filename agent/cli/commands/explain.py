"""Say what a reason means, and what to do about it.

Give it a reason, a code, a check, or a whole drain reason as Slurm shows it. With none, it lists the checks.

Examples:
    # Look up one reason
    healthctl explain 'XID_ERROR[79]'
    # List all that a check can report
    healthctl explain vast
"""

import argparse

from agent import display
from agent.cli.arguments import add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="WHAT", help="what to look up, such as vast, HUNG or 'XID_ERROR[79]'"
    )
    add_json(parser)
    parser.add_argument("--markdown", action="store_true", help="print the reference page of all reasons")


def run(arguments: argparse.Namespace) -> int:
    import textwrap

    from agent.tools import explain
    from checks.contract.judging import plain

    if arguments.markdown:
        print(explain.markdown(), end="")
        return 0
    sections = explain.look_up(" ".join(arguments.words))
    if arguments.json:
        display.print_json([{"check": s.name, **plain(reason)} for s in sections for reason in s.reasons])
    elif not arguments.words:
        for section in sections:
            print(f"{section.name:14} {section.description}")
        print("\nhealthctl explain CHECK lists a check's reasons and remedies.")
    else:
        for section in sections:
            for reason in section.reasons:
                print(
                    f"{reason.code}[{reason.name}]  ({section.name}: {reason.status}, scope {reason.scope})"
                )
                for text in (reason.meaning, f"-> {reason.action}"):
                    print(
                        textwrap.fill(
                            text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
                        )
                    )
                print()
    return 0
