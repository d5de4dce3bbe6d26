"""Finding a command's program, and refusing as root to run code that others can write."""

import os
import re
from collections.abc import Iterator, Sequence

from checks import MISCONFIGURED, ProbeError, Step
from checks.readers.permissions import writable_by_others

_INTERPRETER = re.compile(r"((ba|da|k|z|c|tc)?sh|python|pypy|perl|ruby|lua|php|node|tclsh|expect)[0-9.]*")
_WRAPPERS = frozenset(
    {"env", "timeout", "nice", "ionice", "chrt", "taskset", "numactl", "setsid", "stdbuf", "nohup", "flock"}
    | {"sudo", "runuser", "setpriv", "negate", "srun", "mpirun", "mpiexec"}
)
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".pl", ".rb")
# After such an option the code is in the next argument, and any file is only its data.
_INLINE_IN_SHELL = re.compile(r"-[a-z]*c[a-z]*")
_INLINE_IN_PYTHON = re.compile(r"-[A-Za-z]{0,4}[cm]")
_INLINE_ELSEWHERE = re.compile(r"-[alnpw]*[eE]")


def vet(step: Step, asked: tuple[tuple[str, ...], str]) -> str:
    """The program's path. Runs in a child, since a script or a folder of PATH may be on a share that hangs."""
    argv, search_path = asked
    name = first_word(argv[0])
    step(f"looking for {name}")
    program = _find(argv[0], search_path)
    if program is None:
        raise ProbeError(MISCONFIGURED(name, _why_not(argv[0], search_path)))
    for file in code_of([program, *argv[1:]], search_path):
        shown = _shown(file, argv)
        step(f"looking at {shown}")
        try:
            os.stat(file)
            shown, how = file, writable_by_others(file)
        except OSError as error:
            raise ProbeError(MISCONFIGURED(shown, f"cannot run {shown}: {error.strerror}")) from None
        if how:
            raise ProbeError(MISCONFIGURED(file, f"root will not run {file}, which others can write ({how})"))
    return program


def first_word(program: str) -> str:
    """All that a finding says of the program: a whole command line, written as one item, may hold a password."""
    word = next(iter(program.split()), program)
    return word if "=" not in word else "the command"


def _shown(file: str, argv: Sequence[str]) -> str:
    """Until it is known to be a file, an argument that we take for a script may be a password."""
    at = next((at for at, word in enumerate(argv) if at and os.path.abspath(word) == file), None)
    return file if at is None or re.fullmatch(r"[\w./-]+\.(sh|bash|py|pl|rb)", argv[at]) else f"argument {at}"


def _find(name: str, search_path: str) -> str | None:
    places = [os.path.abspath(os.path.join(folder, name)) for folder in search_path.split(":")]
    return next((place for place in places if os.path.isfile(place) and os.access(place, os.X_OK)), None)


def _why_not(name: str, search_path: str) -> str:
    if os.path.isabs(name) and os.path.exists(name):
        return f"{name} is not an executable file"
    if (word := first_word(name)) != name:
        return f"no program has the name that starts with {word}; give each argument as an item of the list"
    return f"{name} does not exist" if "/" in name else f"{name} is not in PATH ({search_path})"


def code_of(argv: Sequence[str], search_path: str) -> Iterator[str]:
    """The files that `argv` runs, as far as it shows. Other arguments are data, which anyone may own."""
    program, *arguments = argv
    name = os.path.basename(program)
    yield program
    yield from _interpreter_of(program)
    if _INTERPRETER.fullmatch(name):
        inline = _INLINE_IN_PYTHON if name.startswith("py") else _INLINE_ELSEWHERE
        inline = _INLINE_IN_SHELL if name.endswith("sh") else inline
        for word in arguments:
            if inline.fullmatch(word):
                return
            if not word.startswith("-") and ("/" in word or word.endswith(_SCRIPT_SUFFIXES)):
                yield os.path.abspath(word)
                if not os.path.isdir(word):  # such as perl's -I FOLDER
                    return
    elif name in _WRAPPERS:
        for at, word in enumerate(arguments):
            if inner := _find(word, search_path):
                yield from code_of([inner, *arguments[at + 1 :]], search_path)
                return
    else:
        yield from (word for word in arguments if word.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(word))


def _interpreter_of(program: str) -> list[str]:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:  # it may be executable and not readable
        return []
    return [os.fsdecode(word) for word in line[2:].split()[:1]] if line.startswith(b"#!") else []
