"""The README's ways in, taken by a user without root, a config or this checkout."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.node import REPOSITORY, eventually

NOBODY = 65534
METRICS = "curl -fsS http://127.0.0.1:19400/metrics"


class User:
    def __init__(self, home):
        self.home = home
        self.options = {
            "user": NOBODY,
            "group": NOBODY,
            "extra_groups": [],
            "cwd": home,
            "env": {
                "HOME": str(home),
                "PATH": "/usr/bin:/bin",
                "PIP_NO_INDEX": "1",
                "PIP_FIND_LINKS": str(home / "wheels"),
                "PIP_CONFIG_FILE": os.devnull,
            },
        }

    def run(self, command):
        done = subprocess.run(["sh", "-ec", command], capture_output=True, text=True, **self.options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def serving(self, *command):
        """Run the agent until it has a result, and at the end stop it as Ctrl-C does."""
        log = self.home / "agent.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True, **self.options
            )

        def shows(text):
            assert process.poll() is None, log.read_text()
            return text in log.read_text()

        try:
            eventually(lambda: shows("http://127.0.0.1:19400/"), 180)
            eventually(lambda: shows("disk"))
            yield
            os.killpg(process.pid, signal.SIGINT)
            process.wait(30)
            assert "Traceback" not in log.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text())


@pytest.fixture
def user(lab_work):
    """Their home holds the wheel, its dependencies, and a repository of the working tree's files."""
    with tempfile.TemporaryDirectory(prefix="hc-home-") as folder:
        home = Path(folder)
        shutil.copytree(lab_work / "wheels", home / "wheels")
        shutil.copy(*lab_work.glob("healthctl-*.whl"), home)
        subprocess.run(
            f"""mkdir {home}/source
            git -c safe.directory="$PWD" ls-files -zco --exclude-standard |
                tar -c --null --ignore-failed-read -T - | tar -xC {home}/source
            chown -R {NOBODY}:{NOBODY} {home}""",
            shell=True,
            check=True,
            cwd=REPOSITORY,
        )
        user = User(home)
        user.run("cd source; git init; git add .; git -c user.name=lab -c user.email=lab@lab commit -m all")
        yield user


@pytest.mark.parametrize(
    "what",
    ["healthctl-*.whl", pytest.param("git+file://$PWD/source", marks=pytest.mark.full)],
    ids=["wheel", "git"],
)
def test_an_installed_copy_runs_without_the_source(user, what):
    user.run(f"python3 -m venv venv; venv/bin/pip install --no-compile {what}; rm -rf source")
    output = user.run("venv/bin/healthctl check vast --set path=$HOME || echo exit $?")
    assert "VAST_NOT_READY[NOT_MOUNTED]" in output
    assert output.endswith("exit 2\n")
    with user.serving("venv/bin/healthctl", "serve"):
        assert 'healthctl_check_status{check="disk"' in user.run(METRICS)


@pytest.mark.full
def test_make_run_shows_results_and_urls_that_answer(user):
    with user.serving("make", "-C", "source", "run"):
        assert 'healthctl_check_status{check="disk"' in user.run(METRICS)
        assert "disk" in user.run("source/.venv/bin/healthctl status || test $? -lt 3")
