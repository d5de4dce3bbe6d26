"""What other programs print."""

import contextlib
import json
import os
import types
from unittest import mock

import msgspec

from agent.drain import reasons, slurm
from agent.errors import UsageError
from agent.tools.doctor import site, slurm_settings, units
from agent.tools.fleet import targets
from checks import Outcome, command, dcgm
from checks.command import vetting
from checks.contract.judging import plain
from checks.dcgm.probe import Observation, Said
from checks.imex import CHECK as IMEX
from checks.imex import output as imex
from checks.imex.host import command_service
from checks.ranks import causes
from checks.readers import fio
from checks.storage_bench import tools
from checks.testing import Bench
from tests.checks import test_imex as trays
from tests.checks.all_reduce import test_judge as ranks
from tests.fuzz.targets.registry import as_file, target, text, unbroken
from tests.standins import benchmarks
from tests.standins import dcgm as dcgmi
from tests.standins import imex as imex_ctl


@target("READY\n", imex_ctl.listing(3, down=[1]), imex_ctl.json_listing(2), "IMEX_CMD_ENABLED=1\n")
def imex_output(data):
    plain([parse(text(data)) for parse in (imex.parse_state, imex.parse_domain, command_service)])
    unbroken(Bench(IMEX).judge(trays.ready(text(data), ["tray1", imex_ctl.address(1)])))
    assert unbroken(Bench(IMEX).judge(trays.not_ready(text(data)))).status != "pass"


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
    "n1 gpu drained|1700000000|hc: A[B]: c\nn2 gpu idle|Unknown|none\n",
    "PartitionName=gpu AllocNodes=ALL Nodes=n[1-2] TotalNodes=2\n",
    "Prolog[0]               = /etc/a\nHealthCheckInterval = 300 sec\n",
    "Id=a.service\nEnvironment=A=1\nexport B='2 3'\n",
)
def slurm_and_systemd(data):
    with contextlib.suppress(slurm.SlurmError):
        reasons.marker_in(slurm.parse_node(text(data)).reason)
    for parse in (
        slurm.parse_listing,
        slurm.parse_partitions,
        slurm_settings.parse_config,
        units.parse,
        site.parse_environment,
    ):
        parse(text(data))
    cluster = types.SimpleNamespace(slurm_settings=slurm_settings.parse_config(text(data)))
    for key in cluster.slurm_settings:
        assert 0 <= slurm_settings._number(cluster, key) < 1e10
        assert all(word == word.lower() for word in slurm_settings._words(cluster, key))


@target("n1|192.0.2.1|host1\nn2|2001:db8::2|host2\n")
def partition_listing(data):
    with (
        mock.patch.object(targets, "_ask", return_value=text(data)),
        contextlib.suppress(UsageError),
    ):
        found = targets.from_partition("gpu", 1, None)
        assert found
        assert all(f"{node.name}|{node.address}|{node.host_name}" in text(data) for node in found)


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


@target("-u\0/opt/a.py\0/data", "-W\0error\0-c\0print(1)", "-ec\0a.sh")
def interpreter_arguments(data):
    """What is vetted comes from the arguments, and none after a script can take it off the list."""
    words = text(data).split("\0")
    for program in ("/nonexistent/bash", "/nonexistent/python3.11", "/nonexistent/perl"):
        assert set(vetting.code_of([program, *words], "")) <= {program, *map(os.path.abspath, words)}
        assert "/nonexistent/a" in vetting.code_of([program, "/nonexistent/a", *words], "")
