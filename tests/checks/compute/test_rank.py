import os

import pytest

from checks.compute.rank import move_near

GPU = "0000:18:00.0"


@pytest.mark.parametrize(
    ("sockets", "numa_node", "near", "asked"),
    [(2, 1, True, [[1, 32]]), (2, -1, False, []), (1, -1, True, [])],
)
def test_a_rank_moves_next_to_its_gpu_or_says_that_it_could_not(
    node, monkeypatch, sockets, numa_node, near, asked
):
    calls = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: calls.append(cpus))
    for number in range(sockets):
        node.write(f"sys/devices/system/node/node{number}/cpulist", "")
    node.write(f"sys/bus/pci/devices/{GPU}/numa_node", f"{numa_node}\n")
    node.write(f"sys/bus/pci/devices/{GPU}/local_cpus", "00000001,00000002\n")
    assert (move_near(str(node.sysfs), GPU), calls) == (near, asked)
