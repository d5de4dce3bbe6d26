"""One config folder on trays, an H100 node, a CPU node and a login node, each under its own host name."""

import json
import signal

from tests.node import eventually, markers
from tests.standins.imex import install_imex
from tests.standins.nvml import install_gpus

FOLDER = {
    "10-all.toml": 'preset = "auto"',
    "20-compute.toml": 'only_on = "node[1-4]"\n[checks.host]\nusers = ["root"]',
    "30-login.toml": 'only_on = "node5"\n[agent]\nenforce = false\n[checks.disk]\nmin_free_percent = 0',
    "40-bad-gpu.toml": 'only_on = "node3"\n[agent]\nignore_gpus = ["0000:5d:00.0"]',
}


def test_one_folder_serves_every_kind_of_node_and_fails_a_tray_with_three_gpus(slurm):
    cluster = slurm(nodes=5, conf="GresTypes=gpu")
    tray, short, h100, cpu, login = cluster.nodes
    for node, count in ((tray, 4), (short, 3)):
        install_gpus(node, "gb300", count=count)
        install_imex(node)
    install_gpus(h100, "h100").set(3, remap_failed=1)
    for node in cluster.nodes:
        for name, text in FOLDER.items():
            node.write(f"etc/conf.d/{name}", text)
        node.write("etc/conf.d/50-lab.toml", "[checks.all_reduce]\nenabled = false")
        node.serve()

    gpu_checks = {"gpu", "hbm", "nvlink", "xid", "host"}
    assert [set(node.report()) for node in (tray, h100, cpu, login)] == [
        {*gpu_checks, "imex"},
        gpu_checks,
        {"host"},
        {"disk"},
    ]
    assert [node.gate() for node in (tray, h100, cpu, login)] == ["ADMIT"] * 4
    assert markers(short.report()["gpu"]) == ["GPU_UNHEALTHY[MISSING]"]
    assert "3 of 4 GPUs" in short.gate()
    assert "auto picked gb300" in short.log()
    assert "auto picked none" in cpu.log()

    def drift():
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in cluster.nodes)
        overview = json.loads(login.healthctl("fleet", hosts, "--json").stdout)
        return [(each["what"], each["nodes"]) for each in overview["drift"]]

    assert drift() == []
    h100.write("etc/conf.d/local.toml", 'preset = "a100"')
    h100.agent.send_signal(signal.SIGHUP)
    eventually(lambda: "agent" in h100.report())
    assert markers(h100.report()["agent"]) == ["AGENT[WRONG_PRESET]"]
    assert drift() == [("config", f"127.0.0.1:{h100.port}")]

    def doctor_on_gpus(count):
        h100.update(f"Gres=gpu:{count}")
        topics = json.loads(h100.healthctl("doctor", "--json", "--timeout", "30").stdout)["checks"]
        return markers(next(topic for topic in topics if topic["name"] == "gpus"))

    assert doctor_on_gpus(8) == ["INSTALL[STILL_OFFERED]"]
    assert doctor_on_gpus(7) == []
