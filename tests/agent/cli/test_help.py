import argparse
import itertools
import re
import shlex
import subprocess
import sys

import pytest

from agent.cli import help_pages, manual
from agent.cli.catalog import NAMES
from agent.cli.parser import build
from agent.errors import UsageError
from tests.node import REPOSITORY

PARSER = build()
TOP = help_pages.page_of(PARSER)
each_page = pytest.mark.parametrize("page", list(TOP.with_commands()), ids=lambda page: page.name)


def arguments_of(example):
    """What healthctl is given, without a command before it or a pipe or redirection after it."""
    inner = re.search(r"\$\((healthctl .*)\)", example)
    words = shlex.shlex(inner[1] if inner else example, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    words = list(words)
    return list(
        itertools.takewhile(lambda word: word[:1] not in "|&;<>", words[words.index("healthctl") + 1 :])
    )


def parser_of(page):
    parser = PARSER
    for name in page.name.split()[1:]:
        parser = help_pages.subparsers(parser)[name]
    return parser


def test_every_module_is_in_one_group():
    modules = [file.stem for file in (REPOSITORY / "agent/cli/commands").glob("[a-z]*.py")]
    assert sorted(NAMES) == sorted(modules), "add it to GROUPS in agent/cli/catalog.py"


@each_page
def test_each_command_has_examples_that_its_parser_takes(page):
    assert page.examples
    path = page.name.split()[1:]
    given = [arguments_of(example.typed) for example in page.examples]
    assert any(words[: len(path)] == path for words in given)
    for words in given:
        try:
            assert PARSER.parse_args(words).run
        except SystemExit as stop:
            assert ("--help" in words, stop.code) == (True, 0)  # noqa: PT017
    for action in help_pages.actions(parser_of(page)):
        if action.choices and not action.option_strings and action.nargs != argparse.PARSER:
            assert set(action.choices) <= set(itertools.chain(*given)), "an example for each subcommand"


def test_an_example_with_a_wrong_flag_would_be_noticed():
    with pytest.raises(UsageError, match="--jsno"):
        PARSER.parse_args(arguments_of("sudo healthctl status --jsno | jq ."))


@each_page
def test_help_is_complete_and_fits_a_terminal(page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert re.fullmatch(r"[A-Z].{10,78}\.", page.summary)
    assert all(argument.text for argument in page.arguments)
    prose, _, examples = parser_of(page).format_help().partition("\nExamples:\n")
    assert max(map(len, prose.splitlines())) < 80
    assert all(f"\n  {example.typed}\n" in examples for example in page.examples)


def test_the_commands_are_listed_by_task():
    text = PARSER.format_help()
    assert "\nRepair and maintain a node:\n    pause " in text
    assert re.findall(r"^    ([a-z]+)  +[A-Z]", text, re.MULTILINE) == list(NAMES)


def test_usage_shows_what_is_required():
    assert (
        TOP.commands["silence"].usage == "healthctl silence [CHECK] (--for TIME | --stop | --list) [options]"
    )
    assert TOP.commands["clear"].usage == "healthctl clear CHECK --why TEXT [options]"


@pytest.mark.parametrize("names", [["gate"], NAMES], ids=["one", "all"])
def test_parsing_imports_only_the_commands_asked_for_and_nothing_for_help_or_completion(names):
    code = f"import sys, agent.cli; agent.cli.build({names!r}); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {name for name in NAMES if f"agent.cli.commands.{name}" in loaded} == set(names)
    assert not loaded & {"shtab", "agent.cli.help_pages", "aiohttp", "rich"}


def test_the_page_of_commands_is_current():
    assert manual.markdown() == (REPOSITORY / "docs/commands.md").read_text(), "make docs"
