"""The files that the deb and the rpm share: a venv on the node's Python, with every dependency inside.

Nothing for the target is run here, so it may have another architecture and another Python.
"""

import gzip
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent
LOCK = HERE / "lock/runtime.txt"
VENV = "usr/lib/healthctl"
# RHEL 9's glibc is 2.34, the oldest of the supported systems.
GLIBC_MINOR = 34


class Target(NamedTuple):
    machine: str  # as `uname -m` says
    python: str  # such as "3.11"

    @property
    def site(self) -> str:
        return f"{VENV}/lib/python{self.python}/site-packages"

    def needs(self, requirement: Requirement) -> bool:
        return requirement.marker is None or requirement.marker.evaluate(
            {
                "implementation_name": "cpython",
                "platform_machine": self.machine,
                "platform_python_implementation": "CPython",
                "python_full_version": f"{self.python}.0",
                "python_version": self.python,
            }
        )


def pins(lock: Path, target: Target) -> list[tuple[Requirement, list[str]]]:
    """What the target needs of a lock, each with its hashes. pip would judge markers by its own Python."""
    found = []
    for line in re.sub(r"#.*|\\\n", "", lock.read_text()).splitlines():
        text, *hashes = map(str.strip, line.split("--hash="))
        if text and target.needs(requirement := Requirement(text)):
            requirement.marker = None
            found.append((requirement, hashes))
    return found


def stage(root: Path, target: Target, *, units: str, zsh: str) -> str:
    """Fill `root`, and return healthctl's version. The folders for units and for zsh differ by system."""
    site = root / target.site
    _install_libraries(site, target)
    _compile(root, target)
    _write(root / VENV / "pyvenv.cfg", b"home = /usr/bin\ninclude-system-site-packages = false\n")
    _link(root / VENV / "bin/python", f"/usr/bin/python{target.python}")
    _write(root / "usr/bin/healthctl", (HERE / "healthctl").read_bytes(), 0o755)
    _link(root / "usr/share/healthctl", f"../../{target.site}/agent/share/config")
    shutil.copytree(CHECKOUT / "systemd", root / units)

    docs = root / "usr/share/doc/healthctl"
    shutil.copytree(CHECKOUT / "docs", docs / "docs")
    for page in CHECKOUT.glob("*.md"):
        shutil.copy(page, docs)
    man_page = gzip.compress(_output_of("agent.cli.manual", "man"), mtime=0)
    _write(root / "usr/share/man/man1/healthctl.1.gz", man_page)
    completions = {"bash": "usr/share/bash-completion/completions/healthctl", "zsh": f"{zsh}/_healthctl"}
    for shell, path in completions.items():
        _write(root / path, _output_of("agent", "completion", shell))

    # Whatever the checkout's modes: root refuses a program that others can change.
    subprocess.run(["chmod", "-R", "u=rwX,go=rX,a-s", root], check=True)
    [metadata] = site.glob("healthctl-*.dist-info")
    return metadata.stem.removeprefix("healthctl-")


def _install_libraries(site: Path, target: Target) -> None:
    # pip does not infer older glibc versions from a newer one.
    tags = [*(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)), "manylinux2014"]
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-qq",
        "--no-deps",
        "--no-compile",
        "--target",
        str(site),
    ]
    foreign = [f"--platform={tag}_{target.machine}" for tag in tags]
    # The lock has settled Requires-Python, which an old pip would compare with its own Python.
    foreign += [f"--python-version={target.python}", "--only-binary=:all:", "--ignore-requires-python"]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as wanted:
        for requirement, hashes in pins(LOCK, target):
            print(requirement, *hashes, sep=" --hash=", file=wanted, flush=True)
        subprocess.run([*install, *foreign, "--require-hashes", "-r", wanted.name], check=True)
    # Scripts, and the record of where healthctl came from, hold paths of this machine.
    shutil.rmtree(site / "bin", ignore_errors=True)
    subprocess.run([*install, "--no-build-isolation", CHECKOUT], check=True)
    shutil.rmtree(site / "bin")
    next(site.glob("healthctl-*.dist-info/direct_url.json")).unlink()


def _compile(root: Path, target: Target) -> None:
    """Without bytecode, each start would compile the source. It depends on Python's version alone."""
    name = f"python{target.python}"
    for python in (f"/usr/bin/{name}", str(Path(sys.executable).with_name(name)), name):
        # A pyenv shim is on the PATH even if its version is not selected, and then fails.
        if shutil.which(python) and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            command = [python, "-I", "-m", "compileall", "-q", "-s", str(root), "-p", "/"]
            subprocess.run([*command, root / target.site], check=True)
            return
    print(f"There is no {name} here, so each node will compile the bytecode as it installs the package.")
    _write(root / VENV / "compile-at-install", b"")


def _output_of(module: str, *arguments: str) -> bytes:
    command = [sys.executable, "-B", "-m", module, *arguments]
    return subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)


def _link(path: Path, to: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    os.symlink(to, path)
