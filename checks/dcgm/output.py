"""The JSON of `dcgmi diag --json`, in one shape for DCGM 3 and 4."""

import re

import msgspec
from msgspec import Struct, field

from decoding import decode

# DCGM 3 prints display names, and DCGM 4 the names that --run takes.
_RENAMED = {"eud_test": "eud", "cpu_eud_test": "cpu_eud", "gpu_memory": "memory"}


class Problem(Struct, frozen=True):
    """`severity`, `category` and `error` are the enums of dcgm_errors.h; 0 where DCGM gave none."""

    text: str
    severity: int = 0
    category: int = 0
    error: int = 0


class Result(Struct, frozen=True):
    test: str
    deployment: bool  # it looks at the node's software, and loads nothing
    entity: str  # such as "GPU 3"; empty for the test as a whole
    status: str  # pass, warn, fail or skip
    problems: tuple[Problem, ...] = ()
    info: str = ""


class Diagnosis(Struct, frozen=True):
    results: list[Result]
    gpus: int
    serials: dict[str, str]  # by entity
    version: str
    runtime_error: str


class _Warning(Struct):
    warning: str = ""
    warnings: str = ""  # DCGM 3's deployment tests spell it so
    error_severity: int = 0
    error_category: int = 0
    error_id: int = 0


# DCGM 3 fills its arrays by index, so any of them can have nulls.
class _Result(Struct):
    status: str
    entity_group: str = "GPU"
    entity_id: int | None = None
    gpu_id: int | str | None = None
    gpu_ids: str | None = None
    cpu_id: str | None = None
    warnings: list[_Warning | str | None] | str = ""
    info: list[str | None] | str = ""


class _Test(Struct):
    name: str
    results: list[_Result | None] = []
    test_summary: _Result | None = None


class _Category(Struct):
    category: str = ""
    tests: list[_Test | None] = []


class _Body(Struct):
    test_categories: list[_Category | None] = []
    runtime_error: str = ""
    version: str = ""


class _Entity(Struct):
    entity_id: int
    serial_num: str = ""


class _EntityGroup(Struct):
    entity_group: str
    entities: list[_Entity] = []


class _Document(Struct):
    body_4: _Body | None = field(name="DCGM Diagnostic", default=None)
    entity_groups: list[_EntityGroup] = []
    metadata: _Body = field(default_factory=_Body)
    body_3: _Body | None = field(name="DCGM GPU Diagnostic", default=None)
    device_ids: list[str | None] = field(name="GPU Device IDs", default_factory=list)
    serials: dict[str, str] = field(name="GPU Device Serials", default_factory=dict)
    version: str = ""


def canonical(name: str) -> str:
    plain = re.sub(r"\W+", "_", name.strip().lower())
    return _RENAMED.get(plain, plain)


def parse(stdout: str) -> Diagnosis:
    """Raises ValueError. Text may come first, such as a failed connection to the host engine."""
    if (start := ("\n" + stdout).find("\n{")) < 0:
        raise ValueError("it printed no JSON")
    try:
        document: _Document = decode(stdout[start:], _Document, syntax="json+")
    except ValueError as error:
        raise ValueError(f"its JSON is not as expected ({error})") from None
    if not (body := document.body_4 or document.body_3):
        raise ValueError("its JSON holds no diagnostic")
    entities = {
        f"{group.entity_group} {entity.entity_id}": entity.serial_num
        for group in document.entity_groups
        for entity in group.entities
    }
    results = [
        result
        for category in filter(None, body.test_categories)
        for test in filter(None, category.tests)
        for result in _results(test, category.category == "Deployment")
    ]
    gpus = {name for name in [*entities, *(r.entity for r in results)] if re.fullmatch(r"GPU \d+", name)}
    return Diagnosis(
        results,
        max(len(gpus), len(document.device_ids)),
        entities | {f"GPU {index}": serial for index, serial in document.serials.items()},
        document.metadata.version or document.version or body.version,
        body.runtime_error,
    )


def _results(test: _Test, deployment: bool) -> list[Result]:
    def convert(raw: _Result) -> Result:
        status = raw.status.lower().partition(" ")[0].removesuffix("ped")  # also "Skip - All" and "SKIPPED"
        info = raw.info if isinstance(raw.info, str) else " ".join(filter(None, raw.info))
        return Result(canonical(test.name), deployment, _entity(raw), status, _problems(raw), info)

    results = [convert(raw) for raw in test.results if raw]
    if test.test_summary:
        # It repeats every entity's errors, so it counts only for what it adds.
        whole = convert(test.test_summary)
        new = tuple(p for p in whole.problems if not any(p in result.problems for result in results))
        if whole.status not in {result.status for result in results} or new:
            results.append(msgspec.structs.replace(whole, problems=new))
    return results


def _entity(raw: _Result) -> str:
    if raw.cpu_id is not None:
        return f"CPU {raw.cpu_id}"
    number = next((str(n) for n in (raw.entity_id, raw.gpu_id, raw.gpu_ids) if n is not None), "")
    return f"{raw.entity_group} {number}" if number.isdecimal() else ""


def _problems(raw: _Result) -> tuple[Problem, ...]:
    return tuple(
        Problem(each)
        if isinstance(each, str)
        else Problem(each.warning or each.warnings, each.error_severity, each.error_category, each.error_id)
        for each in filter(None, [raw.warnings] if isinstance(raw.warnings, str) else raw.warnings)
    )
