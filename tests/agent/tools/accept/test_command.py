"""The command itself, with Slurm's programs stubbed on PATH."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from agent import cli
from agent.errors import UsageError
from agent.tools.accept import steps
from agent.tools.accept.folder import Folder, write
from agent.tools.accept.jobs import Job, Options
from agent.tools.accept.queue import script
from agent.tools.burnin.groups import Group
from tests.node import HEALTHCTL, eventually

STUBS = {
    "sinfo": "echo 'n1 main idle|Unknown|none'; echo 'n2 main drained|1700000000|bad PSU'",
    "scontrol": "",
    "sbatch": 'printf "%s\\n" "$@" >>$SLURM/sbatch.args; echo "7;lab"\n'
    'for word; do case $word in --job-name=*) echo "7|${word#*=}|RUNNING|None" >$SLURM/queue;; esac; done',
    "squeue": "cat $SLURM/queue",
    "scancel": ": >$SLURM/queue",
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the nodes"),
        (["n[1-2"], "unmatched bracket"),
        (["n1", "--rerun", "n[1-2]"], "--rerun names n2"),
        (["n1", "--skip", "sok"], "there is no phase sok"),
        (["n1", "--sbatch", "'-p"], "cannot split"),
        (["n1", "--burnin=--repat 2"], "does not take --repat"),
        (["n1", "--burnin=--repeat 0"], "--burnin: argument --repeat"),
        (["n1", "--set", "mesage_mib=1"], "message_mib"),
        (["n1", "--nvloom-floor", "nan"], "not a rate"),
        (["n1", "--cancel", "--retry"], "submits nothing"),
    ],
)
def test_bad_arguments_are_refused_before_slurm_is_asked(arguments, message, tmp_path, monkeypatch):
    (tmp_path / "config.toml").touch()
    monkeypatch.setenv("HEALTHCTL_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=message):
        cli.run(["accept", *arguments])


def test_a_user_who_is_not_root_has_the_burn_in_run_through_sudo_with_its_job_and_options(
    tmp_path, monkeypatch
):
    (sudo := tmp_path / "sudo").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    sudo.chmod(0o755)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HEALTHCTL_BIN", "/opt/my tools/healthctl")
    options = Options(burnin=["--for", "1h"])
    job = Job(
        number=1, test=steps.Test("nodes", "burnin"), group=Group("node", "n1", ["n1"]), options=options
    )
    ran = subprocess.check_output(
        ["/bin/sh", "-c", script(job, Path("/a $b"))], env={"SLURM_JOB_ID": "7"}, text=True
    )
    assert (
        "|".join(ran.splitlines())
        == "-n|/opt/my tools/healthctl|burnin|--for|1h|--node|n1|--output|/a $b|--job|7"
    )


def test_a_squashed_root_can_reach_the_folder_of_a_users_burn_in(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "racks")
    job = Job(
        number=1, test=steps.Test("nodes", "burnin"), group=Group("node", "n1", ["n1"]), options=Options()
    )
    way = [folder.path, folder.path / "jobs", folder.of(job)]
    user = os.geteuid() or 1000
    for path in way:
        path.mkdir(0o700)  # as under umask 077
        os.chown(path, user, -1)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    folder.save_job(job)
    assert [path.stat().st_mode & 0o007 for path in way] == [0o1, 0o1, 0o7]


@pytest.mark.slow
def test_one_run_at_a_time_which_leaves_its_job_when_stopped_and_cancels_it_when_asked(node):
    for name, body in STUBS.items():
        node.write(f"slurm/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    slurm, folder = node.write("slurm/queue", "").parent, node.root / "new racks"
    node.env |= {"PATH": f"{slurm}:{os.environ['PATH']}", "SLURM": str(slurm)}
    command = ["accept", "n[1-2]", f"--output={folder}", "--sbatch=-p new --time=90", "--burnin=--for 10h"]
    with subprocess.Popen([HEALTHCTL, *command], env=node.env, stderr=subprocess.PIPE, text=True) as first:
        try:
            eventually(
                lambda: any('"released": true' in job.read_text() for job in folder.glob("jobs/*/job.json"))
            )
            second = node.healthctl(*command)
        finally:
            first.send_signal(signal.SIGTERM)
        assert "left in Slurm: 1 job" in first.stderr.read()
    assert (first.returncode, second.returncode, f"pid {first.pid}" in second.stderr) == (130, 3, True)
    words = (slurm / "sbatch.args").read_text().splitlines()
    assert words.index("--time=1080") < words.index("--time=90") < words.index("--nodelist=n1")
    assert words.count("--hold") == 1
    report = node.healthctl("report", folder)
    assert (report.returncode, "n2 drained or down: bad PSU" in report.stdout) == (3, True), report.stdout
    assert (node.healthctl(*command, "--cancel").returncode, (slurm / "queue").read_text()) == (0, "")


def test_a_floor_for_nvloom_is_an_error_where_nvloom_is_not_installed(node):
    (srun := node.write("slurm/srun", "#!/bin/sh\n")).chmod(0o755)
    node.env["PATH"] = f"{srun.parent}:{os.environ['PATH']}"
    test, rack = steps.Test("racks", "nvloom"), Group("rack", "r1", ["n1", "n2"])
    write(node.root / "job.json", Job(number=1, test=test, group=rack, options=Options(nvloom_floor=700)))
    done = node.healthctl("accept", "--in-job", node.root)
    assert (done.returncode, "nvloom_cli is not installed" in done.stdout) == (3, True), done.stderr
