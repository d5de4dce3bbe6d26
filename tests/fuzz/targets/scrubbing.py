"""Removing secrets from a snapshot."""

import json
import shlex
from urllib.parse import quote

from agent.tools.snapshots import secrets
from tests.fuzz.targets.registry import target, text

_CORE = "hunter2"
# Each way to hand a command a password.
_SETTINGS = (
    lambda secret: {"command": ["tool", "--password", secret]},
    lambda secret: {"command": ["tool", f"--api-key={secret}"]},
    lambda secret: {"command": ["tool", "-P", secret]},
    lambda secret: {"command": ["tool", f"-p{secret}"]},
    lambda secret: {"command": ["curl", "-u", f"admin:{secret}"]},
    lambda secret: {"command": ["curl", f"https://admin:{quote(secret, '')}@bmc.example/"]},
    lambda secret: {"command": ["sh", "-c", shlex.join(["tool", "--password", secret])]},
    lambda secret: {"command": ["sh", "-c", shlex.join(["ssh", "bmc", shlex.join(["tool", "-P", secret])])]},
    lambda secret: {"command": ["tool"], "env": {"LICENCE": secret}},
    lambda secret: {"command": ["tool"], "api_token": secret},
)


@target(*(f"{chr(way)}a b\0c$\0login as \0-p\0tcp\0--token=abcdef" for way in range(len(_SETTINGS))))
def planted_secrets(data):
    """One byte picks the way. Then, between NULs: the secret's two ends, other output, and other arguments."""
    start, end, noise, *others = (text(data[1:]) + "\0\0").split("\0")
    if _CORE in text(data):
        return
    secret = f"x{start}{_CORE}{end}x"  # one that starts like a path or an option is left alone
    settings = _SETTINGS[sum(data[:1]) % len(_SETTINGS)](secret)
    settings["command"] += others
    said = [
        noise + spelling + noise for spelling in (secret, json.dumps(secret), repr(secret), quote(secret, ""))
    ]
    check = {
        "result": {"name": "site", "type": "command"},
        "case": {"settings": settings, "observation": said},
    }
    content = {"format": "", "config": {"checks": {"site": settings}}, "checks": [check], "history": said}
    words = {*content, *check, *check["result"], *check["case"], *settings}
    cleaned = secrets.remove(content, [], {}, words)
    assert _CORE not in json.dumps(cleaned)
    assert len(cleaned["checks"][0]["case"]["settings"]["command"]) == len(settings["command"])
