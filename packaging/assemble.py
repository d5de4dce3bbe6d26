"""Build a deb or an rpm. `make deb` and `make rpm` run this in a venv that has the locked tools."""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stage import GLIBC_MINOR, HERE, Target, stage

DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
RHEL_PYTHON = "3.11"


def deb(work: Path, target: Target, folder: Path) -> Path:
    root, architecture = work / "root", DEBIAN_NAMES[target.machine]
    # The units stay in /lib, where the links of an earlier release point.
    version = stage(root, target, units="lib/systemd/system", zsh="usr/share/zsh/vendor-completions")
    files = sorted(path for path in root.rglob("*") if not path.is_symlink() and path.is_file())
    size = sum(path.stat().st_size for path in files) // 1024
    control = root / "DEBIAN"
    control.mkdir()
    with (control / "md5sums").open("w") as sums:
        for path in files:
            digest = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
            print(f"{digest}  {path.relative_to(root)}", file=sums)
    for template in (HERE / "deb").iterdir():
        fill(template, control, target, VERSION=version, ARCHITECTURE=architecture, SIZE=str(size))
    package = folder / f"healthctl_{version}-{release(target)}_{architecture}.deb"
    command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "-z4", "--build", str(root), str(package)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return package


def rpm(work: Path, target: Target, folder: Path) -> Path:
    root = work / "root"
    version = stage(root, target, units="usr/lib/systemd/system", zsh="usr/share/zsh/site-functions")
    spec = fill(HERE / "rpm/healthctl.spec", work, target, VERSION=version, ROOT=str(root))
    command = ["rpmbuild", "-bb", "--quiet", f"--target={target.machine}-linux", f"--define=_topdir {work}"]
    subprocess.run([*command, spec], stdout=subprocess.DEVNULL, check=True)
    [package] = work.glob("RPMS/*/*.rpm")
    return Path(shutil.copy(package, folder))


def release(target: Target) -> str:
    """It names the Python, so that the build for a newer distribution counts as an upgrade."""
    return f"1.py{target.python}"


def fill(template: Path, folder: Path, target: Target, **values: str) -> Path:
    """Copy a template into `folder`, with each @NAME@ replaced."""
    values |= {
        "FUNCTIONS": (HERE / "functions.sh").read_text(),
        "GLIBC": f"2.{GLIBC_MINOR}",
        "PYTHON": target.python,
        "RELEASE": release(target),
    }
    text = re.sub(r"(?:^# )?@([A-Z]+)@", lambda name: values[name[1]], template.read_text(), flags=re.M)
    filled = folder / template.name
    filled.write_text(text)
    filled.chmod(0o755 if text.startswith("#!") else 0o644)
    return filled


def system_python() -> str:
    """Debian's python3 is a link to python3.N."""
    return os.path.realpath("/usr/bin/python3").removeprefix("/usr/bin/python")


def choose_target(kind: str, architecture: str, python: str) -> Target:
    architecture = architecture or platform.machine()
    machine = next((uname for uname, debian in DEBIAN_NAMES.items() if architecture in (uname, debian)), None)
    if machine is None:
        sys.exit(f"There is no package for {architecture}. Set ARCH=amd64 or ARCH=arm64.")
    python = python or (RHEL_PYTHON if kind == "rpm" else system_python())
    if not re.fullmatch(r"3\.[1-9]\d", python):
        sys.exit(f"There is no package for Python {python}. Name 3.10 or later, as in FOR_PYTHON=3.12.")
    return Target(machine, python)


def main() -> None:
    kinds = {"deb": (deb, "dpkg-deb", "dpkg"), "rpm": (rpm, "rpmbuild", "rpm-build (on Debian: rpm)")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("folder", type=Path, help="where the package goes")
    parser.add_argument("--arch", default="", help="amd64 or arm64; by default this machine's")
    parser.add_argument("--python", default="", help="the nodes' Python, such as 3.12")
    arguments = parser.parse_args()
    target = choose_target(arguments.kind, arguments.arch, arguments.python)
    build, tool, its_package = kinds[arguments.kind]
    if not shutil.which(tool):
        sys.exit(f"{tool} is missing. Install the package {its_package}.")

    os.umask(0o022)
    # It would change the files' times, by which Python knows that their bytecode is current.
    os.environ.pop("SOURCE_DATE_EPOCH", None)
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            print(build(Path(work), target, arguments.folder))
    except subprocess.CalledProcessError as error:
        command = " ".join(map(str, error.cmd[:4]))
        sys.exit(f"No package was built for Python {target.python} on {target.machine}: {command} failed.")
    except OSError as error:
        sys.exit(f"No package was built: {error}")


if __name__ == "__main__":
    main()
