import contextlib
import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from tests.checks.all_reduce.runs import gpu_node
from tests.node import HEALTHCTL, eventually, markers
from tests.plugins import Puppet
from tests.share import Share
from tests.standins.benchmarks import Tool
from tests.standins.dcgm import Dcgm, document, outcome
from tests.standins.nvme import devices_key, install_drives
from tests.standins.rdma import install_ports

BURNING = "DENY MAINTENANCE[PAUSED]: a burn-in is running"


def burn_in(node, *arguments):
    return node.healthctl("burnin", "--output", node.root / "out", *arguments)


def saved(node):
    [file] = node.root.glob("out/*/burnin.json")
    return json.loads(file.read_text())


def stages(node):
    return {stage["name"]: stage for stage in saved(node)["stages"]}


@pytest.fixture
def dcgm(node):
    """A node with a passive check and two loads, of which this is the first."""
    share, tool = Share(node), Dcgm(node)
    bench = f'[checks.storage_bench]\ndata_dir = "{share.path}"\ntool = "fio"\nthreads = 1\nfile_mib = 4'
    node.configure(f"{share.table}[checks.dcgm]\n{bench}")
    tool.share, tool.fio = share, Tool(node, "fio")
    return tool


@contextlib.contextmanager
def in_mid_load(node, dcgm, *arguments):
    dcgm.hold()
    command = [HEALTHCTL, "burnin", "--output", node.root / "out", *arguments]
    with subprocess.Popen(command, env=node.env, stdout=subprocess.PIPE, text=True) as run:
        try:
            eventually(dcgm.running)
            yield run
        finally:
            run.kill()


def test_the_results_hold_no_password_of_the_config(node):
    node.configure(
        '[checks.bmc]\ntype = "command"\nenv = { API_TOKEN = "token98765" }\n'
        """command = ["sh", "-c", "echo logged in with $API_TOKEN $0", "--password=secret12345"]"""
    )
    assert burn_in(node, "--only=passive").returncode < 2
    files = {path.name: path.read_text() for path in node.root.glob("out/**/*") if path.is_file()}
    assert [name for name, text in files.items() if "token98765" in text or "secret12345" in text] == []
    seen = json.loads(files["bmc.json"])
    assert seen["settings"]["env"] == {"API_TOKEN": "REDACTED"}
    assert seen["observation"]["outcome"]["stdout"] == "logged in with REDACTED --password=REDACTED\n"


@pytest.mark.parametrize(("env", "mode"), [({"SUDO_UID": "1000"}, 0o644), ({}, 0o600)], ids=["sudo", "plain"])
def test_whoever_used_sudo_can_read_the_results_whatever_their_umask(node, env, mode):
    node.configure('[checks.ok]\ntype = "command"\ncommand = ["true"]')
    own = {name: value for name, value in node.env.items() if name != "SUDO_UID"}
    command = [HEALTHCTL, "burnin", "--only=passive", "--output", node.root / "out"]
    subprocess.run(command, env=own | env, umask=0o077, timeout=node.patience)
    assert [path.stat().st_mode & 0o777 for path in node.root.glob("out/*/burnin.json")] == [mode]


@pytest.mark.slow
def test_a_whole_node_runs_every_stage_in_order_and_leaves_its_evidence(node):
    gpu_node(node, count=2)
    Dcgm(node)
    Tool(node, "fio")
    install_ports(node, 2)
    share, drives, training = Share(node), install_drives(node, 2), Puppet(node, "training", "load_puppet")
    node.configure(
        f"{share.table}{training.table}[checks.gpu]\n[checks.rdma]\n[checks.all_reduce]\nmessage_mib = 1\n"
        f"[checks.nvme_selftest]\n{devices_key(drives)}\npoll_seconds = 0.01\n"
        f'[checks.storage_bench]\ndata_dir = "{share.path}"\ntool = "fio"\nthreads = 1\nfile_mib = 4'
    )
    done = burn_in(node)
    order = ["passive", "all_reduce", "all_reduce_ib", "dcgm", "compute", "nvme_fio", "nvme_selftest"]
    order += ["storage_bench", "training", "passive_after"]
    expected = [(name, "skip" if name == "compute" else "pass") for name in order]  # this node has no cuBLAS
    assert [(s["name"], s["status"]) for s in saved(node)["stages"]] == expected, done.stdout
    assert "libcublas.so.12: cannot open" in stages(node)["compute"]["summary"]
    assert "compute" in saved(node)["not_covered"]
    assert (done.returncode, "[4/10] dcgm: PASS" in done.stderr) == (0, True)
    [folder] = node.root.glob("out/*")
    assert f"results: {folder}" in done.stdout
    seen = json.loads((folder / "raw/round-1/all_reduce_ib/all_reduce_ib.json").read_text())
    assert (seen["settings"]["transport"], seen["settings"]["message_mib"]) == ("ib_loopback", 1)
    assert (
        len([*folder.glob("raw/round-1/dcgm/**/*.txt"), *folder.glob("raw/round-1/nvme_fio/**/*.txt")]) == 5
    )
    suites = ElementTree.parse(folder / "junit.xml").getroot()
    assert (suites.get("tests"), suites.get("failures"), suites.get("errors")) == ("14", "0", "0")


