"""Every GPU check on real, healthy hardware. A failure here is a bug in healthctl, or a sick node."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.node import markers

HOLD_A_GPU = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
print(cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0), flush=True)
sys.stdin.read()
"""


def report(machine, *arguments):
    done = machine.healthctl("check", "--json", *arguments, timeout=400)
    assert done.stdout, done.stderr
    print(done.stdout)
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


@contextlib.contextmanager
def process_on_a_gpu():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_GPU], **pipes) as process:
        assert process.stdout.readline() == b"0 0\n"
        yield


def test_the_passive_gpu_checks_find_the_node_usable(machine):
    for result in report(machine, "gpu", "xid").values():
        assert result["status"] in ("pass", "warn"), result
    detected = report(machine)
    for name in ("hbm", "nvlink", "imex"):  # not named, since not every GPU has these
        assert detected[name]["status"] in ("pass", "warn", "skip"), detected[name]


def test_every_cuda_symbol_is_in_the_real_driver(gpus):
    # Apart, or this process would keep the GPUs' device files open during the tests that follow.
    program = (
        "from checks.ranks.inside.libcuda import CUDA, bind; assert not bind('libcuda.so.1', CUDA).cuInit(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_all_reduce_passes_on_all_gpus_and_leaves_them_idle(machine, gpus, nccl):
    for _ in range(2):
        result = report(machine, "all_reduce", *nccl)["all_reduce"]
        assert result["status"] == "pass", result
        assert f"verified 256 MiB on {gpus} GPU" in result["summary"]


def test_all_reduce_gives_way_to_a_process_on_a_gpu(machine, nccl):
    with process_on_a_gpu():
        assert markers(report(machine, "all_reduce", *nccl)["all_reduce"]) == ["CHECK_ERROR[BUSY]"]


@pytest.mark.parametrize("transport", ["mnnvl", "ib_loopback"])
def test_all_reduce_passes_over_another_transport(machine, nccl, transport):
    if transport not in os.environ.get("HEALTHCTL_TRANSPORTS", "").split():
        pytest.skip(f"HEALTHCTL_TRANSPORTS does not list {transport}")
    result = report(machine, "all_reduce", "--set", f"transport={transport}", *nccl)["all_reduce"]
    assert result["status"] == "pass", result


def test_all_reduce_passes_through_pytorch(machine):
    if not (python := os.environ.get("HEALTHCTL_TORCH_PYTHON")):
        pytest.skip("HEALTHCTL_TORCH_PYTHON names no interpreter with a CUDA build of PyTorch")
    result = report(machine, "all_reduce", "--set", "backend=torch", "--set", f"python={python}")[
        "all_reduce"
    ]
    assert result["status"] == "pass", result
