"""all_reduce's nccl backend: the real library, and every fault on stand-ins built on the real headers."""

import signal
import subprocess
import sys

import pytest

from tests.checks.all_reduce.runs import POINTS, gpu_node, log_of, only_finding, run
from tests.lab.fault_matrix import CASES, assert_named, started
from tests.standins.cuda import EVERY_RANK, SYSTEM_NOT_READY
from tests.standins.nvml import install_gpus


@pytest.fixture(scope="module")
def real_nccl(lab_work):
    return lab_work / "all-reduce/nccl/nvidia/nccl"


@pytest.fixture
def cuda(node, real_nccl):
    cuda = gpu_node(node, nccl_header=real_nccl / "include/nccl.h")
    yield cuda
    assert not cuda.living()


def victim(stage):
    return list(POINTS).index(stage) % 4


@pytest.fixture(scope="module")
def matrix(request, real_nccl):
    cudas = {}

    def arrange(node, stage, fault):
        cuda = cudas[stage, fault] = gpu_node(node, nccl_header=real_nccl / "include/nccl.h")
        point, call = POINTS[stage]
        if fault == "late":
            cuda.hang(victim(stage), point, call=call)
        else:
            cuda.signal(
                victim(stage), point, signal.SIGKILL if fault == "killed" else signal.SIGSTOP, call=call
            )
        return "startup_timeout_seconds = 4\nstall_timeout_seconds = 3", cuda.reached

    with started(request, arrange) as results:
        yield {case: (results[case], cudas[case]) for case in results}


@pytest.mark.full
@pytest.mark.parametrize(("stage", "fault"), CASES)
def test_a_fault_at_a_stage_gives_that_stage_and_rank(matrix, stage, fault):
    result, cuda = matrix[stage, fault]
    assert_named(result.result(), stage, fault, cuda.gpus.addresses[victim(stage)])
    assert not cuda.living()


def test_every_symbol_is_in_the_real_library_and_its_id_fits_our_struct(real_nccl):
    program = (
        "import ctypes, sys; from checks.all_reduce.libnccl import NCCL, UniqueId, bind\n"
        "ids = (UniqueId * 2)(); ctypes.memset(ids, 0xAA, ctypes.sizeof(ids))\n"
        "assert bind(sys.argv[1], NCCL).ncclGetUniqueId(ids) == 0\n"
        "assert ids[0].internal[-1] != 0xAA and set(ids[1].internal) == {0xAA}"
    )
    library = real_nccl / "lib/libnccl.so.2"
    subprocess.run([sys.executable, "-c", program, library], env={"NCCL_SOCKET_IFNAME": "lo"}, check=True)


def test_the_real_library_without_a_driver_is_a_clear_error(node, real_nccl):
    install_gpus(node, count=2)
    finding = only_finding(run(node, f"nccl_library = '{real_nccl}/lib/libnccl.so.2'"), "IMPORT", "error")
    assert "libcuda.so.1: cannot open" in finding["detail"]
    assert "health is unknown" in finding["detail"]


def test_the_real_library_on_a_driver_too_old_for_it_is_a_clear_error(node, cuda, real_nccl):
    result = run(node, f"nccl_library = '{real_nccl}/lib/libnccl.so.2'")
    assert "suits this driver" in only_finding(result, "PROCESS_GROUP", "error")["action"]


def test_the_real_librarys_log_reaches_us_though_the_sites_nccl_conf_names_a_file(node, cuda, real_nccl):
    conf = node.write("nccl.conf", f"NCCL_DEBUG_FILE={node.root}/nccl.log\n")
    settings = (
        f"nccl_library = '{real_nccl}/lib/libnccl.so.2'\nenv = {{ NCCL_CONF_FILE = '{conf}' }}\nranks = 1"
    )
    assert "NCCL WARN" in log_of(only_finding(run(node, settings), "PROCESS_GROUP", "error"), 0)


def test_four_ranks_pass(node, cuda):
    result = run(node, "message_mib = 32")
    assert result["status"] == "pass", result
    assert "verified 32 MiB on 4 GPUs" in result["summary"]


def test_one_gpu_passes_with_no_bandwidth_claim(node, cuda):
    result = run(node, "ranks = 1")
    assert result["status"] == "pass"
    assert "1 of 4 GPUs" in result["summary"]
    assert "GB/s" not in result["summary"]


def test_a_spinning_rank_is_told_from_those_that_wait_in_the_same_call(node, cuda):
    cuda.hang(1, "ncclCommInitRank", "spin")
    finding = only_finding(run(node, "startup_timeout_seconds = 2"), "PROCESS_GROUP")
    assert finding["subject"] == cuda.gpus.addresses[1]
    assert "spinning" in finding["detail"]


def test_a_rank_that_is_slow_to_start_but_in_time_passes(node, cuda):
    cuda.delay(3, "cuInit", 3)
    assert run(node, "stall_timeout_seconds = 2")["status"] == "pass"


def test_an_error_that_every_gpu_meets_in_turn_singles_out_none(node, cuda):
    cuda.delay(3, "load", 1)
    cuda.fail(EVERY_RANK, "cuInit", SYSTEM_NOT_READY)
    finding = only_finding(run(node), "DEVICE")
    assert finding["detail"].startswith("all 4 ranks failed")
    assert "Fabric Manager" in finding["action"]


@pytest.mark.parametrize(
    ("how", "call", "reason", "words"),
    [
        ("spoil_output", 0, "VERIFICATION", "had a wrong sum"),
        ("shift_output", 0, "VERIFICATION", "element 0 was"),
        ("drop_output", 22, "VERIFICATION", "was nan"),
        ("spoil_input", 1, "VERIFICATION", "had its input change"),
        ("withhold", 0, "VERIFICATION", "is missing from the sum"),
        ("stale_read", 2, "VERIFICATION", "the wait returned early"),
        ("flip_read", 3, "VERIFICATION", "changed between two reads"),
        ("flip_read", 1, "TENSOR", "was written as"),
    ],
)
def test_wrong_data_names_the_rank_behind_it(node, cuda, how, call, reason, words):
    cuda.corrupt(2, how, call=call)
    finding = only_finding(run(node), reason)
    assert finding["subject"] == cuda.gpus.addresses[2]
    assert words in finding["detail"]


def test_mnnvl_passes_only_if_nccl_really_used_it(node, cuda):
    node.write("dev/nvidia-caps-imex-channels/channel0", "")
    assert run(node, "transport = 'mnnvl'")["status"] == "pass"
    cuda.fail(EVERY_RANK, "no_fabric", 1)
    finding = only_finding(run(node, "transport = 'mnnvl'"), "TRANSPORT", "error")
    assert "IMEX was not tested" in finding["detail"]