@pytest.mark.slow
def test_a_failure_shows_its_next_step_and_the_other_stages_still_run(node, dcgm):
    dcgm.answer(document(memory={1: outcome("Fail", "bad <cell> \x1b[2J")}), 226)
    done = burn_in(node)
    assert (done.returncode, stages(node)["storage_bench"]["status"]) == (2, "pass")
    assert (
        "DCGM_FAILED[TEST_FAILED]: memory failed on GPU 1 (serial 1651): bad <cell> \\x1b[2J" in done.stdout
    )
    assert "-> Follow DCGM's advice" in done.stdout
    assert "nvme_fio" in done.stdout.partition("not covered:")[2]
    [failure] = ElementTree.parse(next(node.root.glob("out/*/junit.xml"))).iter("failure")
    assert (failure.get("type"), "bad <cell>" in failure.text) == ("DCGM_FAILED[TEST_FAILED]", True)


@pytest.mark.slow
def test_a_load_that_timed_out_is_gone_before_the_next_begins(node, dcgm):
    node.config.write_text(
        node.config.read_text().replace("[checks.dcgm]", "[checks.dcgm]\ntimeout_seconds = 2")
    )
    dcgm.hold()
    assert burn_in(node).returncode == 3
    assert (markers(stages(node)["dcgm"]), stages(node)["storage_bench"]["status"]) == (
        ["CHECK_ERROR[TIMEOUT]"],
        "pass",
    )


