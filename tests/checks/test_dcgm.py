import contextlib
import json
import signal
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.children.leases import Leases, Note
from agent.engine.configuration import read_config
from checks import Outcome
from checks.dcgm import CHECK
from checks.dcgm.output import parse
from checks.dcgm.probe import Observation, Said
from checks.testing import Bench
from tests.node import HEALTHCTL, eventually, markers
from tests.standins import dcgm
from tests.standins.dcgm import Dcgm, document, outcome
from tests.standins.nvml import install_gpus

both_versions = pytest.mark.parametrize("major", [3, 4])


def judge(said, exit_code=0, on_bus=2, **settings):
    text = said if isinstance(said, str) else json.dumps(said, indent=3)
    return Bench(CHECK, named=True, **settings).judge(
        Observation(Outcome("done", Said(exit_code, text)), on_bus)
    )


def found(verdict):
    return [(finding.status, finding.reason, finding.subject) for finding in verdict.findings]


@both_versions
@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_healthy_node_passes(major, level):
    verdict = judge(document(level, major=major), level=level)
    assert (verdict.status, f"DCGM {major}." in verdict.summary) == ("pass", True)
    assert "passed on 2 GPUs" in verdict.summary


@both_versions
def test_a_failure_names_the_test_the_gpu_its_serial_and_dcgms_advice_once(major):
    broken = {1: outcome("Fail", "Memory mismatch. Run a field diagnostic.", dcgm.ISOLATE)}
    [finding] = judge(document(major=major, memory=broken), 205).findings
    assert str(finding) == (
        "DCGM_FAILED[TEST_FAILED]: memory failed on GPU 1 (serial 1651): Memory mismatch. Run a field diagnostic."
    )


@both_versions
@pytest.mark.parametrize(
    ("test", "severity", "category", "status", "reason", "repair"),
    [
        ("software", dcgm.CONFIG, dcgm.SOFTWARE, "fail", "DEPLOYMENT", "none"),
        ("software", dcgm.RESET, dcgm.SOFTWARE, "fail", "DEPLOYMENT", "none"),
        ("software", dcgm.RESET, dcgm.MEMORY, "fail", "NEEDS_RESET", "reset"),
        ("targeted_power", dcgm.TRIAGE, dcgm.PERFORMANCE, "fail", "TEST_FAILED", "none"),
        ("pcie", dcgm.TRIAGE, dcgm.CUDA, "fail", "TEST_FAILED", "none"),
        ("eud", dcgm.ISOLATE, dcgm.EUD, "fail", "TEST_FAILED", "none"),
        ("eud", dcgm.TRIAGE, dcgm.EUD, "error", "TEST_BROKE", "none"),
        ("pcie", dcgm.TRIAGE, dcgm.INTERNAL, "error", "TEST_BROKE", "none"),
        ("pcie", dcgm.CONFIG, dcgm.SOFTWARE, "error", "TEST_BROKE", "none"),
    ],
)
def test_hardware_is_blamed_only_where_dcgm_blames_it(
    major, test, severity, category, status, reason, repair
):
    said = document(major=major, **{test: {0: outcome("Fail", "the cause", severity, category)}})
    [finding] = judge(said, 226).findings
    assert (finding.status, finding.reason, finding.repair) == (status, reason, repair)
    assert finding.detail.endswith("the cause")


@both_versions
@pytest.mark.parametrize("status", ["Warn", "Pass", "Skip"])
def test_a_warning_is_shown(major, status):
    verdict = judge(
        document(major=major, pcie={0: outcome(status, "Clocks were throttled")}), 226 * (major == 4)
    )
    assert found(verdict) == [("warn", "WARNING", "GPU 0")]
    assert "Clocks were throttled" in verdict.findings[0].detail


