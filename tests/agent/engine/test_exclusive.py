import asyncio
import time

from agent.children.leases import Leases, Note
from agent.engine import exclusive


def stopped(folder, seconds_ago):
    leases = Leases(str(folder))
    return leases, leases.try_take("load", Note("dcgm"), time.monotonic() - seconds_ago)


def test_a_gate_waits_for_a_load_that_is_slow_to_stop(tmp_path):
    leases, lease = stopped(tmp_path, 8)

    async def ask():
        asyncio.get_running_loop().call_later(0.05, lease.release)
        return await exclusive.preempt(leases, "7", 60)

    assert asyncio.run(ask()) is None


def test_a_gate_waits_no_longer_than_its_budget(tmp_path):
    leases, lease = stopped(tmp_path, 8)
    assert asyncio.run(exclusive.preempt(leases, "7", 0.05)).marker == "CHECK_ERROR[STUCK]"
    lease.release()
