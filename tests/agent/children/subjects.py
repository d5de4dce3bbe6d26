"""Functions for children to run."""

import ctypes
import os
import time


def act(step, what: str) -> int:
    step("first", 1)
    step(what)
    if what == "hang":
        time.sleep(600)
    if what == "segfault":
        ctypes.string_at(0)
    if what == "raise":
        raise OSError("no")
    if what == "nap":
        time.sleep(0.3)
    return os.getpid()


def descriptors(step, _: None) -> list[str]:
    with os.scandir("/proc/self/fd") as entries:
        return [os.getcwd(), *(os.readlink(entry.path) for entry in entries)]


def mistyped(step, _: None) -> int:
    return "seven"


def take(step, seconds: float) -> int:
    step("query")
    time.sleep(seconds)
    return os.getpid()
