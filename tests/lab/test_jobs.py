"""Telling a job of the fault under it, and finding that out afterwards, under real Slurm."""

import http.server
import json
import re
import subprocess
import threading

import pytest

from tests.lab.slurm import HOOKS, PORTS, write_script
from tests.node import REPOSITORY, eventually
from tests.standins.nvml import install_gpus

HOOKED = {"Prolog": HOOKS / "prolog.sh", "Epilog": HOOKS / "epilog.sh"}
EXAMPLES = REPOSITORY / "config/notify"
XID = "NVRM: Xid (PCI:0009:06:00): 79, pid=4242, name=python3, GPU has fallen off the bus."
TOLD = "XID_ERROR[79]: GPU 0009:06:00.0: The GPU has fallen off the bus (index 1, serial 1650000000001)"


def manage(cluster, tables=lambda node: "[checks.xid]"):
    """Each agent listens on the same port of its own address, as in a real cluster. Gives that port."""
    port = next(PORTS)
    for number, node in enumerate(cluster.nodes, 1):
        install_gpus(node, "gb300", count=2)
        node.configure(f"{tables(node)}\n[slurm]\nmanage = true")
        node.write(node.config, node.config.read_text().replace("127.0.0.1:0", f"127.0.2.{number}:{port}"))
        node.update(f"NodeAddr=127.0.2.{number}")
        with node.host.entered():
            node.start()
    for node in cluster.nodes:
        await_agent(node)
    return port


def await_agent(node):
    eventually(lambda: "status page" in node.log() and node.gate() == "ADMIT", 60)


