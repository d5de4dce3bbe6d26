"""Keeping the agent small."""

import ctypes
import gc
import importlib
import importlib.util
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone


def import_aiohttp_server() -> None:
    """Put off the package's `__init__`, whose client costs 4 MiB and parses every trusted certificate."""
    spec = importlib.util.find_spec("aiohttp")
    if "aiohttp" in sys.modules or not (spec and (loader := spec.loader)):
        return
    package = sys.modules["aiohttp"] = importlib.util.module_from_spec(spec)

    def complete(name: str) -> object:
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__version__"] = "3"  # all that the server wants of it, for a header
    try:
        importlib.import_module("aiohttp.web_server")
    except (ImportError, AttributeError):  # a release that wants more
        loader.exec_module(package)
    else:
        vars(package)["__getattr__"] = complete  # for a plugin that uses the client


def give_back() -> None:
    """Return free memory to the node.

    malloc keeps every page that it has touched, and buffers for large reads wander over its heap, so without
    this the agent creeps up for days while holding no more than before.
    """
    gc.collect()
    if _malloc_trim:
        _malloc_trim(0)
