"""What one result of DCGM's means. The numbers are those of dcgm_errors.h and dcgm_errors.c in 4.6.0."""

import re

from msgspec import structs

from checks import Finding
from checks.contract.findings import STATUSES
from checks.dcgm.output import Diagnosis, Problem, Result
from checks.dcgm.reasons import DEPLOYMENT, NEEDS_RESET, SLOW_GPU, TEST_BROKE, TEST_FAILED, WARNING
from checks.dcgm.settings import Settings
from checks.hbm import FAILED as REMAP_FAILED
from checks.rules.gpus import recovery
from checks.xid.reasons import mildest

_MONITOR, _ISOLATE, _CONFIG, _RESET = 1, 2, 5, 6
_HARDWARE = range(9, 16)
_SOFTWARE = range(3, 9)
_OF_THE_TEST_ITSELF = (3, 4, 7, 16)  # configuration, a library, launching EUD, DCGM's internals

_NO_FABRIC_MANAGER, _BELOW_GFLOPS = 108, 110
# Errors that another check sees too, and which take its remedy.
_PERMANENT = (7, 8, 80, 118)  # too many retired pages, a failed row remap, the SRAM threshold
_RECOVERY_ACTIONS = {125: 1, 126: 2, 127: 3, 128: 4}
_XIDS = {4: "48", 81: "95", 120: "79", 131: "94"}
_XID = re.compile(r"Detected XID (\d{1,9}) for GPU")  # error 101 has its number nowhere else
_DEPLOYMENT_OF_HARDWARE = ("software", "page_retirement", "page_retirement_row_remap", "inforom")
_REPAIRS = ("none", "reset", "replace")


def finding_of(result: Result, diagnosis: Diagnosis, settings: Settings) -> Finding | None:
    """That of its gravest problem, with the text of all."""
    problems, subject = result.problems, result.entity or result.test
    serial = diagnosis.serials.get(result.entity)
    where = (f" on {result.entity}" if result.entity else "") + (f" (serial {serial})" if serial else "")
    why = " ".join(problem.text for problem in problems) or result.info or "DCGM gave no reason"
    if result.status not in ("pass", "warn", "fail", "skip"):
        return TEST_BROKE(subject, f"{result.test}{where} has the unknown status {result.status!r}: {why}")
    if not problems and result.status in ("pass", "skip"):
        return None
    gravest = max(
        (_rate(problem, result, settings) for problem in problems or [Problem("")]),
        key=lambda f: (STATUSES.index(f.status), _REPAIRS.index(f.repair), f.reason == TEST_FAILED.name),
    )
    how = f" failed{where}" if result.status == "fail" else f"{where} ({result.status})"
    return structs.replace(gravest, subject=subject, detail=f"{result.test}{how}: {why}")


def _rate(problem: Problem, result: Result, settings: Settings) -> Finding:
    """A finding that lacks its subject and detail."""
    needs_reset = problem.severity == _RESET and problem.category in _HARDWARE
    if problem.error in _PERMANENT:
        return TEST_FAILED("", "", action=REMAP_FAILED.action, repair=REMAP_FAILED.repair)
    if problem.error in _RECOVERY_ACTIONS:
        _, action, repair = recovery(_RECOVERY_ACTIONS[problem.error])
        return (NEEDS_RESET if repair == "reset" else TEST_FAILED)("", "", action=action, repair=repair)
    if number := xid[1] if (xid := _XID.search(problem.text)) else _XIDS.get(problem.error):
        status, action, repair = mildest(number)
        return (TEST_FAILED if status == "fail" else WARNING)(
            "", "", status=status, action=action, repair=repair
        )
    if problem.error == _BELOW_GFLOPS and settings.comparison:
        return SLOW_GPU("", "")
    if problem.severity == _ISOLATE or needs_reset:
        return (NEEDS_RESET if needs_reset else TEST_FAILED)("", "")
    if result.status != "fail":
        return WARNING("", "")
    if problem.severity == _MONITOR:
        untested = problem.category in _OF_THE_TEST_ITSELF or problem.error == _NO_FABRIC_MANAGER
        return (TEST_BROKE if untested else WARNING)("", "")
    # In early DCGM 3 an error has no category, but each deployment test has its own name.
    software = (
        problem.category in _SOFTWARE if problem.category else result.test not in _DEPLOYMENT_OF_HARDWARE
    )
    if result.deployment and software:
        return DEPLOYMENT("", "")
    return (TEST_BROKE if _is_about_the_test(problem) else TEST_FAILED)("", "")


def _is_about_the_test(problem: Problem) -> bool:
    return problem.category in _OF_THE_TEST_ITSELF or (
        problem.severity == _CONFIG and problem.category in _SOFTWARE
    )
