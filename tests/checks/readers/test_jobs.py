import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.readers.jobs import job_of


def job(procfs, cgroup, environ=b""):
    (procfs / "7").mkdir(exist_ok=True)
    (procfs / "7/cgroup").write_text(cgroup)
    (procfs / "7/environ").write_bytes(environ)
    return job_of(7, str(procfs))


@pytest.mark.parametrize(
    "cgroup",
    [
        "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0\n",
        "0::/system.slice/gpu001_slurmstepd.scope/job_42/step_batch/user/job_9\n",
        "9:cpu:/system.slice/slurmd.service\n7:freezer:/slurm/uid_1000/job_42/step_0\n0::/\n",
        "3:devices:/slurm_gpu001/uid_1000/job_42\n1:name=systemd:/\n",
    ],
)
def test_the_cgroup_outranks_what_the_process_says_of_itself(tmp_path, cgroup):
    assert job(tmp_path, cgroup, b"SLURM_JOB_ID=1\0") == "42"


def test_a_sluid_leads_to_the_job_by_a_step_daemon_that_the_job_cannot_imitate(tmp_path):
    scope = "0::/system.slice/slurmstepd.scope"
    daemons = {3: ("sEKNKTV3WPV500/step_0/user/task_0", 1), 4: ("sEKNKTV3WPV600/step_0/slurm", 43)}
    for pid, (place, number) in (daemons | {5: ("sEKNKTV3WPV500/step_0/slurm", 42)}).items():
        (folder := tmp_path / str(pid)).mkdir()
        (folder / "comm").write_text("slurmstepd\n")
        (folder / "cmdline").write_text(f"slurmstepd: [{number}.0]\0")
        (folder / "cgroup").write_text(f"{scope}/{place}\n")
    assert job(tmp_path, f"{scope}/sEKNKTV3WPV500/step_0/user/task_0\n", b"SLURM_JOB_ID=1\0") == "42"
    assert job(tmp_path, f"{scope}/sEKNKTV3WPV700/step_0/user/task_0\n", b"SLURM_JOB_ID=9\0") == "9"


def test_a_process_of_no_job_or_one_that_is_gone_has_none(tmp_path):
    assert job(tmp_path, "0::/ci/job_42\n", b"OLD_SLURM_JOB_ID=1\0NOTE=SLURM_JOB_ID=2\0") is None
    assert job_of(8, str(tmp_path)) is None


def test_a_real_process_outside_slurms_cgroups_is_known_by_its_environment(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read _"], env={"SLURM_JOB_ID": "77"}, **pipes) as process:
        process.stdout.readline()
        (tmp_path / "7").mkdir()
        (tmp_path / "7/environ").symlink_to(f"/proc/{process.pid}/environ")
        assert job_of(7, str(tmp_path)) == "77"


@given(before=st.binary(), after=st.binary(), number=st.integers(1, 2**32))
def test_any_other_bytes_in_the_environment_are_passed_over(tmp_path, before, after, number):
    assert job(tmp_path, "0::/\n", b"%b\0SLURM_JOB_ID=%d\0%b" % (before, number, after)) == str(number)
