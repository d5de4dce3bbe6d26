"""The real command and real ranks, on a stand-in cuBLAS. tests/lab has many more faults."""

import pytest

from tests.checks.all_reduce.runs import gpu_node
from tests.checks.compute.runs import named, run


@pytest.fixture
def cuda(node):
    cuda = gpu_node(node, count=3).install_cublas()
    yield cuda
    assert not cuda.living()


def test_healthy_gpus_pass_and_the_summary_says_what_was_covered(node, cuda):
    node.env |= {"NVIDIA_TF32_OVERRIDE": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = run(node)
    assert result["status"] == "pass", result
    assert "size 48 in FP32, FP64, TF32, BF16, INT8 on 3 GPUs for 0.01 s (cuBLAS 12.9.3)" in result["summary"]
    assert "BF16 700 TFLOPS, INT8 1400 TOPS, memory 3000 GB/s, GPU to host 40 GB/s" in result["summary"]
    assert "; digests: FP32 " in result["summary"]
    assert not any("NVIDIA_TF32_OVERRIDE" in each for each in cuda.environments().values())


def test_a_gpu_that_is_wrong_once_and_one_that_is_always_inexact_are_each_named(node, cuda):
    cuda.miscalculate(0, "wrong_int8", call=3)
    cuda.miscalculate(2, "inexact_fp64")
    cuda.slow(1, "product", 90)
    cuda.gpus.set(1, power_limit_milliwatts=500_000)
    first, second, third = cuda.gpus.addresses
    result = run(node)
    assert named(result) == [
        ("WRONG_ANSWER", "fail", first),
        ("DISAGREES", "fail", third),
        ("SLOW", "warn", second),
    ]
    assert "element 2303 was" in result["findings"][0]["detail"]
    assert "its power limit is 500 W, against 700 W" in result["findings"][2]["detail"]