@both_versions
@pytest.mark.parametrize(
    ("text", "error", "severity", "category", "expected"),
    [
        ("Thermal violations totaling 0.0 seconds", 41, dcgm.MONITOR, 9, ("warn", "WARNING", "none")),
        ("A field could not be read", 27, dcgm.MONITOR, dcgm.INTERNAL, ("error", "TEST_BROKE", "none")),
        ("CUDA could not start", 108, dcgm.MONITOR, dcgm.CUDA, ("error", "TEST_BROKE", "none")),
        ("Row remapping failed", 80, dcgm.RESET, dcgm.MEMORY, ("fail", "TEST_FAILED", "replace")),
        ("Row remapping failed", 80, dcgm.ISOLATE, dcgm.MEMORY, ("fail", "TEST_FAILED", "replace")),
        ("Recovery action: 2", 126, dcgm.ISOLATE, 15, ("fail", "NEEDS_RESET", "reset")),
        ("Recovery action: 3", 127, dcgm.RESET, 15, ("fail", "TEST_FAILED", "none")),
        ("Detected XID 119 for GPU 0", 101, dcgm.TRIAGE, 5, ("fail", "TEST_FAILED", "reset")),
        ("Detected XID 94 for GPU 0", 101, dcgm.TRIAGE, 5, ("warn", "WARNING", "none")),
        ("Detected XID 149 for GPU 0", 101, dcgm.TRIAGE, 5, ("warn", "WARNING", "none")),
        ("Detected XID 43 for GPU 0", 101, dcgm.TRIAGE, 5, ("pass", "WARNING", "none")),
        ("Detected 9.00 GFLOPs for GPU 0", 110, dcgm.TRIAGE, 2, ("warn", "SLOW_GPU", "none")),
    ],
)
def test_dcgms_severity_decides_and_remedies_agree_with_the_other_checks(
    major, text, error, severity, category, expected
):
    said = document(major=major, memory={0: outcome("Fail", text, severity, category, error)})
    assert [(f.status, f.reason, f.repair) for f in judge(said, 226).findings] == [expected]


def test_a_mild_error_hides_no_grave_one_and_a_grave_one_fails_a_test_that_passed():
    mild, grave = outcome("Fail", "warm", dcgm.MONITOR, 9), outcome("Pass", "bad", dcgm.ISOLATE)
    both = mild | {"warnings": mild["warnings"] + grave["warnings"]}
    for result in (both, grave):
        assert found(judge(document(memory={0: result}), 205)) == [("fail", "TEST_FAILED", "GPU 0")]


def test_a_site_that_sets_dcgms_own_tolerance_gets_dcgms_verdict():
    slow = document(memory={0: outcome("Fail", "slow", dcgm.TRIAGE, 2, 110)})
    assert judge(slow, 226, parameters=["diagnostic.gflops_tolerance_pcnt=0.2"]).status == "fail"


@pytest.mark.slow
def test_the_gpus_speeds_are_compared_where_dcgm_can(node):
    tool = Dcgm(node)
    assert "not checked" not in node.check("dcgm")["summary"]
    assert tool.arguments()[-2:] == ["--parameters", "diagnostic.gflops_tolerance_pcnt=0.1"]
    tool.downgrade()
    result = node.check("dcgm")
    assert (result["status"], "not checked: speed between GPUs" in result["summary"]) == ("pass", True)


def test_a_failure_of_no_one_gpu_is_read_from_the_tests_summary():
    said = document()
    said["DCGM Diagnostic"]["test_categories"][1]["tests"][0]["test_summary"] = outcome("Fail", "Xid 79")
    assert found(judge(said, 226)) == [("fail", "TEST_FAILED", "memory")]


@pytest.mark.parametrize("test", ["eud", "nvbandwidth"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (None, "did not run it"),
        ({0: outcome("Skip"), 1: outcome("Skip")}, "skip on GPU 0, skip on GPU 1"),
        ({1: outcome("Skip")}, "skip on GPU 1"),
        ({1: None}, "ran on 1 of 2 GPUs"),
    ],
)
def test_at_level_4_eud_and_nvbandwidth_must_pass_on_every_gpu(test, change, words):
    assert judge(document(4), level=4).status == "pass"
    assert judge(document(3, **{test: change}), level=3).status == "pass"
    verdict = judge(document(4, **{test: change}), level=4)
    assert found(verdict) == [("fail", "REQUIRED_TEST", test)]
    assert words in verdict.findings[0].detail


def test_dcgm_3_has_no_nvbandwidth_so_level_4_passes_only_if_the_site_waives_it():
    assert found(judge(document(4, major=3), level=4)) == [("fail", "REQUIRED_TEST", "nvbandwidth")]
    assert judge(document(4, major=3), level=4, require_tests=["EUD Test"]).status == "pass"


def test_skipped_tests_are_named():
    assert "skipped: eud" in judge(document(eud={0: outcome("Skip"), 1: outcome("Skip")})).summary


