"""The built-in checks: each module or package here that is not part of the frame exports a `CHECK`."""

import importlib
import os
from typing import Any

from checks.contract.check import Check

ALIASES = {"vast_mount": "vast"}
_FRAME = {"catalog", "contract", "readers", "testing", "py"}


def built_in_types() -> list[str]:
    names = {entry.partition(".")[0] for entry in os.listdir(os.path.dirname(__file__))}
    return sorted(name for name in names - _FRAME if name[:1].isalpha())


def built_in(check_type: str) -> Check[Any, Any, Any]:
    check: Check[Any, Any, Any] = importlib.import_module(f"checks.{check_type}").CHECK
    return check
