"""NVIDIA's own GPU diagnostic, `dcgmi diag`."""

from checks import NO_RESULT, Active, Case, Check, Finding, Judgement, Metric, Summary, counted
from checks.dcgm.output import Diagnosis, canonical, parse
from checks.dcgm.probe import Observation, probe
from checks.dcgm.rating import finding_of
from checks.dcgm.reasons import CODE, GPUS_UNTESTED, REQUIRED_TEST
from checks.dcgm.settings import Settings
from checks.rules.gpus import GPU_CHECKS

_TIMEOUT_SECONDS = {1: 300.0, 2: 1200.0, 3: 5400.0, 4: 18000.0}
_FOUND_ERRORS = (226, 205)  # DCGM_ST_NVVS_ERROR and DCGM_ST_NVVS_ISOLATE_ERROR, as exit codes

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
    findings = [
        finding for result in diagnosis.results if (finding := finding_of(result, diagnosis, settings))
    ]
    findings += filter(None, (_unmet(canonical(test), diagnosis) for test in settings.required_tests))
    yield from findings
    if not any(finding.status in ("fail", "error") for finding in findings):
        yield from _unproven(settings, seen, diagnosis, said.exit_code)
    for status in ("pass", "warn", "fail", "skip"):
        yield TESTS(sum(result.status == status for result in diagnosis.results), status=status)
    yield Summary(_summary(settings, diagnosis))
    if seen.comparison_refused:
        yield Summary("not checked: speed between GPUs, which needs DCGM 3.3.5")
    if findings and seen.kept:
        yield Summary(f"its output is in {seen.kept}")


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
    # DCGM 4 exits so for any error that a result carries, even a skipped one (dcgmi/Diag.cpp).
    explained = exit_code in _FOUND_ERRORS and any(result.problems for result in diagnosis.results)
    if exit_code and not explained:
        yield NO_RESULT("dcgmi", f"dcgmi exited with code {exit_code}, yet reported no failed test")
    elif not ran:
        yield NO_RESULT("dcgmi", f"DCGM ran no test of level {settings.level}")
    elif settings.level == 1 and not (diagnosis.gpus or diagnosis.version):
        yield Summary("this old DCGM does not say which GPUs it tested")
    elif tested < (expected := max(seen.gpus_on_bus, diagnosis.gpus, 1)):
        yield GPUS_UNTESTED("", f"DCGM tested {tested} of {counted(expected, 'GPU')}")


def _summary(settings: Settings, diagnosis: Diagnosis) -> str:
    tests = {result.test for result in diagnosis.results}
    passed = tests - {result.test for result in diagnosis.results if result.status != "pass"}
    skipped = sorted({result.test for result in diagnosis.results if result.status == "skip"})
    return (
        f"DCGM {diagnosis.version or 'of unknown version'}, level {settings.level}: {len(passed)} of "
        f"{len(tests)} tests passed"
        + (f" on {counted(diagnosis.gpus, 'GPU')}" if diagnosis.gpus else "")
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
    probe_settings=("ignore_gpus", "level", "parameters", "slow_gpu_percent"),
)
