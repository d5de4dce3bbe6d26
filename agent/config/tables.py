"""Turning one table into its struct, with errors that give the file, the key and the likely fix."""

import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct, structs

from agent.config.files import ConfigError
from agent.config.secrets import SECRET_NAME

S = TypeVar("S", bound=Struct)

_WORDS = {
    "float": "a number",
    "int": "a whole number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
_AT_THE_TOP = ("only_on", "preset")
# A refusal reaches the TCP port, history and snapshots, so it does not quote these keys' values.
_MAY_HOLD_A_SECRET = re.compile(r"(command|args|argv|arguments|env|key)$")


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
        table = self._checked_by_key(key, value, kind, also)
        try:
            return msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            self._refuse_table(key, table, str(error))

    def convert_part(self, key: str, value: object, kind: type[Struct], also: Iterable[str] = ()) -> None:
        """For a table that other files add to: a complaint that names a key which is not here is let pass."""
        table = self._checked_by_key(key, value, kind, also)
        try:
            msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            elsewhere = {field.encode_name for field in structs.fields(kind)} - table.keys()
            if not elsewhere & set(re.findall(r"\w+", str(error))):
                self._refuse_table(key, table, str(error))

    def _checked_by_key(
        self, key: str, value: object, kind: type[Struct], also: Iterable[str]
    ) -> dict[str, Any]:
        table = self.table(key, value)
        fields = {field.encode_name: field for field in structs.fields(kind)}
        for name, item in table.items():
            if name in _AT_THE_TOP and name not in fields:
                self.refuse(f"{key}.{name}", "belongs at the top of the file, above its first table")
            if name not in fields:
                self.refuse(f"{key}.{name}", f"unknown key; {suggestion(name, [*fields, *also])}")
            try:
                msgspec.convert(item, fields[name].type)
            except msgspec.ValidationError as error:
                self.refuse(f"{key}.{name}", _reword(str(error), name, item, fields[name].type))
        return table

    def _refuse_table(self, key: str, table: dict[str, Any], message: str) -> NoReturn:
        culprit = next((name for name in table if re.match(rf"{re.escape(name)}\b", message)), None)
        self.refuse(f"{key}.{culprit}" if culprit else key, _in_plain_words(message))


def _reword(message: str, name: str, value: object, kind: object) -> str:
    if about_text := re.match(r"Expected `str` (?:matching regex|of length >= 1\b)", message):
        value = _at(value, message)
    hidden = _MAY_HOLD_A_SECRET.search(name) or SECRET_NAME.search(name)
    shown = "what is written" if hidden else msgspec.json.encode(value).decode()[:80]
    if "matching regex '^/" in message and "\\u0000" not in shown:
        return f"{shown} must be absolute; start a path with /"
    if about_text:
        forms = (m.description for m in _constraints(kind) if m.pattern and repr(m.pattern) in message)
        form = next(forms, None) or ("text of another form" if value else "some text")
        return f"expected {form}, not {shown}"
    if message.startswith("Expected `array` of length >= 1"):
        return "has an empty list in it" if " - at" in message else "is empty; give it one item or more"
    if message.startswith("Object "):
        return _in_plain_words(message)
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


def _in_plain_words(message: str) -> str:
    message = re.sub(r"Object missing required field `(.*?)`", r"needs the key \1", message)
    message = re.sub(r"Object contains unknown field `(.*?)`", r"has the unknown key \1", message)
    return re.sub(r" - at `\$\[(\d+)\].*`", lambda item: f", in item {int(item[1]) + 1}", message)


def _at(value: Any, message: str) -> object:
    """The part of a list or table that msgspec's message points at, as far as it says."""
    for index, key in re.findall(r"\[(\d+)\]|\.(\w+)", message.partition(" - at `$")[2].partition("[...")[0]):
        value = value[int(index)] if index else value[key]
    return value


def _constraints(kind: object, seen: tuple[object, ...] = ()) -> Iterator[msgspec.Meta]:
    if isinstance(kind, msgspec.Meta):
        yield kind
    elif kind not in seen:
        is_struct = Struct in getattr(kind, "__mro__", ())
        inner = [f.type for f in structs.fields(kind)] if is_struct else typing.get_args(kind)  # type: ignore[arg-type]
        for each in inner:
            yield from _constraints(each, (*seen, kind))


def _choices(kind: object) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return [str(choice) for choice in typing.get_args(kind)]
    return [choice for inner in typing.get_args(kind) for choice in _choices(inner)]
