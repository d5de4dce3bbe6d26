"""The real command and real ranks, on stand-in libraries. tests/lab has every fault at every stage."""

import os
import signal
import tempfile

import pytest

from tests.checks.all_reduce.runs import gpu_node, log_of, only_finding, run
from tests.node import markers
from tests.standins.cuda import ECC_UNCORRECTABLE, EVERY_RANK, NCCL_SYSTEM_ERROR, OUT_OF_MEMORY


@pytest.fixture
def cuda(node):
    cuda = gpu_node(node, count=3)
    yield cuda
    assert not cuda.living()


def test_healthy_gpus_pass_whatever_the_callers_environment_and_teardown_prints(node, cuda):
    node.env |= {"CUDA_VISIBLE_DEVICES": "", "RANK": "5", "NCCL_P2P_DISABLE": "1"}
    cuda.fail(EVERY_RANK, "ncclCommDestroy", 0, "[Service thread] Accept failed: error")
    result = run(node, "message_mib = 5\nenv = { NCCL_ALGO = 'Ring' }")
    assert result["status"] == "pass", result
    assert "verified 5 MiB on 3 GPUs (NCCL 2.32.7)" in result["summary"]
    seen = [(e["RANK"], e["NCCL_ALGO"], e.get("NCCL_P2P_DISABLE")) for e in cuda.environments().values()]
    assert sorted(seen) == [(rank, "Ring", None) for rank in "012"]


@pytest.mark.slow
def test_a_killed_rank_is_named_rather_than_those_that_complain_and_each_run_keeps_its_logs(node, cuda):
    cuda.signal(1, "ncclAllReduce", signal.SIGKILL)
    killed = only_finding(run(node), "COLLECTIVE")
    assert killed["subject"] == cuda.gpus.addresses[1]

    cuda.heal()
    cuda.fail(2, "cuMemcpyHtoD_v2", ECC_UNCORRECTABLE)
    spoiled = only_finding(run(node), "TENSOR")
    assert spoiled["subject"] == cuda.gpus.addresses[2]
    assert "CUDA_ERROR_ECC_UNCORRECTABLE" in log_of(spoiled, 2)
    assert "remote process exited" in log_of(killed, 0)


def test_a_rank_stuck_in_the_driver_is_diagnosed_with_its_waiting_peers(node, cuda):
    cuda.hang(2, "ncclAllReduce", "block", call=2)
    finding = only_finding(run(node, "stall_timeout_seconds = 3"), "COLLECTIVE")
    assert finding["subject"] == cuda.gpus.addresses[2]
    assert "stuck in the driver" in finding["detail"]
    assert "2 more waited for it to arrive" in finding["detail"]
    assert "most recent call first" in log_of(finding, 0)


def test_a_rank_is_stuck_in_the_driver_when_only_one_of_nccls_threads_is(node, cuda):
    cuda.hang(1, "kernel", "block", call=2)
    finding = only_finding(run(node, "stall_timeout_seconds = 3"), "COLLECTIVE")
    assert finding["subject"] == cuda.gpus.addresses[1]
    assert "stuck in the driver" in finding["detail"]


def test_one_wrong_element_at_the_far_end_names_its_gpu(node, cuda):
    cuda.corrupt(1, "spoil_output")
    finding = only_finding(run(node), "VERIFICATION")
    assert finding["subject"] == cuda.gpus.addresses[1]
    assert f"element {(1 << 18) - 1} was" in finding["detail"]


def test_a_budget_that_ends_during_start_up_blames_no_gpu(node, cuda):
    cuda.hang(EVERY_RANK, "ncclCommInitRank", "sleep")
    result = run(node, "", "--budget", 4)
    assert result["status"] == "error"
    assert result["findings"][0]["code"] == "ALL_REDUCE_FAILED"
    assert "health is unknown" in result["findings"][0]["detail"]


def test_running_out_of_gpu_memory_is_an_error(node, cuda):
    cuda.fail(0, "cuMemAlloc_v2", OUT_OF_MEMORY)
    assert "message_mib" in only_finding(run(node), "TENSOR", "error")["action"]


def test_the_gpu_that_cuda_does_not_see_is_named(node, cuda):
    cuda.show(cuda.gpus.addresses[1:])
    assert only_finding(run(node), "DEVICE")["subject"] == cuda.gpus.addresses[0]


