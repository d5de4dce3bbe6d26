"""The contract between healthctl and a check. docs/writing-a-check.md walks through it."""

from checks.contract.check import Active, Case, Check, Clear, Judgement, Remember, Skip, Summary
from checks.contract.children import Child, Diagnosis, Outcome, Step
from checks.contract.context import Context, Digest, KernelLog, KernelRecord, Paths, Reader
from checks.contract.findings import (
    BUSY,
    CRASHED,
    MISCONFIGURED,
    NO_RESULT,
    TIMEOUT,
    Code,
    Finding,
    ProbeError,
    Reason,
    Scope,
    Status,
)
from checks.contract.metrics import Metric, Sample
from checks.contract.settings import AbsolutePath, BaseSettings, Count, Percent, Seconds, require_pattern
from checks.contract.wording import counted

__all__ = [
    "BUSY",
    "CRASHED",
    "MISCONFIGURED",
    "NO_RESULT",
    "TIMEOUT",
    "AbsolutePath",
    "Active",
    "BaseSettings",
    "Case",
    "Check",
    "Child",
    "Clear",
    "Code",
    "Context",
    "Count",
    "Diagnosis",
    "Digest",
    "Finding",
    "Judgement",
    "KernelLog",
    "KernelRecord",
    "Metric",
    "Outcome",
    "Paths",
    "Percent",
    "ProbeError",
    "Reader",
    "Reason",
    "Remember",
    "Sample",
    "Scope",
    "Seconds",
    "Skip",
    "Status",
    "Step",
    "Summary",
    "counted",
    "require_pattern",
]
