"""The manual's links lead somewhere, and its commands are ones that healthctl takes."""

import functools
import itertools
import re
import shlex

import pytest
from markdown_it import MarkdownIt

from agent.cli import help_pages
from agent.cli.parser import build
from agent.errors import UsageError
from tests.node import REPOSITORY

PARSER = build()
GENERATED = ("commands.md", "reasons.md")
PAGES = sorted(
    page
    for pattern in ("*.md", "docs/**/*.md", "examples/*/README.md")
    for page in REPOSITORY.glob(pattern)
    if page.name not in GENERATED
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))


@functools.cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page):
    return [span for block in blocks(page) for span in block.children or ()]


@functools.cache
def anchors(page):
    """Those that GitHub makes of the headings, and those written as HTML."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    made = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return made | set(re.findall(r'<a id="(.*?)"', text))


def links(page):
    """Each relative link, as a file and an anchor."""
    for span in spans(page):
        if (target := span.attrs.get("href") or span.attrs.get("src")) and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def typed_lines(page):
    """The lines of shell blocks, and those after a prompt in other blocks."""
    for block in blocks(page):
        if block.type == "fence":
            lines = block.content.replace("\\\n", " ").splitlines()
            yield from lines if block.info == "sh" else (line[2:] for line in lines if line.startswith("$ "))


def arguments_in(line):
    """What the line gives to healthctl, or None if it does not run it."""
    if not (call := re.search(r"(?:^|[ (]|bin/)healthctl (?=-|[a-z])", line)) or re.search(
        r"(?:systemctl|journalctl|dpkg|rpm|dnf|apt|man) [^|&;]*$", line[: call.end()]
    ):
        return None
    words = shlex.shlex(line[call.end() :], posix=True, punctuation_chars=True)
    words.whitespace_split = True
    return list(itertools.takewhile(lambda word: word[:1] not in "|&;<>)", words))


def flags_of(parser):
    """Its own, and those of its subcommands."""
    own = {flag for action in help_pages.actions(parser) for flag in action.option_strings}
    return own.union({"--help"}, *map(flags_of, help_pages.subparsers(parser).values()))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_commands_in_blocks_parse(page):
    for arguments in filter(None, map(arguments_in, typed_lines(page))):
        if not {"--help", "--version"} & set(arguments):
            assert PARSER.parse_args(arguments).run


@each_page
def test_commands_in_the_text_exist_with_their_flags(page):
    """These have placeholders and may leave out required arguments, so they are not parsed whole."""
    commands = help_pages.subparsers(PARSER)
    for span in spans(page):
        if span.type == "code_inline" and (call := re.match(r"healthctl ([a-z]+)([^|]*)", span.content)):
            assert call[1] in commands, span.content
            assert set(re.findall(r"--[a-z-]+", call[2])) <= flags_of(commands[call[1]]), span.content


def test_a_wrong_flag_would_be_noticed():
    with pytest.raises(UsageError, match="--jsno"):
        PARSER.parse_args(arguments_in("ssh gpu001 dmesg | sudo healthctl check xid --jsno >out  # a remark"))
    assert ["status"] in map(arguments_in, typed_lines(REPOSITORY / "README.md"))


def test_the_table_of_what_is_tested_names_tests_that_exist():
    rows = re.findall(r"^\|(?:.*\|){4}(.*)\|$", (REPOSITORY / "docs/tested.md").read_text(), re.MULTILINE)
    named = set(re.findall(r"`(\w+)`", " ".join(rows)))
    assert named
    assert named <= {file.stem.removeprefix("test_") for file in REPOSITORY.glob("tests/lab/test_*.py")}


def test_the_index_and_the_readme_link_every_page():
    linked = {file for page in ("README.md", "docs/README.md") for file, _ in links(REPOSITORY / page)}
    assert set(REPOSITORY.glob("docs/**/*.md")) - linked == set()
