"""Tab completion in real shells on a terminal, and the man page in real groff and man."""

import os
import pty
import select
import subprocess
import sys

import pytest

from agent.cli import help_pages
from agent.cli.parser import build
from tests.node import HEALTHCTL, eventually

# How each shell starts with no file of the user's, and loads the script as the command's help says.
SHELLS = {
    "bash": (["bash", "--norc", "-i"], f'eval "$({HEALTHCTL} completion bash)"'),
    "zsh": (
        ["zsh", "-f", "-i"],
        f"{HEALTHCTL} completion zsh >_healthctl; fpath=($PWD $fpath); autoload compinit; compinit -u -D",
    ),
}
COMPLETED = {
    "sil\t": "silence",
    "check --rep\t": "check --replay",
    "check nvme_s\t": "check nvme_selftest",
    "check vast xi\t": "check vast xid",
    "gate va\t": "gate validate",
    "config va\tsi\t": "config validate site.toml",
    "status --config si\t": "status --config site.toml",
    "setup --root im\tx": "setup --root image/x",
    "history --check hb\t": "history --check hbm",
    "silence --for 2h --subj\t": "silence --for 2h --subject",
    "completion z\t": "completion zsh",
}


@pytest.mark.parametrize("shell", ["bash", pytest.param("zsh", marks=pytest.mark.full)])
def test_tab_completes_commands_flags_checks_gates_and_paths(shell, tmp_path):
    command, load = SHELLS[shell]
    (tmp_path / "site.toml").touch()
    (tmp_path / "image").mkdir()
    (tmp_path / "image.txt").touch()
    ran = tmp_path / "ran"
    ran.touch()
    ours, theirs = pty.openpty()
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with (
        subprocess.Popen(["setsid", "--ctty", *command], cwd=tmp_path, env=env, **streams) as process,
        open(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)

        def enter(line):
            """The arguments that the shell ran healthctl with."""
            before = ran.read_text()
            terminal.write(f"{line}\n".encode())

            def new_line():
                while select.select([terminal], [], [], 0)[0]:
                    print(terminal.read(4096).decode(errors="replace"), end="")
                return ran.read_text().removeprefix(before)

            return eventually(new_line).strip()

        try:
            enter(f'{load}; healthctl() {{ echo "$*" >>ran; }}; healthctl ready')
            assert {keys: enter(f"healthctl {keys}") for keys in COMPLETED} == COMPLETED
        finally:
            process.kill()


@pytest.mark.full
def test_the_man_page_has_no_warning_and_its_examples_can_be_pasted(tmp_path):
    page = tmp_path / "healthctl.1"
    page.write_bytes(subprocess.check_output([sys.executable, "-m", "agent.cli.manual", "man"]))
    for device in ("-Tutf8", "-Tps"):
        done = subprocess.run(["groff", "-man", "-ww", "-z", device, page], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    env = {**os.environ, "LC_ALL": "C.UTF-8", "MANWIDTH": "80"}
    shown = subprocess.check_output(["man", "--local-file", page], env=env, text=True)
    for each in help_pages.page_of(build()).with_commands():
        assert all(f" {example.typed}\n" in shown for example in each.examples)
        assert " ".join(each.usage.split()) in " ".join(shown.split())
    assert "healthctl - check the health" in subprocess.check_output(["lexgrog", page], text=True)
