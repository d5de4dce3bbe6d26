"""Write the example snapshots: real runs of healthctl on the tests' stand-in hardware. See `make examples`."""

import json
import tempfile
from pathlib import Path

import msgspec

from agent.engine.configuration import build
from agent.tools.snapshots import file
from checks import Case
from checks.contract.judging import decide
from tests.node import Node
from tests.standins.tray import install_tray

HERE = Path(__file__).parent
TIB = 1 << 40


def failing(tray):
    tray.break_memory(2)
    tray.gpus.set(1, links="1" * 17 + "0")
    tray.drives[3].set(percentage_used=104)


def worn(tray):
    tray.drives[1].set(percentage_used=93)


EXAMPLES = {
    "gb300-failing": ("gpu017", "one GPU with bad memory, another with a link down", failing),
    "gb300-healthy": ("gpu001", "all is well", lambda tray: None),
    "gb300-worn-drive": ("gpu002", "all passes, but a drive has used 93% of its endurance", worn),
}


def take(name, story, spoil):
    with tempfile.TemporaryDirectory(prefix="hc-") as root:
        node = Node(root)
        try:
            tray = install_tray(node)
            node.configure(
                f"{tray.share.table}[checks.gpu]\nexpected_count = 4\n[checks.all_reduce]\nenabled = false",
                agent="",
            )
            node.serve()
            spoil(tray)
            node.healthctl("check")
            note = f"Made-up example, not from real hardware: a GB300 tray; {story}."
            text = node.healthctl("snapshot", "-o", "-", "--note", note).stdout
        finally:
            node.close()
    return disguised(json.loads(text.replace(root, "")), name)


def disguised(content, name):
    """Without what the stand-ins cannot hide of the machine that ran them."""
    del content["sha256"], content["config"]["paths"], content["config"]["agent"]
    content["node"] = name
    content["versions"] |= {"os": "Example Linux", "machine": "aarch64"}
    checks = {check["result"]["name"]: check for check in content["checks"]}
    checks["vast"]["case"]["observation"]["seen"] |= {"free": 412 * TIB, "size": 1024 * TIB}
    checks["disk"]["case"]["observation"]["/"]["value"] |= {
        "free": TIB,
        "size": 2 * TIB,
        "free_inodes": 120_000_000,
        "inodes": 128_000_000,
    }
    for each in ("vast", "disk"):
        spec = build([("example", content["config"])]).checks[each]
        case = msgspec.convert(checks[each]["case"] | {"settings": None}, Case)
        verdict = decide(spec.check, msgspec.structs.replace(case, settings=spec.settings))
        assert verdict.status == checks[each]["result"]["status"] == "pass", verdict
        checks[each]["result"]["summary"] = verdict.summary
        for event in content["history"]:
            if event["check"] == each:
                event["text"] = verdict.summary
    return content


if __name__ == "__main__":
    for stem, example in EXAMPLES.items():
        (HERE / f"{stem}.json").write_text(file.dump(take(*example)))
