"""Removing secrets from a snapshot.

They are found in the settings, then replaced wherever they occur: a command may echo its password into an
observation. A finding has the same mark in its place, so a replay still agrees.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec.inspect

from agent.config.secrets import (
    SECRET_NAME,
    SHORTEST_DISTINCT,
    SHORTEST_SECRET,
    each_string,
    env_values,
    masked,
    ordinary_values,
    passwords_in,
    scrubber,
)


def remove(
    content: dict[str, Any], tokens: Iterable[str], environ: Mapping[str, str], words: set[str]
) -> dict[str, Any]:
    """`words` are keys and enumerated values, which stay even if a password happens to equal one."""
    checks, tables = content["checks"], content["config"].get("checks", {})
    settings = [*tables.values(), *(check["case"]["settings"] for check in checks if check["case"])]
    secrets = {
        *tokens,
        *passwords_in(settings),
        *(v for name, v in environ.items() if SECRET_NAME.search(name)),
    }
    secrets |= {*map(unquote, secrets)}  # one in a URL is encoded there, and not where a tool prints it
    # A path or a device that is also an ordinary setting is no secret, and a replay needs it.
    values = {*env_values(settings)} - {*ordinary_values(settings)}
    distinct = {text for text in secrets | values if len(text) >= SHORTEST_DISTINCT}
    words = words | {
        content["format"],
        *(check["result"][key] for check in checks for key in ("name", "type")),
    }
    gently = scrubber(distinct, words)
    thoroughly = scrubber(distinct | {text for text in secrets if len(text) >= SHORTEST_SECRET}, words)

    def clean(check: dict[str, Any]) -> Any:
        """One command's `-p tcp` must not blank that word in the other checks' evidence."""
        own = [tables.get(check["result"]["name"]), check["case"] and check["case"]["settings"]]
        scrub = thoroughly if any(passwords_in(own)) else gently
        if check["case"]:
            check["case"]["settings"] = masked(check["case"]["settings"])
        return each_string(check, scrub)

    cleaned: dict[str, Any] = each_string(content | {"checks": [], "config": {}}, thoroughly)
    cleaned["checks"] = [clean(check) for check in checks]
    for name, table in tables.items():
        tables[name] = each_string(masked(table), thoroughly if any(passwords_in(table)) else gently)
    cleaned["config"] = each_string(content["config"], gently)
    return cleaned


def vocabulary(kinds: Iterable[Any]) -> set[str]:
    """The field names and literal values of these types."""
    words: set[str] = set()
    seen: set[int] = set()
    described = msgspec.inspect.multi_type_info([kind for kind in kinds if kind])
    pending: list[Any] = list(described)
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending += item
        elif isinstance(item, msgspec.inspect.LiteralType):
            words.update(map(str, item.values))
        elif isinstance(item, msgspec.inspect.Field):
            words.add(item.encode_name)
            pending.append(item.type)
        elif isinstance(item, msgspec.inspect.Type) and id(item) not in seen:
            seen.add(id(item))
            pending += msgspec.structs.astuple(item)
    return words
