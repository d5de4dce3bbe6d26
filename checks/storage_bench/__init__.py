"""Write and read throughput of a shared mount, measured only once its `vast` check has passed."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from checks import (
    MISCONFIGURED,
    NO_RESULT,
    AbsolutePath,
    Active,
    BaseSettings,
    Case,
    Check,
    Code,
    Context,
    Finding,
    Judgement,
    Metric,
    Outcome,
    ProbeError,
    Summary,
    vast,
)
from checks.contract.settings import Across
from checks.readers.mounts import holds, normal
from checks.storage_bench import tools
from checks.storage_bench.load import Load, Order, run
from checks.storage_bench.tools import BLOCK_MIB, MIB
from checks.vast.settings import Settings as MountSettings

Floor = Annotated[float, Meta(gt=0, le=1e9)]


class Settings(BaseSettings, frozen=True):
    data_dir: AbsolutePath | None = None
    tool: Literal["auto", "elbencho", "fio"] = "auto"
    threads: Annotated[int, Meta(ge=1, le=256)] = 32
    file_mib: Annotated[int, Meta(ge=BLOCK_MIB, le=1 << 20, multiple_of=BLOCK_MIB)] = 512
    min_write_mb_per_second: Floor | None = None
    min_read_mb_per_second: Floor | None = None
    mount: MountSettings | None = None  # by default, those of the mount's own check
    across: Across = "node"  # an acceptance also runs it on all nodes of such a group at once
    min_group_write_mb_per_second: Floor | None = None
    min_group_read_mb_per_second: Floor | None = None

    def __post_init__(self) -> None:
        if self.across == "node" and (
            self.min_group_write_mb_per_second or self.min_group_read_mb_per_second
        ):
            raise ValueError('a floor for a group needs across = "rack", "pod" or "all"')

    @property
    def precondition(self) -> MountSettings:
        mount = self.mount or MountSettings()
        paths = (*mount.require_paths_on_mount, self.data_dir or ".")
        return structs.replace(mount, require_paths_on_mount=paths)


CODE = Code("STORAGE_BENCH_FAILED")
_SLOW_ACTION = (
    "Run it on this node alone. If it is still slow, check the node's storage links and mount options."
)
SLOW_WRITE = CODE.reason(
    "SLOW_WRITE", "Writes are below min_write_mb_per_second.", action=_SLOW_ACTION, scope="shared"
)
SLOW_READ = CODE.reason(
    "SLOW_READ", "Reads are below min_read_mb_per_second.", action=_SLOW_ACTION, scope="shared"
)
IO_ERROR = CODE.reason(
    "IO_ERROR",
    "A write or a read failed under load.",
    action="Read the kernel log. On many nodes at once, call storage.",
    scope="shared",
)

RATES = {
    "write": Metric(
        "storage_bench_write_bytes_per_second",
        "Write throughput in the last run.",
        better="higher",
        title="writes",
        unit=("MB/s", 1e6),
    ),
    "read": Metric(
        "storage_bench_read_bytes_per_second",
        "Read throughput in the last run.",
        better="higher",
        title="reads",
        unit=("MB/s", 1e6),
    ),
}


class Observation(Struct):
    mount: vast.Observation  # looked at again if the load did not end
    load: Outcome[Load] | None = None


def complete(settings: Settings, others: Mapping[str, Any]) -> Settings:
    """The innermost mount that holds `data_dir`. Failing that any, whose check will then say so."""
    mounts = [other for other in others.values() if isinstance(other, MountSettings)]
    holding = [mount for mount in mounts if holds(mount.point, normal(settings.data_dir or "/"))]
    chosen = max(holding, key=lambda mount: len(mount.point), default=mounts[0] if mounts else None)
    return structs.replace(settings, mount=settings.mount or chosen)


def timeout_for(settings: Settings) -> float:
    """Enough for a share that gives this node only 20 MiB/s, as it may when whole racks test at once."""
    return 120 + 2 * settings.threads * settings.file_mib / 20


async def probe(context: Context, settings: Settings) -> Observation:
    if not settings.data_dir:
        raise ProbeError(MISCONFIGURED("", "set data_dir to a folder on the mount that is to be measured"))
    mount = settings.precondition
    context.progress(f"checking {mount.point}")
    before = await vast.probe(context, mount)
    if _objections(mount, before) or not before.seen.mount:
        return Observation(before)
    order = Order(
        settings.tool,
        settings.data_dir,
        settings.threads,
        settings.file_mib,
        mount.probe_user,
        before.seen.mount,
        context.paths.procfs,
    )
    second_look = min(mount.probe_timeout_seconds + 1, context.remaining() / 4)
    child = await context.start(run, order)
    while context.remaining() > second_look and not await child.wait(0.25):
        context.progress(f"{child.outcome().step} in {settings.data_dir}")
    outcome = await child.stop()
    for direction, phase in outcome.value.phases.items() if outcome.value else ():
        await context.keep(f"{direction}.txt", (phase.stdout + phase.stderr + phase.table).encode())
    return Observation(await vast.probe(context, mount) if outcome.hung else before, outcome)


def _objections(mount: MountSettings, seen: vast.Observation) -> list[Finding]:
    case = Case(mount, seen, None, now=0, uptime=0, boot_id="", named=True)
    return [item for item in vast.judge(case) if isinstance(item, Finding)]


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, outcome, path = case.settings, case.observation.load, case.settings.data_dir or ""
    objections = _objections(settings.precondition, case.observation.mount)
    yield from objections
    if any(case.rating(finding) in ("fail", "error") for finding in objections):
        return
    if outcome is None:
        yield NO_RESULT(path, f"{path} was not measured, since its mount is not ready")
        return
    load, rates = outcome.value or Load(""), []
    for direction, floor, slow in (
        ("write", settings.min_write_mb_per_second, SLOW_WRITE),
        ("read", settings.min_read_mb_per_second, SLOW_READ),
    ):
        if not (phase := load.phases.get(direction)):
            yield outcome.failure(path)  # after what the earlier phase showed
            return
        measured = tools.measurement(load.tool, direction, phase)
        if not measured or measured.moved_bytes < settings.threads * settings.file_mib * MIB:
            reason = IO_ERROR if tools.transfer_failed(phase) else NO_RESULT
            yield reason(
                path, f"{load.tool} did not {direction} all its data in {path}: {tools.complaint(phase)}"
            )
            return
        rate = measured.bytes_per_second / 1e6
        yield RATES[direction](measured.bytes_per_second, path=path, tool=load.tool)
        if floor and rate < floor:
            yield slow(path, f"{path} {direction}s at {rate:.0f} MB/s, below {floor:.0f}")
        rates.append(f"{direction} {rate:.0f} MB/s" + ("" if floor else " (no floor set)"))
    yield Summary(f"{path}, by {load.tool}: {', '.join(rates)}")


CHECK = Check(
    description="Write and read throughput of a shared mount, with elbencho or fio, after its vast check.",
    settings=Settings,
    codes=(CODE, *vast.CHECK.codes),
    probe=probe,
    judge=judge,
    active=Active(timeout_for(Settings())),
    timeout_for=timeout_for,
    complete=complete,
    probe_settings=("data_dir", "tool", "threads", "file_mib"),
    figures=tuple(RATES.values()),
)
