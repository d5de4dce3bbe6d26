"""Turning one table into its struct, with errors that give the file, the key and the likely fix."""

import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct, structs

from agent.config.files import ConfigError

S = TypeVar("S", bound=Struct)

_WORDS = {
    "float": "a number",
    "int": "a whole number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
# A refusal reaches the TCP port, history and snapshots, so it does not quote these keys' values.
_MAY_HOLD_A_SECRET = re.compile(r"(command|args|env|password|secret|token|key)$")


def suggestion(word: str, choices: Iterable[str]) -> str:
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    close = [c for c in by_lower if c.startswith(f"{word.lower()}_")]
    close = close or difflib.get_close_matches(word.lower().replace("-", "_"), by_lower, 1, 0.7)
    return f"did you mean {by_lower[close[0]]}?" if close else f"use one of: {', '.join(by_lower.values())}"


class Tables:
    """Knows where each key was written."""

    def __init__(self, origins: Mapping[str, str]) -> None:
        self._origins = origins

    def written(self, key: str) -> bool:
        return key in self._origins

    def refuse(self, key: str, problem: str) -> NoReturn:
        known = key
        while known and known not in self._origins:
            known = known.rpartition(".")[0]
        raise ConfigError(f"{self._origins[known]}: {key}: {problem}" if known else f"{key}: {problem}")

    def table(self, key: str, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            self.refuse(key, f"must be a table; write [{key}] above its keys")
        return value

    def convert(self, key: str, value: object, kind: type[S], also: Iterable[str] = ()) -> S:
        """`also` lists other keys that this table takes, for suggestions."""
        table = self.table(key, value)
        fields = {field.encode_name: field for field in structs.fields(kind)}
        for name, item in table.items():
            if name not in fields:
                self.refuse(f"{key}.{name}", f"unknown key; {suggestion(name, [*fields, *also])}")
            try:
                msgspec.convert(item, fields[name].type)
            except msgspec.ValidationError as error:
                self.refuse(f"{key}.{name}", _reword(str(error), name, item, fields[name].type))
        try:
            return msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            culprit = next((name for name in table if re.match(rf"{re.escape(name)}\b", str(error))), None)
            self.refuse(
                f"{key}.{culprit}" if culprit else key, str(error).replace("Object missing", "missing")
            )


def _reword(message: str, name: str, value: object, kind: object) -> str:
    hidden = _MAY_HOLD_A_SECRET.search(name)
    shown = "what is written" if hidden else msgspec.json.encode(value).decode()[:80]
    if "matching regex '^/" in message:
        return f"{shown} must be absolute; start a path with /"
    if message.startswith("Invalid enum"):
        complaint = message.partition(" - at")[0].replace("Invalid", "invalid", 1)
        return f"{complaint}; use one of: {', '.join(_choices(kind))}"
    expected = message.partition(", got")[0].partition(" - at")[0].replace(" | null", "")
    expected = re.sub(
        r"`([a-z |]+)`", lambda m: " or ".join(_WORDS.get(w, w) for w in m[1].split(" | ")), expected
    )
    where = " in it" if " - at" in message else ""
    fix = ""
    if "a list" in expected and not where:
        fix = '; write ["word", "by", "word"]' if hidden else f"; write [{shown}]"
    elif isinstance(value, str) and "string" not in expected:
        fix = "; write it with no quotes or unit"
    elif isinstance(value, int | float) and "string" in expected:
        fix = "; put it in quotes"
    return f"{expected[0].lower()}{expected[1:]}{where}, not {shown}{fix}"


def _choices(kind: object) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return [str(choice) for choice in typing.get_args(kind)]
    return [choice for inner in typing.get_args(kind) for choice in _choices(inner)]
