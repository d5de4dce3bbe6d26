"""The config, cut down to the plain data that the other topics need."""

import contextlib
import os
import re
from typing import Any

from msgspec import Struct, structs

from agent.config import credentials, files
from agent.config.build import Document
from agent.config.files import ConfigError
from agent.config.schema import PROLOG, VALIDATE, AgentTable, Config, PathsTable, SlurmTable, Spec
from agent.engine.configuration import build, read_config, read_or_last_good
from agent.state import keys
from agent.state.standing import Standing
from agent.state.store import Store
from agent.tools.doctor.notes import Notes, fault
from agent.tools.install.layout import ENVIRONMENT_FILE
from checks import Step, Summary
from checks.contract.judging import plain

BAD_CONFIG = fault(
    "BAD_CONFIG",
    "The agent would refuse the config, the token or the certificate.",
    "Correct it, then run systemctl reload healthctl.",
)
NO_CHECKS = fault(
    "NO_CHECKS",
    "No check is enabled, so every gate admits.",
    "Name a check, or set agent.autodetect = true.",
    "warn",
)


class Load(Struct):
    """An active check that `validate` runs."""

    name: str
    type: str
    named: bool
    settings: dict[str, Any]
    timeout_seconds: float


class Site(Struct, kw_only=True):
    executable: str
    seconds: float  # that a topic may take
    documents: list[Document] | None  # None if the config is bad
    agent: AgentTable
    paths: PathsTable
    slurm: SlurmTable
    socket: str
    runtime: str
    watched_paths: list[str]
    prolog_seconds: float
    validate_seconds: float
    validate_covers: list[str]
    loads: list[Load]
    environment: dict[str, str]  # of the hooks and the service
    slurm_settings: dict[str, list[str]] = {}
    slurm_reason: str = ""
    slurm_node_error: str = ""
    slurm_knows_node: bool = True
    slurm_gres: str | None = None  # asked for only where GPUs are ignored

    @property
    def slurm_conf(self) -> str:
        return self.environment.get("SLURM_CONF", "")


def read(step: Step, request: tuple[str | None, str, float]) -> tuple[Site, Notes]:
    named, executable, seconds = request
    step(ENVIRONMENT_FILE)
    environment = _environment()
    named = named or os.environ.get("HEALTHCTL_CONFIG") or environment.get("HEALTHCTL_CONFIG")
    step(f"the config in {os.path.dirname(named or files.DEFAULT_CONFIG)}")
    notes, config = Notes(), None
    try:
        config = read_config(named)
        step("the token and TLS files")
        credentials.read(config.agent)
        _describe(config, notes)
    except ConfigError as error:
        notes.add(BAD_CONFIG("config", str(error)))
    documents = config.documents if config else None
    config = config or _in_place_of(named)
    validate = config.gates[VALIDATE]
    step(f"{config.paths.socket} and {config.paths.state_dir}")
    return Site(
        executable=executable,
        seconds=seconds,
        documents=documents,
        agent=config.agent,
        paths=config.paths,
        slurm=_with_learned_name(config),
        socket=os.environ.get("HEALTHCTL_SOCKET") or config.paths.socket,
        runtime=config.paths.runtime,
        watched_paths=sorted({path for spec in config.checks.values() for path in _watched(spec)}),
        prolog_seconds=config.gates[PROLOG].budget_seconds,
        validate_seconds=validate.budget_seconds,
        validate_covers=[spec.name for spec in config.covered_by(validate)],
        loads=[
            Load(spec.name, spec.type, spec.named, plain(spec.settings), spec.timeout_seconds)
            for spec in map(config.checks.__getitem__, validate.run)
        ],
        environment=environment,
    ), notes


def parse_environment(text: str) -> dict[str, str]:
    """The plain assignments, which mean the same to a shell and to systemd."""
    found = re.findall(r"""^[ \t]*(\w+)=(["']?)(.*?)\2[ \t]*$""", text, re.MULTILINE)
    return {name: value for name, _, value in found}


def _environment() -> dict[str, str]:
    try:
        with open(ENVIRONMENT_FILE, errors="replace") as file:
            return parse_environment(file.read())
    except OSError:
        return {}


def _with_learned_name(config: Config) -> SlurmTable:
    standing = Store(config.paths.state_dir).get(keys.STANDING, Standing)
    return structs.replace(config.slurm, node=config.slurm.node_name(standing.name if standing else ""))


def _describe(config: Config, notes: Notes) -> None:
    if not config.checks:
        notes.add(NO_CHECKS("config", "no check is enabled, so every gate admits"))
    mode = "enforcing" if config.agent.enforce else "observing only, so nothing is denied or drained"
    sources = ", ".join(name for name, _ in config.documents) or "no file, so the defaults"
    preset = f"; preset: {config.source.choice}" if config.source.choice else ""
    notes.add(Summary(f"{mode}; {sources}{preset}"))


def _in_place_of(named: str | None) -> Config:
    """What the agent runs on, or else the defaults with the bad config's paths."""
    with contextlib.suppress(ConfigError):
        return read_or_last_good(named)[0]
    try:
        places = files.locate(named)
        return build([("doctor", {"paths": {key: places[key] for key in ("socket", "state_dir")}})])
    except ConfigError:
        return build([])


def _watched(spec: Spec) -> list[str]:
    if spec.type == "vast":
        return [spec.settings.path]
    return list(spec.settings.paths or ["/"]) if spec.type == "disk" else []