def srun(cluster, *arguments):
    """A step that runs until the file `stop` exists, and the file of its output."""
    output, wait = (
        cluster.root / "srun.out",
        "touch started.$SLURM_NODEID; until [ -e stop ]; do sleep 0.1; done",
    )
    with output.open("w") as file:
        command = ["srun", *arguments, "sh", "-c", wait]
        step = subprocess.Popen(
            command, env=cluster.env, cwd=cluster.root, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    eventually(lambda: len(list(cluster.root.glob("started.*"))) == len(cluster.nodes), 60)
    return step, output


def comment(cluster, job):
    found = re.search(r"AdminComment=(.*?) *$", cluster.scontrol("show", "job", str(job)), re.MULTILINE)
    return found[1] if found else ""


def owned_by_root(node, example):
    """The agent runs no program that another user can write, as one in a checkout may be."""
    copy = node.write(example, (EXAMPLES / example).read_text())
    copy.chmod(0o755)
    return copy


def test_an_xid_reaches_the_job_the_site_and_whoever_asks_after_a_reboot(slurm):
    cluster = slurm(3, hooks=HOOKED)
    heard = cluster.root / "heard"
    write_script(cluster.root / "listen", f"cat >>{heard}")
    port = manage(cluster, lambda node: f'[checks.xid]\n[notify]\ncommand = ["{cluster.root}/listen"]')
    first, second, _ = cluster.nodes
    step, output = srun(cluster, "-N3")
    cluster.scontrol("update", "JobId=1", 'AdminComment={"site": "a | b"}')

    second.log_kernel(XID)
    eventually(lambda: TOLD in output.read_text())
    assert comment(cluster, 1) == f'{{"site": "a | b"}}; healthctl: node2: {TOLD}'
    eventually(lambda: heard.exists() and heard.read_text().count("\n") == 2)
    events = {event["event"]: event for event in map(json.loads, heard.read_text().splitlines())}
    assert [events["failure"][key] for key in ("node", "jobs", "hardware")] == ["node2", ["1"], True]
    assert (events["drain"]["text"], second.reason()) == (f"node2: hc: {TOLD}", f"hc: {TOLD}")
    assert cluster.job_state("1") == "RUNNING", "the agent ends no job"
    assert first.healthctl("fleet", "--job", 1, "--port", port).stdout.endswith("it is still running\n")

    (cluster.root / "stop").touch()
    assert step.wait(30) == 0
    eventually(
        lambda: second.state() == {"IDLE", "DRAIN"} and list(second.state_dir.glob("evidence/*/*/kernel.log"))
    )
    assert output.read_text().count("healthctl:") == 1
    second.reboot()
    with second.host.entered():
        second.start()
    eventually(lambda: "status page" in second.log())
    asked = first.healthctl("fleet", "--job", 1, "--port", port)
    print(asked.stdout)
    assert (asked.returncode, asked.stdout.splitlines()[-3:]) == (
        2,
        [
            "hardware  node2: a part of the node failed",
            "clean     node[1,3]: no fault was found",
            "job 1: HARDWARE on node2",
        ],
    )
    ranking = first.healthctl("fleet", "--since", "30d", "--port", port).stdout
    assert ranking.splitlines()[1].split()[:4] == ["node2", "1", "0009:06:00.0", "1650000000001"]


@pytest.mark.full
@pytest.mark.every_slurm
def test_a_job_that_the_prolog_turns_away_learns_why_with_or_without_an_agent(slurm):
    cluster = slurm(hooks=HOOKED)
    node = cluster.nodes[0]
    # So that Slurm sends the job here, the fault is one that only the prolog finds.
    flag = node.root / "broken"
    script = f"[ ! -e {flag} ] || {{ echo no fan; exit 2; }}"
    table = f'[checks.fan]\ntype = "command"\ncommand = ["sh", "-c", "{script}"]\ninterval_seconds = 900'
    manage(cluster, lambda _: f"{table}\n[gates.prolog]\nmax_age_seconds = 0")
    told = "healthctl: node1 turned the job away: COMMAND_FAILED[CRITICAL]: no fan"
    for job in (1, 2):
        eventually(lambda: node.state() == {"IDLE"})
        node.set_hook("Prolog", f"touch {flag}; exec {HOOKS}/prolog.sh")
        assert told in cluster.run("srun", "true", check=False).stderr
        assert comment(cluster, job) == told
        node.stop()
        flag.unlink()
        node.update("state=resume")
    assert "job 1: DENIED" in node.healthctl("history", "--job", 1).stdout


@pytest.mark.full
def test_a_shared_outage_is_told_once_and_faults_of_several_nodes_are_all_kept(slurm):
    cluster = slurm(3, hooks=HOOKED)
    flag = cluster.root / "outage"
    script = f"[ ! -e {flag} ] || {{ echo gone for $$ s; exit 2; }}"
    table = f'[checks.store]\ntype = "command"\ncommand = ["sh", "-c", "{script}"]\nscope = "shared"'
    manage(
        cluster,
        lambda _: f"{table}\ninterval_seconds = 1\n[checks.xid]\n[gates.prolog]\nshared_grace_seconds = 0",
    )
    step, output = srun(cluster, "-N3")
    flag.touch()
    eventually(lambda: all(node.reason() for node in cluster.nodes))
    assert len({node.reason() for node in cluster.nodes}) == 1
    eventually(lambda: "COMMAND_FAILED" in comment(cluster, 1))
    for node in cluster.nodes:
        node.log_kernel(XID)
    eventually(lambda: output.read_text().count(TOLD) == 3 and comment(cluster, 1).count(TOLD) == 3)
    assert comment(cluster, 1).count("COMMAND_FAILED") == 1
    (cluster.root / "stop").touch()
    step.wait(30)


@pytest.mark.full
@pytest.mark.every_slurm
def test_the_example_requeues_one_task_of_an_array_and_fleet_still_finds_its_first_node(slurm):
    cluster = slurm(2, hooks=HOOKED)
    port = manage(
        cluster, lambda node: f'[checks.xid]\n[notify]\ncommand = ["{owned_by_root(node, "requeue.py")}"]'
    )
    array = cluster.sbatch("touch started.$SLURM_ARRAY_TASK_ID; sleep 600", "--array=1-2")
    eventually(lambda: len(list(cluster.root.glob("started.*"))) == 2, 60)
    # The last task has the array's own id.
    name = cluster.run("squeue", "-h", "-j", f"{array}_2", "-o", "%N").stdout.strip()
    next(node for node in cluster.nodes if node.name == name).log_kernel(XID)
    eventually(lambda: cluster.job_state(f"{array}_2") == "PENDING", 60)
    eventually(lambda: TOLD in comment(cluster, f"{array}_2"))
    assert (cluster.job_state(f"{array}_1"), comment(cluster, f"{array}_1")) == ("RUNNING", "")
    asked = cluster.nodes[0].healthctl("fleet", "--job", f"{array}_2", "--port", port)
    assert asked.stdout.splitlines()[-1] == f"job {array}_2: HARDWARE on {name}"
    assert "every node is asked" in asked.stderr


@pytest.mark.full
def test_the_example_posts_to_a_webhook(node):
    posted = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = node.write("url", f"http://127.0.0.1:{server.server_port}/secret\r\n")
        node.env["no_proxy"] = "*"
        node.configure(f'[checks.xid]\n[notify]\ncommand = ["{owned_by_root(node, "webhook.sh")}", "{url}"]')
        node.serve().log_kernel(XID)
        ((path, event),) = eventually(lambda: posted)
        server.shutdown()
    assert (path, event["finding"]["reason"]) == ("/secret", "79")
