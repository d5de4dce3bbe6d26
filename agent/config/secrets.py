"""The passwords and `env` values in a check's settings, and taking them out of a text."""

import functools
import json
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from agent.text import printable
from checks.contract.judging import encode

REMOVED = "REDACTED"

SHORTEST_SECRET = 3  # a shorter one is removed only where it is set
SHORTEST_DISTINCT = 6  # a shorter value, such as NCCL_DEBUG's WARN, is also an ordinary word
_SHORTEST_FRAGMENT = 6  # of a secret that a cap on output has cut

_WORDS = r"pass(?:word|wd|phrase)|secret|token|credentials?|(?:api|access|auth|private|secret)[_-]?key"
SECRET_NAME = re.compile(
    rf"(?:{_WORDS}|(?:^|[_-])(?:pass|pw|key|auth|authorization|community)|[_-]pwd)$", re.I
)
_PASSWORD_FLAGS = ("-p", "-P", "-A", "-C", "-X")  # mysql, sshpass, ipmitool, SNMP
_LOGIN_FLAGS = ("-u", "-U", "-a", "--user")  # curl and check_http take USER:PASSWORD
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=[\w+-]*[A-Za-z0-9]{20})[\w+=.-]*")
_AFTER_A_CUT = re.compile(r"( \(|; )")  # how a finding goes on after the output that it quotes
_VALUE = r"""([^\s"'\\,;&|]+)"""
_IN_TEXT = re.compile(
    rf"""(?:(?:{_WORDS})(?:=["']?|\\?": ?\\?")|--(?:{_WORDS}) (?!-)|\bBearer |Authorization: Basic ){_VALUE}"""
    r"""|://[^\s/:@"]*:([^\s/@"]+)(?=@)""",
    re.I,
)


def of_check(settings: Any) -> Callable[[str], str] | None:
    """What takes a check's passwords and `env` values out of a text. None if its settings hold none."""
    return _of_encoded(encode(settings))


@functools.lru_cache(256)
def _of_encoded(encoded: bytes) -> Callable[[str], str] | None:
    settings = msgspec.json.decode(encoded)
    passwords = {*passwords_in(settings)}
    passwords |= {*map(unquote, passwords)}
    values = {*env_values(settings)} - {*ordinary_values(settings)}
    if not (passwords or values or any(_is_command(key, value) for key, value, _ in _leaves(settings))):
        return None
    distinct = {text for text in passwords | values if len(text) >= SHORTEST_DISTINCT}
    scrub = scrubber(distinct, set())
    # A short one goes only where it stands alone, and a number such as NCCL_IB_TIMEOUT's is no secret.
    short = {
        text for text in passwords | {v for v in values if not v.isdecimal()} if len(text) >= SHORTEST_SECRET
    }
    if not (short := short - distinct):
        return scrub
    alone = re.compile(
        rf"(?:(?<![A-Za-z0-9])|(?<=-[pP]))(?:{'|'.join(map(re.escape, sorted(short)))})(?![A-Za-z0-9])"
    )
    return lambda text: alone.sub(REMOVED, scrub(text))


def masked(value: Any, key: str = "") -> Any:
    """Settings, with a mark in place of each secret, however short."""
    if isinstance(value, dict):
        if key == "env":
            return dict.fromkeys(value, REMOVED)
        return value if key == "severity" else {name: masked(item, name) for name, item in value.items()}
    if not isinstance(value, list):
        return REMOVED if isinstance(value, str) and SECRET_NAME.search(key) else value
    if not _is_command(key, value):
        return [masked(item, key) for item in value]
    arguments = list(value)
    for at, secret in _in_arguments(value):
        before, found, after = arguments[at].rpartition(secret)
        arguments[at] = before + REMOVED + after if found else arguments[at]
    # A script can quote or escape its password, which then does not occur as it is read.
    for at in {at for at, secret in _in_arguments(arguments) if secret != REMOVED}:
        arguments[at] = REMOVED
    return arguments


