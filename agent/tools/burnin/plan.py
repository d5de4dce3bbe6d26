"""Which stages a node's burn-in has, which of them it needs, and with which checks."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from agent.config import files
from agent.config.schema import Config, Spec
from agent.config.specs import type_of
from agent.config.tables import suggestion
from agent.engine.configuration import build
from agent.errors import UsageError
from checks.all_reduce.settings import bypasses_nics
from checks.readers.pci import nvidia_gpus
from checks.readers.rdma import list_devices

BEFORE, AFTER = "passive", "passive_after"
_IB = "all_reduce_ib"
_COMPUTE = "compute"
LOADS = ("all_reduce", _IB, "dcgm", _COMPUTE, "nvme_fio", "nvme_selftest", "storage_bench")
_NO_GPUS = "no NVIDIA GPU is detected or configured"


class Stage(Struct, frozen=True):
    name: str
    specs: list[Spec]
    required: bool  # the config names its check, or the node has its hardware
    why_not: str = ""  # why it has no checks, or is not required
    chosen: bool = True
    if_possible: bool = False  # it runs though not required, and its check may skip itself

    @property
    def runs(self) -> bool:
        return self.chosen and (self.required or self.if_possible) and bool(self.specs)


def plan(config: Config, only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Stage]:
    """Raises UsageError for a name that is no stage's."""
    workloads = _workloads(config)
    loads = [*(_load(config, name) for name in LOADS), *workloads]
    if any(stage.name == _COMPUTE for stage in workloads):  # a site's name is older than ours, so it stays
        loads[LOADS.index(_COMPUTE)] = structs.replace(loads[LOADS.index(_COMPUTE)], name="gpu_compute")
    passive = Stage(BEFORE, config.passive(), True, "no passive check is enabled")
    names = [BEFORE, *(stage.name for stage in loads), AFTER]
    for name in [*only, *skip]:
        if name not in names:
            raise UsageError(f"there is no stage {name}; {suggestion(name, names)}")

    def choose(stage: Stage) -> Stage:
        # As for a check, a stage that the command names runs whether or not its hardware is seen.
        chosen = stage.name not in skip and (stage.name in only or not only)
        if stage.name in only:
            stage = structs.replace(stage, required=True, specs=[*map(_named, stage.specs)])
        return structs.replace(stage, chosen=chosen)

    passive, *loads = map(choose, [passive, *loads])
    # The loads are what brings out an Xid, an ECC error or a flapping link.
    after = choose(Stage(AFTER, passive.specs, any(s.required or s.runs for s in loads), passive.why_not))
    if AFTER not in (*only, *skip):
        after = structs.replace(after, chosen=passive.chosen and any(stage.runs for stage in loads))
    if not after.required:
        after = structs.replace(after, why_not="there is no load to look after")
    stages = [passive, *loads, after]
    if not any(stage.chosen and stage.required for stage in stages):
        raise UsageError("--only and --skip leave nothing to run")
    return stages


def across_nodes(config: Config) -> list[Spec]:
    """The checks that an acceptance runs on a group of nodes, in that order."""
    return [
        spec
        for check_type in ("storage_bench", "command")
        for spec in config.checks.values()
        if spec.type == check_type and spec.settings.across != "node"
    ]


def _named(spec: Spec) -> Spec:
    return structs.replace(spec, named=True) if spec.check.active else spec


def _stage_of(check_type: str, transport: object) -> str:
    return _IB if check_type == "all_reduce" and transport == "ib_loopback" else check_type


def _load(config: Config, name: str) -> Stage:
    named = [
        spec
        for spec in config.checks.values()
        if spec.named and _stage_of(spec.type, getattr(spec.settings, "transport", None)) == name
    ]
    if named:
        return Stage(name, named, True)
    written = files.merge(config.documents)[0].get("checks", {})
    for check, table in written.items():
        if table.get("enabled") is False and _stage_of(type_of(check, table), table.get("transport")) == name:
            return Stage(name, [], False, f"checks.{check} has enabled = false")
    if name == _IB:
        return _ib_loopback(config)
    if name == "storage_bench":
        why = "no mount is measured without a data_dir in [checks.storage_bench]"
        return Stage(name, [], _names(config, "vast"), why)
    if name.startswith("nvme"):
        if devices := _drives(config):
            return Stage(name, [_default(config, name, devices=devices)], True)
        return Stage(name, [], False, "no drive is tested without devices in [checks.nvme]")
    has_gpus = _names(config, "gpu") or bool(config.agent.autodetect and nvidia_gpus(config.paths.sysfs))
    if name == _COMPUTE:  # a sound GPU node need not have cuBLAS
        spec = structs.replace(_default(config, name), named=False)
        return Stage(name, [spec], False, "" if has_gpus else _NO_GPUS, if_possible=has_gpus)
    return Stage(name, [_default(config, name)], has_gpus, _NO_GPUS)


def _ib_loopback(config: Config) -> Stage:
    """The NVLink stage's settings, but for the transport, and the floor and `env` that go with NVLink."""
    nvlink = _load(config, "all_reduce")
    if not (nvlink.specs and nvlink.specs[0].settings.on_nvidia):
        return Stage(_IB, [], False, nvlink.why_not or "all_reduce does not use NCCL")
    spec = nvlink.specs[0]
    env = {name: value for name, value in spec.settings.env.items() if not bypasses_nics(name, str(value))}
    settings = structs.replace(spec.settings, transport="ib_loopback", min_busbw_gbps=None, env=env)
    specs = [structs.replace(spec, name=_IB, settings=settings)]
    if not nvlink.required:
        return Stage(_IB, specs, False, _NO_GPUS)
    if (settings.ranks or len(nvidia_gpus(config.paths.sysfs))) == 1:
        return Stage(_IB, specs, False, "a single GPU sends nothing")
    has_ports = _names(config, "rdma") or bool(config.agent.autodetect and list_devices(config.paths.sysfs))
    return Stage(_IB, specs, has_ports, "no RDMA port is detected or configured")


def _workloads(config: Config) -> list[Stage]:
    taken = {BEFORE, *LOADS, AFTER} - {_COMPUTE}
    across = {spec.name for spec in across_nodes(config)}
    return [
        Stage(f"site_{spec.name}" if spec.name in taken else spec.name, [spec], True)
        for spec in config.checks.values()
        if spec.check.active and spec.type not in LOADS and spec.name not in across
    ]


def _names(config: Config, check_type: str) -> bool:
    return any(spec.named and spec.type == check_type for spec in config.checks.values())


def _drives(config: Config) -> list[str]:
    for check_type in ("nvme_fio", "nvme_selftest", "nvme"):
        specs = [spec for spec in config.checks.values() if spec.type == check_type]
        if devices := [device for spec in specs for device in spec.settings.devices]:
            return devices
    return []


def _default(config: Config, check_type: str, **settings: Any) -> Spec:
    # Under a name that no config can have taken, so that none of the site's keys are merged in.
    name = f"burn-in-default-{check_type}"
    document = ("burn-in", {"checks": {name: {"type": check_type, **settings}}})
    return structs.replace(build([*config.documents, document], only=[name]).checks[name], name=check_type)
