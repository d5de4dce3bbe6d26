"""What the command and its step on each node say to each other, in lines on srun's input and output."""

from msgspec import Struct

from agent.gates.verdicts import Handover
from agent.tools.collective.model import NodeFacts, Path, Test
from agent.tools.collective.paths import Route
from agent.tools.collective.settings import Settings
from checks.all_reduce.observation import Rank
from checks.contract.judging import encode
from decoding import decode

_MARK = b"healthctl-collective "  # a site's task prolog may print lines too


class Message(Struct, tag=True):
    pass


class Hello(Message):
    """Answered by `Ready`."""

    version: str
    settings: Settings
    beside_load: bool
    wait_for_load: bool


class Start(Message):
    """Answered by `Moved` and `Arrived` as the ranks go, or by `Refused`."""

    test: Test
    path: Path
    position: int  # of this node in its group
    nodes: int
    message_mib: int
    long_run: float


class Answer(Message):
    """All ranks have arrived at the meeting."""

    notes: dict[str, str]


class Examine(Message):
    """Answered by `Examined`."""


class Stop(Message):
    """Answered by `Stopped`."""


class Tell(Message):
    """Answered by `Told`."""

    handover: Handover


class Ready(Message):
    facts: NodeFacts
    ranks: int = 0
    down: dict[int, str] = {}  # by rail, a GPU's own NIC that is down


class Refused(Message):
    why: str


class Moved(Message):
    ranks: list[Rank]


class Arrived(Message):
    notes: dict[str, str]


class Examined(Message):
    ranks: list[Rank]
    routes: list[Route]


class Stopped(Message):
    outlived_kill: list[float]
    oom_killed: bool


class Told(Message):
    problem: str = ""
    lifted: int = 0


Order = Hello | Start | Answer | Examine | Stop | Tell
Reply = Ready | Refused | Moved | Arrived | Examined | Stopped | Told


def line_of(message: Message) -> bytes:
    return _MARK + encode(message) + b"\n"


def message_in(line: bytes, kind: object) -> Message | None:
    """None for a line that is not ours. Raises ValueError for a broken one."""
    _, mark, text = line.partition(_MARK)
    return decode(text, kind) if mark else None
