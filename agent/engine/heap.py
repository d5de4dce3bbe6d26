"""Keeping the agent's heap small."""

import ctypes
import gc

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone


def give_back() -> None:
    """Return free memory to the node.

    malloc keeps every page that it has touched, and buffers for large reads wander over its heap, so without
    this the agent creeps up for days while holding no more than before.
    """
    gc.collect()
    if _malloc_trim:
        _malloc_trim(0)
