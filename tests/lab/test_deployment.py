"""docs/deployment.md, followed command by command on a node with systemd, NFS and Slurm."""

import re

import pytest

from tests.node import REPOSITORY, eventually

pytestmark = pytest.mark.full

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MessageTimeout=60
NodeName=guest NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes=ALL Default=YES
"""


def steps():
    """The commands of each block in the numbered sections, and the lines that the page says they print."""
    page = (REPOSITORY / "docs/deployment.md").read_text()
    numbered = "".join(section for section in page.split("\n## ") if section[0].isdigit())
    blocks = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", numbered, re.DOTALL)
    return [(commands, printed.splitlines()) for commands, printed in blocks]


@pytest.fixture
def compute_node(guest, nfs, lab_work):
    guest.copy(*(lab_work / "deb").glob("*.deb"))
    nfs.mount("/vast")
    guest.write("/etc/slurm/slurm.conf", SLURM_CONF)
    patience = "[agent]\nbudget_seconds = 80\nper_check_timeout_seconds = 80\n"  # with an emulated CPU
    guest.write("/etc/healthctl/conf.d/00-lab.toml", patience)
    try:
        # With 127.0.0.1 alone, slurmd's getaddrinfo() fails.
        guest.run("ip address add 127.0.0.2/8 dev lo; systemctl start munge slurmctld slurmd")
        eventually(lambda: guest.run("sinfo -ho %T", check=False).stdout == "idle\n", 90)
        yield guest
    finally:
        print(guest.run("journalctl -n 150 -u healthctl -u slurmd -u slurmctld").stdout)
        guest.run(
            """systemctl stop slurmd slurmctld
            dpkg -P healthctl
            rm -rf /etc/healthctl /etc/slurm/slurm.conf /var/lib/slurm/slurm*d/* /host/healthctl_*.deb
            ip address delete 127.0.0.2/8 dev lo""",
            timeout=400,
        )


@pytest.mark.timeout(1500)
def test_the_page_leads_from_nothing_to_a_drained_and_returned_node(compute_node):
    (build, _), *on_the_node = steps()
    assert build == "make deb\n"  # which deployment.prepare has run
    for commands, promised in on_the_node:
        printed = compute_node.run(f"cd /host\n{commands}", timeout=400).stdout
        for line in promised:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", printed, re.MULTILINE), f"{commands}\n{printed}"
    moves = re.findall(r"^\S+ slurm +(\w+):", compute_node.run("healthctl history").stdout, re.MULTILINE)
    assert moves == ["drain", "undrain"]
