"""What passes between the agent and the child in which a plugin runs."""

from typing import Any

from msgspec import Struct

from agent.engine.runner import Examination
from agent.events.kinds import Progress
from checks import Active, Case, Code, Paths


class Description(Struct):
    text: str = ""
    codes: tuple[Code, ...] = ()
    part: Any = "service"
    active: Active | None = None
    probe_settings: tuple[str, ...] | None = None
    problem: tuple[str, str] | None = None  # a key of its settings, and what is wrong with it
    after_job: bool = True


class PluginRequest(Struct):
    plugin: str
    name: str
    type: str
    case: Case[Any, Any, Any]
    active: bool = False  # as the agent takes it to be
    paths: Paths = Paths()
    leases: str = ""
    evidence_folder: str = ""
    run_id: str = ""
    job: str | None = None
    urgent: bool = False
    deadline: float = 0.0
    finished_jobs: dict[str, float] = {}
    checkpoint: Any = None
    own_seconds: float = 0.0  # which `deadline` may cut short


class PluginMessage(Struct, omit_defaults=True):
    """From the child, with one field set. The last message has the examination."""

    examination: Examination | None = None
    checkpoint: Any = None
    progress: Progress | None = None
    mount: str = ""
    subsystem: str = ""
