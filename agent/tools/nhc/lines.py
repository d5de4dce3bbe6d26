"""Reading nhc.conf as NHC splits it. Its lines are shell code, and nothing here runs or expands them."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from agent.config.only_on import OnlyOn
from agent.errors import UsageError

EVERYWHERE = "*"
MAX_LINES = 20_000

# Words that mean to a shell what they say: no expansion, operator or escape outside single quotes.
_WORD = r"""(?:[^\s'"$`\\;&|<>(){}~]|'[^']*'|"[^"$`\\]*")+"""
_PLAIN = re.compile(rf"(?!#){_WORD}(?:[ \t]+(?!#){_WORD})*(?=(?:[ \t]+#.*)?\Z)")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\([^()]*\)|\{[^{}]*\}|[ \t]#.*""")
_ASSIGNMENTS = re.compile(r"(?:export\s+)?(?:[A-Za-z_]\w*\+?=[^\s;&|]*(?:[\s;]+|\Z))+")
_OTHER_SETUP = re.compile(r"(?:\.|source|export|declare|unset|function|cd|umask|ulimit)\s|\w+\s*\(\)")
_TEMPLATE = re.compile(r"\s*\{[{%]")
_GLOB_PART = r"[\w.*?-]|\[(?:\d-\d|\d)+\]"
_REGEX_PART = r"\.\*|\\\.|[\w.-]|\[(?:\d-\d|\d)+\]"


class Line(NamedTuple):
    number: int
    mask: str
    check: str  # "" if the line is not MASK || CHECK

    @property
    def words(self) -> list[str]:
        """Without a closing comment. Empty unless it is one command whose words need no shell."""
        plain = _PLAIN.match(self.check)
        return shlex.split(plain[0]) if plain else []

    @property
    def variables(self) -> list[str]:
        """Those that it sets, if it does nothing else."""
        bare = _QUOTED.sub("", self.check)
        return re.findall(r"(?:^|[\s;])(\w+)\+?=", bare) if _ASSIGNMENTS.fullmatch(bare) else []

    @property
    def is_setup(self) -> bool:
        """Whether it prepares the shell for later lines, and checks nothing."""
        return bool(self.variables or _OTHER_SETUP.match(self.check))

    def __str__(self) -> str:
        text = f"{self.mask} || {self.check}" if self.check else self.mask
        return f"line {self.number}: {text.removeprefix(f'{EVERYWHERE} || ')}"


def parse(text: str) -> list[Line]:
    """Every line but the blank ones and the comments. Raises UsageError."""
    if "\0" in text or text.count("\n") > MAX_LINES:
        raise UsageError(f"it has NUL bytes or more than {MAX_LINES} lines, so it is no nhc.conf")
    lines = []
    for number, line in _joined(text):
        if _TEMPLATE.match(line):
            raise UsageError(f"line {number} is a Jinja template; translate the file that it renders to")
        mask, _, check = (part.strip() for part in line.partition("||"))
        if mask and check and not mask.startswith("#"):
            lines.append(Line(number, mask, check))
        elif line.strip() and not mask.startswith("#"):
            lines.append(Line(number, line.strip(), ""))
    if not any(line.check for line in lines):
        raise UsageError("it has no line of the form HOSTS || CHECK, so it is no nhc.conf")
    return lines


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """As the shell's `read` gives them: a backslash joins lines, or stands for the character after it."""
    number = 1
    for raw in re.findall(r"(?:[^\\\n]|\\.?)*\n?", text, re.DOTALL):
        yield number, re.sub(r"\\(.)", r"\1", raw.replace("\\\n", ""), flags=re.DOTALL).rstrip("\n")
        number += raw.count("\n")


def hosts(mask: str) -> str | None:
    """The mask as a value of `only_on`, or None if it has no such form."""
    if mask.startswith("{") and mask.endswith("}"):
        # NHC pads a range to the width of its end, where Slurm pads it to that of its start.
        found = re.sub(r"\[(\d+)-(\d+)\]", lambda m: f"[{m[1].zfill(len(m[2]))}-{m[2]}]", mask[1:-1])
    elif regex := re.fullmatch(rf"/(\^?)((?:{_REGEX_PART})*)(\$?)/", mask, re.ASCII):
        parts = [{".*": "*", ".": "?", "\\.": "."}.get(p, p) for p in re.findall(_REGEX_PART, regex[2])]
        found = _with_ranges("".join(["" if regex[1] else "*", *parts, "" if regex[3] else "*"]))
    elif re.fullmatch(rf"(?:{_GLOB_PART})+", mask, re.ASCII):
        found = _with_ranges(mask)
    else:
        return None
    if re.fullmatch(r"\*+(\?\*+)?", found):
        return EVERYWHERE
    try:
        OnlyOn(found)
    except UsageError:
        return None
    return found


def _with_ranges(glob: str) -> str:
    """A class of digits such as `[13-5]` is `[1,3-5]` in a host list."""
    return re.sub(r"\[(.*?)\]", lambda m: "[" + ",".join(re.findall(r"\d-\d|\d", m[1])) + "]", glob)
