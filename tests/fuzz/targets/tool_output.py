"""What other programs print."""

import contextlib
import json
import os

import msgspec

from agent.install.doctor import site, slurm, units
from agent.slurm import commands, plan
from checks import Outcome, command, dcgm
from checks.all_reduce import causes
from checks.command import vetting
from checks.contract.judging import plain
from checks.dcgm.probe import Observation, Said
from checks.imex import output as imex
from checks.imex.host import command_service
from checks.readers import fio
from checks.storage_bench import tools
from checks.testing import Bench
from tests.checks.all_reduce import test_judge as ranks
from tests.fuzz.targets.registry import as_file, target, text, unbroken
from tests.standins import benchmarks
from tests.standins import dcgm as dcgmi
from tests.standins import imex as imex_ctl


@target("READY\n", imex_ctl.listing(3, down=[1]), imex_ctl.json_listing(2), "IMEX_CMD_ENABLED=1\n")
def imex_output(data):
    plain([parse(text(data)) for parse in (imex.parse_state, imex.parse_domain, command_service)])


@target(
    "OK: fine | 'a b'=1,5ms;2;3 c=4%\nmore | d=1e3KB",
    '{"status": "fail", "code": "FAN", "reason": "slow"}\n{"metric": "m", "value": 1, "unit": "s"}',
)
def command_output(data):
    ran = command.Observation(Outcome("done", exit_code=2, stdout=text(data)), False)
    assert unbroken(Bench(command.CHECK, command=["/opt/check_it"]).judge(ran)).status in ("fail", "error")


@target(
    *(
        json.dumps(dcgmi.document(2, major=major, memory={1: dcgmi.outcome("Fail", "bad")}))
        for major in (3, 4)
    )
)
def dcgm_output(data):
    unbroken(Bench(dcgm.CHECK, named=True).judge(Observation(Outcome("done", Said(226, text(data))), 2)))


@target(f"note: x\n{benchmarks.fio_report()}", benchmarks.elbencho_table("WRITE"))
def benchmark_output(data):
    phase = tools.Phase(0, text(data), table=text(data))
    for tool in ("fio", "elbencho"):
        if measured := plain(tools.measurement(tool, "write", phase)):
            assert min(msgspec.structs.astuple(msgspec.convert(measured, tools.Measurement))) >= 0
    plain([fio.parse(phase.stdout), tools.complaint(phase)])


@target(
    "NodeName=n1\n   State=IDLE+DRAIN* ThreadsPerCore=1\n   Reason=hc: A[B]: c [root@1700000000]\n",
    "n1|1700000000|hc: A[B]: c\nn2|Unknown|none\n",
    "Prolog[0]               = /etc/a\nHealthCheckInterval = 300 sec\n",
    "Id=a.service\nEnvironment=A=1\nexport B='2 3'\n",
)
def slurm_and_systemd(data):
    with contextlib.suppress(commands.SlurmError):
        plan.marker_in(commands.parse_node(text(data)).reason)
    for parse in (commands.parse_fleet, slurm.parse_config, units.parse, site.parse_environment):
        parse(text(data))


@target(
    ranks.PEER_LEFT,
    "n1:7:7 [0] NCCL WARN MNNVL (cliqueSize 8) is available but not working\nNCCL INFO MNNVL 1",
    "terminate called\n  what():  CUDA error: out of memory\nException raised from f\nFatal Python error",
    "ValueError: network IB not found; ncclProxyClientGetFd call to tpRank 1 failed",
)
def nccl_output(data):
    """Whatever a rank says as it fails, the check does not pass, and nothing hides an uncorrectable error."""
    said = text(data)
    aborted = ranks.at(ranks.WAITING, "crashed", -6, said, said)
    for odd in (ranks.failed(ranks.WAITING, said or "?", said), aborted):
        verdict = ranks.judge(ranks.attempt([ranks.failed(ranks.WAITING, ranks.PEER_LEFT), odd]))
        assert unbroken(verdict).status in ("fail", "error")
    fatal = f"{said} uncorrectable ECC error"
    assert (causes.cause_of(fatal).unfit, causes.is_echo(fatal)) == (True, False)


@target("#!/bin/sh -e\necho\n", "#! /usr/bin/env python3\r\n", "\x7fELF")
def script_headers(data):
    with as_file(data) as file:
        program, *interpreters = vetting.code_of([str(file)], "")
    assert program == str(file)
    assert all(data.startswith(b"#!") and os.fsencode(name) in data.split(b"\n")[0] for name in interpreters)
