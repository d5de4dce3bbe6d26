"""What people type: arguments, the config and the token."""

import argparse
import contextlib

from agent.cli import adhoc
from agent.cli.arguments import duration
from agent.cli.arguments import names as name_list
from agent.cli.commands import burnin, report
from agent.config import credentials, files, hostlist, show
from agent.config.schema import AgentTable
from agent.engine import configuration
from agent.errors import UsageError
from agent.tools import explain
from agent.tools.fleet import asking, targets
from agent.tools.nhc import lines as nhc_lines
from agent.tools.nhc import translation
from checks.contract.subjects import pci_address
from checks.rdma.settings import Settings as RdmaSettings
from tests.fuzz.targets.registry import as_file, target, text


@target("gpu[001-012,20],r[1-2]n[01,03]:19400 [::1]:9", "1h30.5m")
def arguments(data):
    with contextlib.suppress(argparse.ArgumentTypeError):
        assert duration(text(data)) > 0
    # The longest list that is allowed takes longer than a fuzzer will wait.
    most, hostlist.MAX_HOSTS = hostlist.MAX_HOSTS, 200
    try:
        names = [found.name for found in targets.from_hostlist(text(data), 1)]
        assert sorted(hostlist.expand(hostlist.compress(names))) == sorted(names)
    except UsageError:
        pass
    finally:
        hostlist.MAX_HOSTS = most


@target(
    '[agent]\nlisten = "[::]:1"\npreset = "h100"\n[gates.g]\nchecks = ["xid"]\nrun = []\n[slurm]\nnode = "n"\n',
    '[agent]\nautodetect = false\n[checks.v]\ntype = "vast"\npath = "/v/"\nexpected_source_pattern = ":/a{2}$"\n',
    "[agent]\nautodetect = false\n[[checks.kernel.patterns]]\nreason = 'R'\npattern = '(?P<subject>x)'\n",
    '[agent]\nautodetect = false\n[checks.c]\ntype = "command"\ncommand = ["/a"]\nexit_codes = { 1 = "fail" }\n',
    '[agent]\nautodetect = false\n[checks.xid]\nseverity = { 79 = "warn" }\n[paths]\nsocket = "/run/a"\n',
    '[agent]\nautodetect = false\n[checks.all_reduce]\nenv = { A = 1 }\ntransport = "nvlink"\nranks = "2"\n',
    '[paths]\nsocket = "/run/a"\n[agent\n',
)
def config(data):
    with as_file(data) as file, contextlib.suppress(files.ConfigError):
        files.locate(str(file))
        configuration.read_config(str(file))


@target(
    "* || check_hw_physmem 2g 2g 5%\n{n[1-2]} || check_fs_mount_rw -t xfs -f /a # b\n",
    "!/^a/ || export A=$(b)\n/^n[0-9]/ || check_x 'a b' \\\n c\n",
)
def nhc_conf(data):
    with contextlib.suppress(UsageError):
        made = translation.translate(nhc_lines.parse(text(data)), "-", by_host=False)
        assert files.parse(made.files["nhc.toml"]).keys() <= {"checks"}


@target('path="/a b"', "severity.NO_SPACE=warn", "min_free_gib=1.5", "expected_source_pattern=:/a$")
def set_option(data):
    """What `config show` prints of an accepted setting reads back as the same config."""
    base = [("-", {"agent": {"autodetect": False}, "checks": {"vast": {"path": "/v"}}})]
    try:
        config = configuration.build(adhoc.with_settings(base, ["vast"], [text(data)])[0])
    except UsageError:
        return
    again = configuration.build([("-", files.parse(show.as_toml(config)))])
    assert show.effective(again) == show.effective(config)


@target(
    "hc: VAST_NOT_READY[HUNG]: /vast",
    "NVRM: Xid (PCI:0000:2a:00): 79, pid=1",
    "PCI:00000000:2A:00",
    "[::1]:9",
)
def names(data):
    word = text(data)
    with contextlib.suppress(UsageError):
        assert explain.look_up(word)
    assert pci_address(pci_address(word)) == pci_address(word)
    with contextlib.suppress(ValueError):
        assert 0 <= files.split_address(word)[1] < 65536


@target("made-up-token-1\n", "made up\r\n", "\ufeffmade-up\r\n")
def token_file(data):
    """A file that the agent accepts gives `healthctl fleet` the same token."""
    with as_file(data) as file:
        try:
            token, _ = credentials.read(AgentTable(token_file=str(file)))
        except files.ConfigError:
            return
        assert asking.read_token(str(file)).encode() == token


@target("12.5%", "3", "dcgm, nvme_fio", "mlx5_0:1")
def option_values(data):
    word = text(data)
    with contextlib.suppress(argparse.ArgumentTypeError):
        assert 0 <= report._percent(word) <= 100
    # argparse reports a ValueError as a wrong value too.
    with contextlib.suppress(argparse.ArgumentTypeError, ValueError):
        assert burnin._rounds(word) == float(word) >= 1
    with contextlib.suppress(argparse.ArgumentTypeError):
        assert name_list(",".join(found := name_list(word))) == found
    with contextlib.suppress(ValueError):
        ((device, port),) = RdmaSettings(ports=(word,)).listed()
        assert word == device if port is None else int(word[len(device) + 1 :]) == port
