"""Each parser with sound inputs to start from. A target may raise nothing: it suppresses the refusals that its
callers expect, and where a judge reads the result, that must not break either."""

from tests.fuzz.targets import (  # noqa: F401
    kernel_files,
    logs,
    operators,
    own_formats,
    scrubbing,
    tool_output,
)
from tests.fuzz.targets.registry import TARGETS

__all__ = ["TARGETS"]
