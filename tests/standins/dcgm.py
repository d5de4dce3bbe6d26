"""A stand-in for `dcgmi`, and documents in the forms that DCGM 3.3 and 4 build in dcgmi/Diag.cpp."""

import json
import os

MONITOR, ISOLATE, TRIAGE, CONFIG, RESET = 1, 2, 4, 5, 6
PERFORMANCE, CUDA, EUD, SOFTWARE, MEMORY, INTERNAL = 1, 6, 7, 8, 10, 16

_TESTS = [  # the lowest level that has it, its category, its name in DCGM 4 and in DCGM 3
    (1, "Deployment", "software", "Persistence Mode"),
    (2, "Hardware", "memory", "GPU Memory"),
    (2, "Integration", "pcie", "PCIe"),
    (3, "Hardware", "nvbandwidth", None),
    (3, "Stress", "targeted_power", "Targeted Power"),
    (3, "Stress", "eud", "EUD Test"),
    (4, "Stress", "memtest", "Memtest"),
]
# Like the real one, it stops its diagnostic only if it is asked politely.
_SCRIPT = """#!/bin/sh
here=${0%/*}
[ "$1" = discovery ] && exec cat "$here/dcgmi-listing"
trap 'sleep 0.2; rm "$here/running"; exit 227' TERM
echo "$*" >"$here/dcgmi-arguments"
case $* in *gflops_tolerance_pcnt*) if [ -e "$here/old" ]; then
  echo "Invalid Parameter String: test 'diagnostic' has no parameter 'gflops_tolerance_pcnt'."; exit 226
fi; esac
echo $$ >"$here/running"
while [ -e "$here/hold" ]; do sleep 0.05; done
rm "$here/running"
. "$here/dcgmi-answer"
"""


def outcome(status, text="", severity=TRIAGE, category=MEMORY, error=1):
    warning = {"warning": text, "error_id": error, "error_severity": severity, "error_category": category}
    return {"status": status} | ({"warnings": [warning]} if text else {})


def document(level=3, gpus=2, *, major=4, **changes):
    """A change is a test's name in DCGM 4, with None to drop it or with outcomes by GPU."""
    categories = {}
    for lowest, category, name, old_name in _TESTS:
        if lowest > level or changes.get(name, {}) is None or not (major == 4 or old_name):
            continue
        outcomes = [changes.get(name, {}).get(gpu, outcome("Pass")) for gpu in range(gpus)]
        test = _test_4(name, outcomes) if major == 4 else _test_3(old_name, outcomes, category)
        categories.setdefault(category, []).append(test)
    body = {"test_categories": [{"category": name, "tests": tests} for name, tests in categories.items()]}
    if major == 3:
        return {
            "DCGM GPU Diagnostic": body,
            "GPU Device IDs": ["2330"] * gpus,
            "GPU Device Serials": {str(gpu): f"165{gpu}" for gpu in range(gpus)},
            "version": "3.3.9",
        }
    entities = [{"entity_id": gpu, "serial_num": f"165{gpu}", "device_id": "2330"} for gpu in range(gpus)]
    return {
        "DCGM Diagnostic": body,
        "entity_groups": [{"entity_group": "GPU", "entity_group_id": 1, "entities": entities}],
        "metadata": {"version": "4.4.2", "Driver Version Detected": "580.82.07"},
    }


def _test_4(name, outcomes):
    worst = max((o["status"] for o in outcomes if o), key=["Skip", "Pass", "Warn", "Fail"].index)
    warnings = [warning for each in outcomes if each for warning in each.get("warnings", [])]
    return {
        "name": name,
        "results": [
            {"entity_group": "GPU", "entity_group_id": 1, "entity_id": gpu} | each
            for gpu, each in enumerate(outcomes)
            if each
        ],
        "test_summary": {"status": worst} | ({"warnings": warnings} if warnings else {}),
    }


def _test_3(name, outcomes, category):
    if category != "Deployment":
        return {"name": name, "results": [o and {"gpu_id": str(gpu)} | o for gpu, o in enumerate(outcomes)]}
    for gpu, each in enumerate(outcomes):  # one result for all GPUs, whose text is under another key
        for warning in each.get("warnings", []):
            spelt = {"warnings" if key == "warning" else key: value for key, value in warning.items()}
            return {"name": name, "results": [{"status": each["status"], "gpu_id": gpu, "warnings": [spelt]}]}
    return {"name": name, "results": [{"status": "Pass"}]}


class Dcgm:
    def __init__(self, node, **healthy):
        self.node, self.folder = node, node.root / "dcgm"
        node.write("dcgm/dcgmi", _SCRIPT).chmod(0o755)
        node.env["PATH"] = os.pathsep.join([str(self.folder), node.env["PATH"]])
        self.answer(document(**healthy))

    def answer(self, said, exit_code=0):
        self.node.write(
            "dcgm/dcgmi-answer", f"cat <<'END'\n{json.dumps(said, indent=3)}\nEND\nexit {exit_code}\n"
        )

    def discover(self, addresses):
        """What `dcgmi discovery -l` prints."""
        rule = f"+{'-' * 8}+{'-' * 70}+"
        lines = [f"{len(addresses)} GPUs found.", rule, f"| GPU ID | {'Device Information':69}|", rule]
        for number, address in enumerate(addresses):
            facts = ["Name: NVIDIA H100", f"PCI Bus ID: 0000{address.upper()}", f"Device UUID: GPU-{number}"]
            lines += [*(f"| {'' if at else number:<7}| {fact:69}|" for at, fact in enumerate(facts)), rule]
        self.node.write("dcgm/dcgmi-listing", "\n".join([*lines, "0 NvSwitches found.\n"]))

    def downgrade(self):
        """To a release before 3.3.5, which cannot compare the GPUs' speed."""
        (self.folder / "old").touch()

    def hold(self):
        """The diagnostic goes on until `release`."""
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink()

    def running(self):
        return (self.folder / "running").exists()

    def arguments(self):
        return (self.folder / "dcgmi-arguments").read_text().split()
