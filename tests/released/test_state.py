"""What a release stored has the same effect today. The nodes' hardware no longer shows any of it."""

import contextlib
import json
import re
import sqlite3

import pytest

from tests.node import eventually
from tests.released.nodes import FIXTURES, FullNode, SmallNode, restore
from tests.standins.nvme import entry

# Their place in the file may change, so they are tested by their effect alone.
SLURMS_FACTS = re.compile(r"slurm/|overrides\.(guarded|repeat_offender)")


def releases(part):
    found = sorted(FIXTURES.glob(f"*/{part}"))
    assert found
    return pytest.mark.parametrize("fixture", found, ids=[folder.parent.name for folder in found])


def stored_fields(node):
    """Every key of the state file, and the name of every field below it."""

    def fields(path, value):
        yield path
        if isinstance(value, dict):
            for key, item in value.items():  # a key that is not a plain word is data, such as an address
                yield from fields(f"{path}.{key if re.fullmatch('[a-z_]+', key) else '*'}", item)
        for item in value if isinstance(value, list) else ():
            yield from fields(f"{path}[]", item)

    with contextlib.closing(sqlite3.connect(node.state_dir / "state.sqlite")) as file:
        facts = file.execute("SELECT key, value FROM facts").fetchall()
    found = {field for key, value in facts for field in fields(key, json.loads(value))}
    return {field for field in found if not SLURMS_FACTS.match(field)}


def assert_among(expected, objections):
    found = {(o["check"], o["finding"]["reason"], o["finding"]["subject"], o["waived"]) for o in objections}
    assert not expected - found, f"forgotten: {sorted(expected - found)}"


def report(node):
    return json.loads(node.request("/v1/report")[1])


def local_gate(node):
    done = node.healthctl("gate", "prolog", "--local", "--json")
    assert done.returncode == 2, done
    return json.loads(done.stdout)["objections"]


def assert_history_begins_as_released(node, fixture):
    released = json.loads((fixture / "history.json").read_text())
    today = json.loads(node.healthctl("history", "--json").stdout)
    assert [{key: event[key] for key in released[0]} for event in today[: len(released)]] == released


def lose_hardware(full):
    """Changes that are faults only to a check that remembers how the node was."""
    node, tray = full.node, full.tray
    tray.gpus.remove(3)
    tray.gpus.set_all(links="1" * 17 + "0")
    tray.gpus.set(2, pids=[4242])
    node.write("proc/4242/environ", "SLURM_JOB_ID=41\0")
    tray.drives[3].unplug()
    tray.drives[2].set(media_errors=5)
    tray.ports[3].remove()
    tray.imex.start("INITIALIZING")
    node.write("sys/devices/system/cpu/online", "0-71\n")
    full.mount(root="ro")
    full.connect()


