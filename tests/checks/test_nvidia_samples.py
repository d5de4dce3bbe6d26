"""Third-party captures from NVIDIA's machines. Their accepted verdicts are model-labelled."""

import csv
import ctypes
import os
import re
import shutil
from pathlib import Path

import pynvml
import pytest

from checks import KernelLog, Paths, xid
from checks.catalog import built_in
from checks.contract.findings import worst
from checks.imex import CHECK as IMEX
from checks.readers import saved_log
from checks.readers.nvml import session
from checks.testing import Bench
from checks.xid.digest import DriverDigest
from tests.checks import test_dcgm, test_imex
from tests.standins.nvml_dumps import load_dump, load_links


def cases(folder, column, pattern):
    """The files of a folder's index whose names match, with their accepted verdicts."""
    if not (samples := os.environ.get("HEALTHCTL_SAMPLES")):
        return []
    with Path(samples, folder, "index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t", quoting=csv.QUOTE_NONE))
    found = [row for row in rows if re.match(pattern, row["file"])]
    assert found
    return [pytest.param(Path(samples, folder, r["file"]), r[column].split("|"), id=r["file"]) for r in found]


def judge_log(path):
    digest, bench = DriverDigest(), Bench(xid.CHECK, named=True)
    for record in saved_log.read(str(path)):
        digest.add(record)
    bench.uptime = 0
    return bench.judge(xid.Observation(KernelLog(digest.summary(), saved=True)))


def judge_diagnostic(path):
    text = path.read_text()
    level = 1 if "Hardware" not in text else 3 if "Stress" in text else 2
    return test_dcgm.judge(text, 226 if "warnings" in text or "Fail" in text else 0, on_bus=1, level=level)


def load_here(gpus, monkeypatch):
    """Give this process's pynvml the stand-in: a copy, since the loader opens one file only once."""
    library = ctypes.CDLL(shutil.copy(gpus.folder / "libnvidia-ml.so.1", gpus.folder / "copy.so"))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(session, "_library", lambda: library)
    session.initialise.cache_clear()


@pytest.mark.parametrize(("path", "accepted"), cases("nvidia", "expected", "smi/|nvlink/"))
def test_a_dump_through_the_real_pynvml(node, monkeypatch, request, path, accepted):
    gpus = (load_dump if path.parent.name == "smi" else load_links)(node, path.read_text())
    load_here(gpus, monkeypatch)
    request.addfinalizer(session.initialise.cache_clear)
    paths = Paths(procfs=str(node.procfs), sysfs=str(node.sysfs), devfs=str(node.devfs))
    verdicts = [Bench(built_in(name)).run(paths) for name in ("gpu", "hbm", "nvlink")]
    assert worst(verdict.status for verdict in verdicts) in accepted, [v.findings for v in verdicts]
    summary = verdicts[0].summary
    assert summary.startswith(f"{len(gpus.addresses)} GPU")
    assert not re.search(r"unnamed|temperature(?! limit)", summary), "the dump was not understood"


@pytest.mark.parametrize(
    ("path", "accepted"),
    cases("nvidia", "expected", "kernel/")
    # The log of a hung task is for the kernel check.
    + cases(
        "field", "accepted", r"(nvrm-|s?xid(?!45-then-hung)|full-xid|boot-|api-mismatch|fallen-off|app-)"
    ),
)
def test_a_kernel_log(path, accepted):
    verdict = judge_log(path)
    assert verdict.status in accepted, verdict.findings


@pytest.mark.parametrize(("path", "accepted"), cases("nvidia", "expected", "dcgm/"))
def test_a_diagnostic(path, accepted):
    assert judge_diagnostic(path).status in accepted


@pytest.mark.parametrize(("path", "accepted"), cases("nvidia", "expected", "imex/"))
def test_an_imex_listing(path, accepted):
    assert Bench(IMEX).judge(test_imex.ready(path.read_text())).status in accepted


def test_the_remedies_and_the_files_that_no_index_lists(samples):
    def remedies(verdict):
        return [(finding.reason, finding.repair) for finding in verdict.findings]

    assert remedies(judge_log(samples / "nvidia/kernel/derived-xid154-imex.log")) == [("154", "none")]
    remap = judge_diagnostic(samples / "nvidia/dcgm/derived-remap-failure-4.6.json")
    assert remedies(remap) == [("TEST_FAILED", "replace")]
    assert judge_diagnostic(samples / "field/dcgm-old-pass.json").status == "pass"
    for name in ("old", "gb10"):
        verdict = judge_diagnostic(samples / f"field/dcgm-{name}-persistence.json")
        assert remedies(verdict)[0] == ("DEPLOYMENT", "none")
    trays = test_imex.ready((samples / "field/imex-two-trays.txt").read_text())
    assert Bench(IMEX).judge(trays).status == "pass"