@pytest.mark.slow
def test_mnnvl_with_no_imex_channel_is_an_error_yet_still_finds_a_bad_gpu(node, cuda):
    finding = only_finding(run(node, "transport = 'mnnvl'"), "TRANSPORT", "error")
    assert "nvidia-caps-imex-channels has no channel" in finding["detail"]
    assert {each["NCCL_MNNVL_ENABLE"] for each in cuda.environments().values()} == {"0"}
    cuda.fail(1, "cuMemAlloc_v2", ECC_UNCORRECTABLE)
    assert only_finding(run(node, "transport = 'mnnvl'"), "TENSOR")["subject"] == cuda.gpus.addresses[1]


def test_a_broken_imex_fails_mnnvl_without_naming_a_gpu(node, cuda):
    node.write("dev/nvidia-caps-imex-channels/channel0", "")
    warning = "MNNVL (cliqueSize 3) is available but not working on this system."
    cuda.fail(EVERY_RANK, "ncclCommInitRank", NCCL_SYSTEM_ERROR, warning)
    finding = only_finding(run(node, "transport = 'mnnvl'"), "PROCESS_GROUP")
    assert finding["subject"] == ""
    assert "nvidia-imex-ctl" in finding["action"]


def test_bandwidth_below_the_sites_floor_fails_after_one_retry(node, cuda):
    only_finding(run(node, "min_busbw_gbps = 5000\nranks = 2"), "SLOW")
    assert len(cuda.environments()) == 4


def test_no_rank_starts_beside_a_process_on_a_gpu(node, cuda):
    cuda.gpus.set(2, pids=[4242])
    result = run(node)
    assert markers(result) == ["CHECK_ERROR[BUSY]"]
    assert "4242" in result["findings"][0]["detail"]
    assert not cuda.environments()


def test_a_gpu_that_the_gpu_check_ignores_is_neither_tested_nor_waited_for(node, cuda):
    display, other, _ = cuda.gpus.addresses
    cuda.gpus.set(0, pids=[4242], mig=1)
    result = run(node, f"[checks.gpu]\nignore = ['{display}']\n[checks.nvlink]\nignore = ['{other}']")
    assert result["status"] == "pass", result
    assert "on 2 GPUs" in result["summary"]
    assert f"ignored: {display}" in result["summary"]
    visible = [each["CUDA_VISIBLE_DEVICES"] for each in cuda.environments().values()]
    assert visible == [f"{cuda.gpus.uuid(1)},{cuda.gpus.uuid(2)}"] * 2


def test_an_ignored_gpu_that_hangs_nvml_takes_no_time_from_the_others(node, cuda):
    cuda.gpus.hang(0, "Handle")
    result = run(node, f"ignore = ['{cuda.gpus.addresses[0]}']", "--budget", 15)
    assert result["status"] == "pass", result
    assert f"ignored: {cuda.gpus.addresses[0]}" in result["summary"]


def test_it_skips_when_its_own_list_ignores_every_gpu(node, cuda):
    assert run(node, f"ignore = {cuda.gpus.addresses}")["status"] == "skip"
    assert not cuda.environments()


def test_mig_skips(node, cuda):
    cuda.gpus.set(1, mig=1)
    assert run(node)["status"] == "skip"
    assert not cuda.environments()


def test_a_missing_library_is_an_error_that_names_it(node, cuda):
    finding = only_finding(run(node, "nccl_library = '/absent/libnccl.so.2'"), "IMPORT", "error")
    assert "/absent/libnccl.so.2" in finding["detail"]


def test_a_run_clears_the_folder_that_a_killed_one_left_long_ago(node):
    left = tempfile.mkdtemp(prefix="healthctl-ranks-", dir="/dev/shm")
    os.utime(left, (0, 0))
    run(node, "backend = 'torch'\ntorch_backend = 'gloo'\nranks = 1\npython = 'true'")
    assert not os.path.exists(left)


def test_a_missing_interpreter_is_an_error_that_names_it(node):
    result = run(node, "backend = 'torch'\ntorch_backend = 'gloo'\npython = '/absent/python'")
    assert "/absent/python" in only_finding(result, "HARNESS", "error")["detail"]


def test_a_wrapper_that_dies_when_asked_for_a_stack_has_hung_and_not_crashed(node):
    wrapper = node.write("python", """#!/bin/sh\nprintf '{"step": "%s"}\\n' import device >&3\nsleep 600\n""")
    wrapper.chmod(0o755)
    settings = f"backend = 'torch'\ntorch_backend = 'xccl'\nranks = 1\npython = '{wrapper}'\n"
    finding = only_finding(run(node, settings + "startup_timeout_seconds = 2"), "DEVICE")
    assert "hung at the device stage" in finding["detail"]