@pytest.mark.parametrize(
    ("said", "exit_code", "words"),
    [
        ("Error: unable to connect", 255, "code 255 and it printed no JSON: Error: unable to connect"),
        ('No engine\n{"DCGM Diagnostic": {"runtime_error": "Driver\\nis gone"}}', 226, "run: Driver is gone"),
        ('{"DCGM GPU Diagnostic": {"runtime_error": "DCGM is paused"}}', 0, "DCGM is paused"),
        ('{"DCGM Diagnostic": {"test_categories": [', 0, "not as expected"),
        ('{"DCGM Diagnostic": {}}', 0, "ran no test"),
        ("{}", 0, "holds no diagnostic"),
        (document(1), 0, "ran no test of level 3"),
        (document(), 226, "code 226, yet reported no failed test"),
        (document(major=3, pcie={0: outcome("Odd")}), 0, "unknown status 'odd'"),
        (document(gpus=1), 0, "tested 1 of 2 GPUs"),
    ],
)
def test_a_run_that_proves_nothing_is_an_error(said, exit_code, words):
    verdict = judge(said, exit_code)
    assert (verdict.status, words in verdict.findings[0].detail) == ("error", True), verdict


def test_older_dcgm_3_gives_warnings_as_text_and_leaves_holes_in_its_arrays():
    test = {"name": "PCIe", "results": [None, {"gpu_id": "1", "status": "Fail", "warnings": "Low bandwidth"}]}
    said = {"DCGM GPU Diagnostic": {"test_categories": [{"category": "Integration", "tests": [None, test]}]}}
    assert [f.detail for f in judge(said, 226).findings] == ["pcie failed on GPU 1: Low bandwidth"]


@given(
    st.sampled_from([3, 4]), st.integers(0, 3000), st.integers(0, 40), st.text('{}[]":,nul0\n', max_size=6)
)
def test_damaged_output_is_refused_or_judged_but_never_breaks_the_judge(major, at, cut, filler):
    text = json.dumps(document(major=major, memory={1: outcome("Fail", "bad")}))
    text = text[:at] + filler + text[at + cut :]
    with contextlib.suppress(ValueError):
        parse(text)
    verdict = judge(text, 226)
    assert verdict.status in ("fail", "error")
    assert "CRASHED" not in [finding.reason for finding in verdict.findings]


def test_it_runs_dcgmi_with_the_level_and_keeps_its_output(node):
    tool = Dcgm(node, level=2)
    node.configure('[checks.dcgm]\nlevel = 2\nparameters = ["pcie.a=1", "memory.b=2"]')
    assert node.check("dcgm")["status"] == "pass"
    assert tool.arguments() == ["diag", "--run", "2", "--json", "--parameters", "pcie.a=1;memory.b=2"]
    [kept] = node.state_dir.glob("evidence/dcgm/*/dcgmi-diag.txt")
    assert json.loads(kept.read_text()) == document(2)


def test_without_dcgmi_it_is_an_error(node):
    node.env["PATH"] = str(node.root)
    assert markers(node.check("dcgm")) == ["CHECK_ERROR[MISCONFIGURED]"]


@pytest.mark.slow
def test_the_agents_nvml_probes_pause_until_a_prolog_has_stopped_the_diagnostic(node):
    gpus, tool = install_gpus(node, count=2), Dcgm(node)
    node.configure("[checks.gpu]\ninterval_seconds = 0.1\n[gates.prolog]\nmax_age_seconds = 0.2")
    node.serve()
    tool.hold()
    with subprocess.Popen(
        [HEALTHCTL, "check", "dcgm", "--local"], env=node.env, stdout=subprocess.PIPE
    ) as run:
        eventually(tool.running)
        eventually(lambda: markers(node.check("gpu")) == ["CHECK_ERROR[BUSY]"])
        gpus.fail(1, "Handle", 15)
        assert node.gate() == "ADMIT"
        assert node.gate(job="7").startswith("DENY GPU")
        assert not tool.running()
        assert b"CHECK_ERROR[BUSY]" in run.communicate()[0]


@pytest.mark.parametrize(("stopped_ago", "found"), [(1, ["CHECK_ERROR[BUSY]"]), (31, [])])
def test_nvml_probes_wait_for_a_diagnostic_that_is_stopping_but_not_for_ever(node, stopped_ago, found):
    install_gpus(node, count=2)
    node.configure("[checks.gpu]")
    leases, deadline = (
        Leases(read_config(str(node.config)).paths.runtime + "/leases"),
        time.monotonic() - stopped_ago,
    )
    held = [leases.try_take(resource, Note("dcgm"), deadline) for resource in ("load", "suspended:gpu")]
    assert markers(node.check("gpu")) == found
    for lease in held:
        lease.release()


def test_the_diagnostic_is_stopped_even_if_healthctl_is_killed(node):
    tool = Dcgm(node)
    tool.hold()
    with subprocess.Popen([HEALTHCTL, "check", "dcgm"], env=node.env) as run:
        eventually(tool.running)
        run.send_signal(signal.SIGKILL)
    eventually(lambda: not tool.running())