@releases("faulty")
def test_a_faulty_node_remembers_all_that_it_knew(node, fixture):
    full = FullNode(node)
    lose_hardware(full)
    full.tray.drives[0].set_log([entry()])  # the self-test that the release began has passed
    restore(node, fixture)
    before = stored_fields(node)
    gpus = full.tray.gpus.addresses
    expected = {
        ("agent", "DRILL", "", ""),
        ("xid", "48", gpus[1], ""),
        ("kernel", "MEMORY_UNCORRECTED", "MC0", "silenced"),
        ("dcgm", "TEST_FAILED", "GPU 1", ""),
        ("hbm", "REPEAT_OFFENDER", gpus[0], ""),
        ("gpu", "MISSING", gpus[3], ""),
        ("gpu", "LEFTOVER_PROCESS", gpus[2], ""),  # of a job whose epilog the release saw
        ("nvlink", "LINK_DOWN", gpus[0], "grace"),
        ("imex", "STUCK", "nvidia-imex", ""),
        ("nvme", "MISSING", full.tray.drives[3].address, ""),
        ("rdma", "MISSING", "mlx5_3:1", ""),
        ("disk", "READ_ONLY", "/", ""),
        ("vast", "TRANSPORT_DEGRADED", f"{node.root}/vast", "grace"),  # it passed under the release
        ("scratch", "TRANSPORT_DEGRADED", f"{node.root}/scratch", "fleet_guard"),  # its grace has run out
    }

    node.serve()
    assert_among(expected, report(node)["objections"]["prolog"])
    eventually(lambda: node.report()["nvme_selftest"]["checked_at"])
    results = node.report()
    assert results["nvme_selftest"]["status"] == "pass"
    assert full.tray.drives[0].commands("start") == []
    assert "SHRUNK" in [finding["reason"] for finding in results["host"]["findings"]]
    assert "MEDIA_ERRORS_GROWING" in [finding["reason"] for finding in results["nvme"]["findings"]]
    assert node.metric("dcgm_results", status="fail") == 1
    assert_history_begins_as_released(node, fixture)
    node.stop()

    # A checkpoint ends with its check's verdict.
    assert {field for field in before - stored_fields(node) if not field.startswith("checkpoint/")} == set()
    assert_among(expected, local_gate(node))
    assert not list(node.state_dir.glob("*damaged*"))


@releases("draining")
def test_a_drained_node_still_owes_validate_and_its_drains_and_reboots_still_count(node, fixture):
    small = SmallNode(node)
    restore(node, fixture)
    # The prolog can overwrite the reason, so only the stored state tells of the GPU's fault.
    small.slurm.show("hc: AGENT_DOWN: neither the agent nor healthctl gate prolog --local gave an answer")
    node.sequence = 1  # the release read the first record of this boot
    node.serve().stop()  # whatever an agent rewrites at its first start, the next one must find
    node.serve()

    assert small.slurm.sync() == "undrain"
    assert (node.root / "dcgm/dcgmi-arguments").exists(), "validate did not run"

    small.drain()
    assert small.slurm.sync() == "wait", "it was rebooted for this fault before"
    assert node.gate().startswith("DENY XID_ERROR[79]")
    small.clear()
    assert small.slurm.sync() == "undrain"
    small.drain()
    assert node.gate().startswith("DENY REPEAT_OFFENDER[DRAINS]: drained 4 times")
    assert_history_begins_as_released(node, fixture)


@releases("held")
def test_a_paused_repeat_offender_stays_both_after_a_reboot(node, fixture):
    SmallNode(node)
    restore(node, fixture)
    node.write("proc/sys/kernel/random/boot_id", "a-later-boot\n")
    before = stored_fields(node)

    def holds(listed):
        return {o["finding"]["reason"]: o["finding"]["detail"] for o in listed if not o["waived"]}

    first = holds(local_gate(node))  # the prolog's way, before any agent of today has run
    assert re.fullmatch(r"paused by root until 2026-01-05T12:00:\d\dZ: new firmware", first["PAUSED"])
    assert first["DRAINS"].startswith("drained 4 times in 24 h, last for XID_ERROR[79]")
    node.serve(settled=False).stop()
    # A paused node still reads its kernel log, and a reboot ends what `xid` knew of the boot before.
    assert {field for field in before - stored_fields(node) if not field.startswith("memory/xid.")} == set()
    node.serve(settled=False)
    assert holds(report(node)["objections"]["prolog"]).items() >= first.items()
    assert_history_begins_as_released(node, fixture)

    node.healthctl("clear", "node", "--why", "the board was replaced")
    assert node.healthctl("resume").returncode == 0
    assert node.gate() == "ADMIT"


@releases("held")
def test_the_last_good_config_stands_in_for_a_broken_one(node, fixture):
    restore(node, fixture)
    node.configure("misspelt = true")
    done = node.healthctl("gate", "site", "--local", "--json")  # only the stored config has this gate
    assert "carrying on with the last good config" in done.stderr
    assert json.loads(done.stdout)["gate"] == "site"
