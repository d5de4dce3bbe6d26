"""NVIDIA's own GPU diagnostic, `dcgmi diag`."""

from checks import NO_RESULT, Active, Case, Check, Code, Finding, Judgement, Metric, Summary, counted
from checks.dcgm.output import Diagnosis, Problem, Result, canonical, parse
from checks.dcgm.probe import Observation, probe
from checks.dcgm.settings import Settings
from checks.rules.gpus import GPU_CHECKS

_TIMEOUT_SECONDS = {1: 300.0, 2: 1200.0, 3: 5400.0, 4: 18000.0}

# From dcgm_errors.h.
_ISOLATE, _CONFIG, _RESET = 2, 5, 6
_HARDWARE = range(9, 16)
_SOFTWARE = range(3, 9)
_OF_THE_TEST_ITSELF = (3, 4, 7, 16)  # configuration, a library, launching EUD, DCGM's internals

CODE = Code("DCGM_FAILED")
TEST_FAILED = CODE.reason(
    "TEST_FAILED",
    "A DCGM test failed.",
    action="Follow DCGM's advice in the detail. If it recurs after a power-cycle, call the vendor.",
)
NEEDS_RESET = CODE.reason(
    "NEEDS_RESET",
    "DCGM found a hardware state that a GPU reset clears, such as a pending row remap.",
    action="Reset the GPU or reboot, then run healthctl check dcgm again.",
    repair="reset",
)
DEPLOYMENT = CODE.reason(
    "DEPLOYMENT",
    "DCGM found the node's software or settings unfit. That blames no hardware.",
    action="Correct what the detail names, then run healthctl check dcgm again.",
)
REQUIRED_TEST = CODE.reason(
    "REQUIRED_TEST",
    "A test that must pass (at level 4: EUD and NVBandwidth) is missing, was skipped or did not pass.",
    action="Install DCGM 4 with its proprietary plugins and the EUD package for this driver, or set require_tests.",
)
WARNING = CODE.reason(
    "WARNING",
    "DCGM warned, without failing the test.",
    action="Read DCGM's text in the detail.",
    status="warn",
)
TEST_BROKE = CODE.reason(
    "TEST_BROKE",
    "A DCGM test could not be carried out, which says nothing about the GPU.",
    action="Correct what the detail names; nv-hostengine's log has more. Then run healthctl check dcgm again.",
    status="error",
    scope="agent",
)
GPUS_UNTESTED = CODE.reason(
    "GPUS_UNTESTED",
    "DCGM tested fewer GPUs than the PCI bus shows.",
    action="Run healthctl check gpu and dcgmi discovery -l. Restart nv-hostengine if only it lacks a GPU.",
    status="error",
)

TESTS = Metric("dcgm_results", "Results of the last diagnostic: one for each test and GPU.")


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, seen = case.settings, case.observation
    said = seen.outcome.result("dcgmi")
    try:
        diagnosis = parse(said.stdout)
    except ValueError as error:
        words = " ".join((said.stderr or said.stdout).split())[:300]
        yield NO_RESULT("dcgmi", f"dcgmi exited with code {said.exit_code} and {error}: {words}".rstrip(": "))
        return
    if diagnosis.runtime_error:
        yield NO_RESULT("dcgmi", f"DCGM could not run: {' '.join(diagnosis.runtime_error.split())}")
        if not diagnosis.results:
            return
    findings = [finding for result in diagnosis.results if (finding := _finding(result, diagnosis))]
    findings += filter(None, (_unmet(canonical(test), diagnosis) for test in settings.required_tests))
    yield from findings
    if not any(finding.status in ("fail", "error") for finding in findings):
        yield from _unproven(settings, seen, diagnosis, said.exit_code)
    for status in ("pass", "warn", "fail", "skip"):
        yield TESTS(sum(result.status == status for result in diagnosis.results), status=status)
    yield Summary(_summary(settings, diagnosis))
    if findings and seen.kept:
        yield Summary(f"its output is in {seen.kept}")


