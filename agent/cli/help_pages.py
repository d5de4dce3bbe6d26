"""What a parser's help says, as plain data, and how a terminal shows it.

argparse cannot group commands or keep paragraphs, and its layout changes between versions of Python. It also
has no public way to list a parser's arguments, so this module alone reads its private attributes.
"""

import argparse
import shutil
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from agent.cli.catalog import GROUPS

_WIDEST = 100
_TEXT_COLUMN = 24


class Entry(NamedTuple):
    """Something to type, and what it does."""

    typed: str
    text: str


class Page(NamedTuple):
    name: str  # such as "healthctl check"
    usage: str
    summary: str
    paragraphs: list[str]
    arguments: list[Entry]
    examples: list[Entry]
    commands: dict[str, "Page"]

    def groups(self) -> dict[str, dict[str, "Page"]]:
        """Its commands, under their headings."""
        if self.name == "healthctl":
            return {title: {name: self.commands[name] for name in names} for title, names in GROUPS.items()}
        return {"Commands": self.commands} if self.commands else {}

    def with_commands(self) -> Iterator["Page"]:
        yield self
        for command in self.commands.values():
            yield from command.with_commands()


def actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """The arguments that its help shows."""
    return [action for action in parser._actions if action.help != argparse.SUPPRESS]


def subparsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next((a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction)), {})


def page_of(parser: argparse.ArgumentParser) -> Page:
    prose, _, examples = (parser.description or "").partition("Examples:\n")
    summary, *paragraphs = (" ".join(text.split()) for text in prose.strip().split("\n\n"))
    lines = [line.strip() for line in examples.strip().splitlines() if line.strip()]
    described = [action for action in actions(parser) if action.nargs != argparse.PARSER]
    described.sort(key=lambda action: (bool(action.option_strings), action.dest == "help"))
    return Page(
        parser.prog,
        _usage(parser),
        summary,
        paragraphs,
        [Entry(_typed(action), (action.help or "") % vars(action)) for action in described],
        [Entry(typed, text.removeprefix("# ")) for text, typed in zip(lines[::2], lines[1::2], strict=True)],
        {name: page_of(each) for name, each in subparsers(parser).items()},
    )


def _usage(parser: argparse.ArgumentParser) -> str:
    """The positional arguments and the required options. The list below it has the other options."""
    if subparsers(parser):
        return f"{parser.prog} COMMAND [options]"
    words = [parser.prog]
    words += [_typed(action) for action in actions(parser) if not action.option_strings]
    words += [_typed(action) for action in actions(parser) if action.option_strings and action.required]
    words += [
        f"({' | '.join(map(_typed, group._group_actions))})"
        for group in parser._mutually_exclusive_groups
        if group.required
    ]
    return " ".join([*words, "[options]"])


def _typed(action: argparse.Action) -> str:
    choices = action.choices and f"{{{','.join(map(str, action.choices))}}}"
    value = action.metavar or choices or action.dest.upper()
    shapes: dict[object, str] = {0: "", "?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}
    return f"{', '.join(action.option_strings)} {shapes.get(action.nargs, value)}".strip()


def for_terminal(parser: argparse.ArgumentParser) -> str:
    page = page_of(parser)
    width = min(max(shutil.get_terminal_size().columns - 1, 50), _WIDEST)

    def fill(text: str, first: str = "", rest: str = "") -> str:
        return textwrap.fill(
            text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
        )

    def row(term: str, text: str, column: int) -> str:
        if len(term) + 2 > column:
            return f"{term}\n{fill(text, ' ' * column, ' ' * column)}"
        return fill(text, term.ljust(column), " " * column)

    parts = [fill(page.usage, "Usage: ", " " * 7), *map(fill, [page.summary, *page.paragraphs])]
    column = max(map(len, page.commands), default=0) + 6
    for title, commands in page.groups().items():
        rows = [row(f"    {name}", command.summary, column) for name, command in commands.items()]
        parts.append("\n".join([f"{title}:", *rows]))
    parts.append(
        "\n".join(["Options:", *(row(f"  {e.typed}", e.text, _TEXT_COLUMN) for e in page.arguments)])
    )
    # A command is never wrapped, so that it can be pasted.
    parts.append(
        "Examples:\n" + "\n\n".join(f"{fill(e.text, '  # ', '  # ')}\n  {e.typed}" for e in page.examples)
    )
    return "\n\n".join(parts) + "\n"
