"""What passes between the agent, its fork server and their children."""

from msgspec import Raw, Struct

from checks import Finding

CHANNEL = 3
MAX_DESCRIPTORS = 250  # one message can pass 253


class Work(Struct):
    """A function to call once for each argument, or a program to run."""

    function: str = ""
    arguments: list[Raw] = []
    argv: list[str] = []
    env: dict[str, str] | None = None
    keeps_channel: bool = False
    split_at: float | None = None  # past this time the child takes up no further argument
    stdin: str | None = None  # for a program


class Request(Struct):
    """To the server, with descriptors: the work, standard output and error, the channel, then leases."""

    id: int
    function: str
    seconds: float


class Reply(Struct, omit_defaults=True):
    """From the server: the child has started, could not, or has ended."""

    id: int
    pid: int | None = None
    error: str = ""
    exit_code: int | None = None


class Message(Struct, omit_defaults=True):
    """A line from a child. `argument` opens the lines that concern that argument."""

    argument: int | None = None
    step: str | None = None
    value: Raw = Raw()
    returned: bool = False
    raised: str = ""
    finding: Finding | None = None
    unstarted: str = ""
    at: float | None = None
