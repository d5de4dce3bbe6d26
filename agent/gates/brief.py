"""A finding cut down to what and where, for a drain reason or a job's comment."""

import re

from msgspec import structs

from checks import Finding

# What differs from node to node or from run to run, and what repeats the rest. `status` has it all.
_LEFT_OUT = re.compile(
    r"(?:, )?GPU-[0-9a-f]{8}-[0-9a-f-]{27}(?=\))|GPU-[0-9a-f]{8}-[0-9a-f-]{27}, "
    r'|: "(?:NVRM|nvidia-nvswitch).*'
    r"| \([^()]*\d s after boot\)"
    r"| \(pid \d[^()]*\)"
)
_DURATION = re.compile(r",? (?:after|for|in) \d+(?:\.\d+)? s\b")


def brief(finding: Finding) -> Finding:
    """A shared fault reads the same on every node, so that `sinfo -R` gives one row for an outage."""
    detail = _LEFT_OUT.sub("", finding.detail[:2000]).replace(" ()", "").replace('"', "'")
    if finding.scope == "agent":
        detail = _DURATION.sub("", detail)
    elif finding.scope == "shared" and re.search(r"\d", detail.replace(finding.subject, "")):
        detail = finding.subject or "a shared fault"
    return structs.replace(finding, detail=detail)