@pytest.mark.slow
def test_on_a_terminal_the_table_has_colours(node, dcgm):
    ours, theirs = os.openpty()
    dcgm.answer(document(memory={1: outcome("Fail", "[bold]bad")}), 226)
    env = {k: v for k, v in node.env.items() if k != "NO_COLOR"} | {"TERM": "xterm", "COLUMNS": "200"}
    with (
        subprocess.Popen([HEALTHCTL, "burnin"], cwd=node.root, env=env, stdout=theirs),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while more := screen.read(4096):
                shown += more
    assert all(text in shown for text in (b"32mPASS", b"31mFAIL", b"[bold]bad", b"dcgm level 3"))


def test_leaving_out_a_needed_stage_is_not_green(node, dcgm):
    done = burn_in(node, "--skip", "dcgm", "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "warn")
    assert markers(stages(node)["dcgm"]) == ["BURNIN[LEFT_OUT]"]
    assert ElementTree.parse(next(node.root.glob("out/*/junit.xml"))).getroot().get("errors") == "1"


def test_each_round_runs_a_self_test_of_its_own(node):
    [drive] = drives = install_drives(node, 1)
    node.configure(f"[checks.nvme_selftest]\n{devices_key(drives)}\npoll_seconds = 0.01")
    burn_in(node, "--only", "nvme_selftest", "--repeat", "3")
    assert [run["result"]["status"] for run in stages(node)["nvme_selftest"]["runs"]] == ["pass"] * 3
    assert len(drive.commands("start")) == 3


@pytest.mark.slow
def test_the_lease_turns_other_jobs_away_without_stopping_the_load_and_admits_its_own(node, dcgm):
    node.serve()
    with in_mid_load(node, dcgm, "--job", "7") as run:
        assert node.gate(job="8").startswith(f"{BURNING} in job 7")
        assert node.gate("validate", job="8").startswith(BURNING)
        assert node.gate(job="7") == "ADMIT"
        assert node.metric("gate_open", gate="prolog") == 0
        node.stop()
        assert node.healthctl("gate", "prolog", "--local", "--job", "8").stdout.startswith(BURNING)
        second = burn_in(node)
        assert (second.returncode, "a burn-in is running" in second.stderr) == (3, True)
        assert dcgm.running()
        dcgm.share.unmount()
        dcgm.release()
        assert run.wait(60) == 2
    assert [stages(node)[name]["status"] for name in ("passive", "dcgm", "passive_after")] == ["pass"] * 2 + [
        "fail"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_however_it_is_ended_the_load_stops_the_lease_goes_and_the_result_is_not_green(node, dcgm, how):
    node.serve()
    with in_mid_load(node, dcgm) as run:
        dcgm.share.unmount()  # which the agent must notice, though it held a pass from before
        run.send_signal(how)
        if how == signal.SIGKILL:
            eventually(lambda: not dcgm.running())
        else:
            assert (run.wait(60), dcgm.running()) == (130, False)
    assert node.gate().startswith("DENY VAST_NOT_READY[NOT_MOUNTED]")
    assert (saved(node)["status"], stages(node)["passive"]["status"], dcgm.fio.calls()) == (
        "error",
        "pass",
        [],
    )
    assert ("killed" if how == signal.SIGKILL else "interrupted") in stages(node)["dcgm"]["findings"][0][
        "detail"
    ]


@pytest.mark.slow
def test_a_failed_load_keeps_the_agents_gate_closed_until_a_whole_burn_in_passes(node, dcgm):
    node.serve()
    dcgm.answer(document(memory={1: outcome("Fail", "bad")}), 226)
    answer = dcgm.folder / "dcgmi-answer"
    failing = answer.read_text()
    dcgm.answer(document())
    answer.rename(dcgm.folder / "healed")
    answer.write_text(f'cp "$here/healed" "$here/next"; mv "$here/next" "$here/dcgmi-answer"\n{failing}')
    assert burn_in(node, "--only", "dcgm", "--repeat", "2").returncode == 2
    assert [run["result"]["status"] for run in stages(node)["dcgm"]["runs"]] == ["fail", "pass"]
    assert node.gate().startswith("DENY DCGM_FAILED[TEST_FAILED]")
    burn_in(node, "--only", "dcgm")
    assert node.gate() == "ADMIT"


def test_an_xid_that_a_load_brings_out_fails_the_last_stage(node, dcgm):
    node.configure("[checks.xid]\n[checks.dcgm]")
    with in_mid_load(node, dcgm) as run:
        node.log_kernel("NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.")
        dcgm.release()
        assert run.wait(60) == 2
    assert [stages(node)[name]["status"] for name in ("passive", "passive_after")] == ["pass", "fail"]


@pytest.mark.slow
def test_it_runs_under_an_operators_pause_and_leaves_that_as_it_was(node, dcgm):
    node.serve().healthctl("pause", "--for", "3h", "--why", "new fans")
    before = node.gate()
    assert burn_in(node).returncode == 0
    assert (node.gate(), "new fans" in before) == (before, True)


@pytest.mark.slow
def test_an_operator_who_pauses_the_node_meanwhile_ends_it(node, dcgm):
    with in_mid_load(node, dcgm) as run:
        node.healthctl("pause", "--for", "1h", "--why", "GPU reset")
        assert (run.wait(60), dcgm.running(), dcgm.fio.calls()) == (3, False, [])
    assert "GPU reset" in saved(node)["stopped"]


def test_it_refuses_a_node_that_has_another_job(node, dcgm):
    node.write("proc/77/comm", "slurmstepd\n")
    node.write("proc/77/cmdline", "slurmstepd: [41.batch]\0")
    refused = burn_in(node)
    assert (refused.returncode, "job 41 is on this node" in refused.stderr) == (3, True)
    assert not (node.root / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "dgcm"], "did you mean dcgm"),
        (["--skip", ""], "one name or more"),
        (["--repeat", "0"], "from 1 to"),
        (["--repeat", "2", "--for", "1h"], "not allowed with"),
        (["--output", "/proc/none"], "cannot create /proc/none/"),
    ],
)
def test_bad_arguments_are_refused_before_any_load(node, dcgm, arguments, words):
    refused = burn_in(node, *arguments)
    assert (refused.returncode, words in refused.stderr, dcgm.fio.calls()) == (3, True, []), refused.stderr
