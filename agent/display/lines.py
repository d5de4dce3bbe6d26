"""Output that has one layout for terminals and pipes, and colour on a terminal alone."""

from collections.abc import Iterable, Sequence

from agent.display import on_terminal
from agent.text import printable

Piece = (
    str | tuple[str, str]
)  # text, or text and its tone: a status, `strong` and a status, a verdict, `bold` or `dim`
Line = Sequence[Piece]

_VERDICTS = {"admit": "pass", "deny": "fail", "unknown": "error"}


def show(lines: Iterable[Line]) -> None:
    pairs = ([(piece, "") if isinstance(piece, str) else piece for piece in line] for line in lines)
    if not on_terminal():
        for line in pairs:
            print(printable("".join(text for text, _ in line)).rstrip())
        return
    from rich.console import Console
    from rich.text import Text

    from agent.display.terminal import COLOURS

    styles = COLOURS | {verdict: f"bold {COLOURS[status]}" for verdict, status in _VERDICTS.items()}
    styles |= {f"strong {status}": f"bold {colour}" for status, colour in COLOURS.items()}
    console = Console(highlight=False, soft_wrap=True)
    for line in pairs:
        console.print(Text.assemble(*((printable(text), styles.get(tone, tone)) for text, tone in line)))