def each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): each_string(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [each_string(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _is_command(key: str, value: Any) -> bool:
    wanted = key.endswith(("command", "args", "argv", "arguments"))
    return wanted and isinstance(value, list) and all(isinstance(item, str) for item in value)


def _leaves(value: Any, key: str = "", in_env: bool = False) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(value, dict):
        for name, item in value.items() if key != "severity" else ():
            yield from _leaves(item, name, key == "env")
    elif isinstance(value, list) and not _is_command(key, value):
        for item in value:
            yield from _leaves(item, key, in_env)
    else:
        yield key, value, in_env


def passwords_in(settings: Any) -> Iterator[str]:
    for key, value, in_env in _leaves(settings):
        if _is_command(key, value):
            yield from (secret for _, secret in _in_arguments(value))
        elif SECRET_NAME.search(key) and (in_env or isinstance(value, str)):
            yield str(value)
        elif isinstance(value, str):
            yield from _in_text(value)


def env_values(settings: Any) -> Iterator[str]:
    return (str(value) for _, value, in_env in _leaves(settings) if in_env)


def ordinary_values(settings: Any) -> Iterator[str]:
    return (value for _, value, in_env in _leaves(settings) if isinstance(value, str) and not in_env)


def _in_text(text: str) -> Iterator[str]:
    return (found[1] or found[2] for found in _IN_TEXT.finditer(text))


def _in_arguments(arguments: list[str]) -> Iterator[tuple[int, str]]:
    """Each password-like part, with the position of its argument."""
    for at, (flag, argument) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if secret := _password(flag, argument):
            yield at, secret
        elif len(words := _shell_words(argument)) > 1:  # the script of sh -c
            yield from ((at, secret) for _, secret in _in_arguments(words))
        yield from ((at, secret) for secret in _in_text(argument))


def _password(flag: str, argument: str) -> str:
    named = re.fullmatch(r"([\w-]+)(?:=|: *)(.+)", argument, re.DOTALL)
    if (flag.startswith("-") or flag.endswith(":")) and SECRET_NAME.search(flag.removesuffix(":")):
        return "" if argument.startswith("--") else argument
    if named and SECRET_NAME.search(named[1]):
        return named[2]
    if flag in _LOGIN_FLAGS or argument.startswith("--user="):
        return argument.partition(":")[2]
    attached = argument[2:] if argument.startswith(("-p", "-P")) else ""
    guess = argument if flag in _PASSWORD_FLAGS or _RANDOM.fullmatch(argument) else attached
    # These flags also take ports and paths.
    return "" if re.fullmatch(r"\d{1,5}|[/-].*", guess) else guess


def _shell_words(script: str) -> list[str]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        return script.split()


def scrubber(secrets: set[str], words: set[str]) -> Callable[[str], str]:
    lines = {
        line for s in secrets for line in map(str.strip, s.splitlines()) if len(line) >= _SHORTEST_FRAGMENT
    }
    spellings = {spelling for s in (secrets | lines) - {REMOVED} for spelling in _spellings(s)}
    longest_first = sorted(spellings, key=len, reverse=True)
    whole = re.compile("|".join(map(re.escape, [REMOVED, *longest_first])))
    # What is left of a path when it is cut is just another path.
    cut = [s for s in longest_first if len(s) > _SHORTEST_FRAGMENT and not s.startswith("/")]

    def in_text(found: re.Match[str]) -> str:
        return found[0].removesuffix(found[1] or found[2]) + REMOVED

    def scrub(text: str) -> str:
        if text in words:
            return text
        text = whole.sub(REMOVED, text)
        for secret in cut:
            text = _without_fragments(text, secret)
        return _IN_TEXT.sub(in_text, text)

    return scrub


def _spellings(secret: str) -> Iterator[str]:
    yield from (secret, printable(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    yield quote(secret, "", errors="replace")
    yield from (secret.replace("'", quoted) for quoted in ("'\\''", "'\"'\"'"))  # as sh -x and shlex write it


def _without_fragments(text: str, secret: str) -> str:
    """The secret's start at the end of the text or of a quoted output, and its end at the start."""
    at = text.rfind(secret[:_SHORTEST_FRAGMENT])
    start, *after = _AFTER_A_CUT.split(text[at:], 1)
    if at > 0 and secret.startswith(start.rstrip(".\u2026")):
        text = text[:at] + REMOVED + "".join(after)
    end = text.find(secret[-_SHORTEST_FRAGMENT:]) + _SHORTEST_FRAGMENT
    if _SHORTEST_FRAGMENT <= end < len(text) and secret.endswith(text[:end]):
        text = REMOVED + text[end:]
    return text
