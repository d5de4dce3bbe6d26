"""The help of all commands as one document: `python -m agent.cli.manual man` or `markdown`.

Neither depends on the machine, the version of Python or the date, so any build can take them from here.
"""

import argparse
import re
from collections.abc import Iterator

from agent import __version__
from agent.cli.help_pages import Page, page_of
from agent.cli.parser import build

_FILES = {
    "/etc/healthctl/config.toml": "The config. The files in conf.d beside it are merged over it.",
    "/var/lib/healthctl": "The state: remembered faults, pauses, silences and history.",
    "/usr/share/doc/healthctl": "The whole manual, where a package is installed.",
}
_ENVIRONMENT = {
    "HEALTHCTL_CONFIG": "The config file, if --config is not given.",
    "HEALTHCTL_DEBUG": "If set, an internal error prints its traceback.",
    "NO_COLOR": "If set, the output has no colour.",
}


def man() -> str:
    top = page_of(build())
    lines = [f'.TH HEALTHCTL 1 "" "healthctl {__version__}" "User Commands"', ".ad l"]
    lines += [".nr HY 0", ".nh"]  # no hyphenation, which would split flags and paths
    lines += [".SH NAME", rf"healthctl \- {_roff(top.summary[0].lower() + top.summary[1:-1])}"]
    lines += [".SH SYNOPSIS", f".B {_roff(top.usage)}", ".SH DESCRIPTION", *_man_body(top)]
    for title, commands in top.groups().items():
        lines.append(f".SH {title.upper()}")
        for page in (each for command in commands.values() for each in command.with_commands()):
            lines += [f".SS {_roff(page.usage)}", _roff(page.summary), *_man_body(page)]
    for title, terms in (("ENVIRONMENT", _ENVIRONMENT), ("FILES", _FILES)):
        lines += [f".SH {title}", *(_man_term(term, text) for term, text in terms.items())]
    lines += [".SH SEE ALSO", ".BR scontrol (1),", ".BR sinfo (1),", ".BR slurm.conf (5)"]
    return "\n".join(lines) + "\n"


def _man_body(page: Page) -> Iterator[str]:
    for paragraph in page.paragraphs:
        yield f".PP\n{_roff(paragraph)}"
    for argument in page.arguments:
        if page.commands or argument.typed != "-h, --help":
            yield _man_term(argument.typed, argument.text)
    yield ".PP\n.I Examples"
    for example in page.examples:
        yield f".PP\n{_roff(example.text)}:\n.RS 4\n.EX\n{_roff(example.typed)}\n.EE\n.RE"


def _man_term(term: str, text: str) -> str:
    return f".TP\n.B {_roff(term)}\n{_roff(text)}"


def _roff(text: str) -> str:
    """Keeps the characters that a shell needs, which groff would make into typographic ones."""
    escapes = {"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "`": r"\(ga", "~": r"\(ti", "^": r"\(ha"}
    escaped = "".join(escapes.get(character, character) for character in text)
    return rf"\&{escaped}" if escaped.startswith(".") else escaped


def markdown() -> str:
    top = page_of(build())
    parts = ["# Commands", "<!-- Written by `make docs` from the commands' own help. Do not edit. -->"]
    parts += map(_prose, top.paragraphs)
    parts.append("`healthctl COMMAND --help` and `man healthctl` have the same text as this page.")
    rows = ["| Task | Command | What it does |", "| --- | --- | --- |"]
    for title, commands in top.groups().items():
        for index, (name, page) in enumerate(commands.items()):
            rows.append(f"| {'' if index else title} | [`{name}`](#{name}) | {_prose(page.summary)} |")
    parts.append("\n".join(rows))
    for title, commands in top.groups().items():
        parts.append(f"## {title}")
        for page in (each for command in commands.values() for each in command.with_commands()):
            parts += _markdown_section(page)
    return "\n\n".join(parts) + "\n"


def _markdown_section(page: Page) -> Iterator[str]:
    yield f"### {page.name.removeprefix('healthctl ')}"
    yield f"`{page.usage}`"
    yield from map(_prose, [page.summary, *page.paragraphs])
    rows = [
        f"| `{each.typed}` | {_prose(each.text)} |" for each in page.arguments if each.typed != "-h, --help"
    ]
    if rows:
        yield "\n".join(["| Option | Meaning |", "| --- | --- |", *rows])
    yield "\n".join(["```sh", *(f"# {each.text}\n{each.typed}" for each in page.examples), "```"])


def _prose(text: str) -> str:
    escaped = re.sub(r"[\\*<|]", r"\\\g<0>", text)
    return re.sub(r"(?<![\w-])--[a-z][a-z-]*", r"`\g<0>`", escaped)


if __name__ == "__main__":
    formats = {"man": man, "markdown": markdown}
    parser = argparse.ArgumentParser(prog="python -m agent.cli.manual")
    parser.add_argument("format", choices=formats)
    print(formats[parser.parse_args().format](), end="")