def _finding(result: Result, diagnosis: Diagnosis) -> Finding | None:
    problems, subject = result.problems, result.entity or result.test
    serial = diagnosis.serials.get(result.entity)
    where = (f" on {result.entity}" if result.entity else "") + (f" (serial {serial})" if serial else "")
    why = " ".join(problem.text for problem in problems) or result.info or "DCGM gave no reason"
    if result.status not in ("pass", "warn", "fail", "skip"):
        return TEST_BROKE(subject, f"{result.test}{where} has the unknown status {result.status!r}: {why}")
    if result.status != "fail":
        warned = problems or result.status == "warn"
        return WARNING(subject, f"{result.test}{where} ({result.status}): {why}") if warned else None
    detail = f"{result.test} failed{where}: {why}"
    if not problems or any(problem.severity == _ISOLATE for problem in problems):
        return TEST_FAILED(subject, detail)
    if all(problem.severity == _RESET and problem.category in _HARDWARE for problem in problems):
        return NEEDS_RESET(subject, detail)
    if result.deployment and all(problem.category in _SOFTWARE for problem in problems):
        return DEPLOYMENT(subject, detail)
    return (TEST_BROKE if all(map(_is_about_the_test, problems)) else TEST_FAILED)(subject, detail)


def _is_about_the_test(problem: Problem) -> bool:
    return problem.category in _OF_THE_TEST_ITSELF or (
        problem.severity == _CONFIG and problem.category in _SOFTWARE
    )


def _unmet(test: str, diagnosis: Diagnosis) -> Finding | None:
    results = [result for result in diagnosis.results if result.test == test]
    if not results:
        return REQUIRED_TEST(test, f"{test} must pass, but DCGM {diagnosis.version} did not run it")
    if others := [result for result in results if result.status != "pass"]:
        how = ", ".join(f"{result.status} on {result.entity or 'the whole'}" for result in others)
        return REQUIRED_TEST(test, f"{test} must pass, but gave {how}. {others[0].info}".strip(". "))
    gpus = {result.entity for result in results if result.entity.startswith("GPU")}
    if 0 < len(gpus) < diagnosis.gpus:
        return REQUIRED_TEST(test, f"{test} must pass, but ran on {len(gpus)} of {diagnosis.gpus} GPUs")
    return None


def _unproven(settings: Settings, seen: Observation, diagnosis: Diagnosis, exit_code: int) -> Judgement:
    """Why a run in which nothing failed is still no pass."""
    ran = [
        result
        for result in diagnosis.results
        if result.status != "skip" and (settings.level == 1 or not result.deployment)
    ]
    loaded = {result.entity for result in ran if result.entity.startswith("GPU")}
    tested = diagnosis.gpus if settings.level == 1 else len(loaded)
    if exit_code:
        yield NO_RESULT("dcgmi", f"dcgmi exited with code {exit_code}, yet reported no failed test")
    elif not ran:
        yield NO_RESULT("dcgmi", f"DCGM ran no test of level {settings.level}")
    elif tested < (expected := max(seen.gpus_on_bus, diagnosis.gpus, 1)):
        yield GPUS_UNTESTED("", f"DCGM tested {tested} of {counted(expected, 'GPU')}")


def _summary(settings: Settings, diagnosis: Diagnosis) -> str:
    tests = {result.test for result in diagnosis.results}
    passed = tests - {result.test for result in diagnosis.results if result.status != "pass"}
    skipped = sorted({result.test for result in diagnosis.results if result.status == "skip"})
    return (
        f"DCGM {diagnosis.version or 'of unknown version'}, level {settings.level}: {len(passed)} of "
        f"{len(tests)} tests passed on {counted(diagnosis.gpus, 'GPU')}"
        + (f"; skipped: {', '.join(skipped)}" if skipped else "")
    )


CHECK = Check(
    description="NVIDIA's own GPU diagnostic, dcgmi diag, at level 1 to 4.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    part="gpu",
    # The checks that ask NVML: EUD takes control of the GPUs, which they would report as a fault.
    active=Active(_TIMEOUT_SECONDS[3], suspends=GPU_CHECKS),
    timeout_for=lambda settings: _TIMEOUT_SECONDS[settings.level],
    probe_settings=("level", "parameters"),
)
