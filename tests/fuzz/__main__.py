"""Fuzz the parsers with atheris: `python -m tests.fuzz [--seconds N] [TARGET...]`. Exits 1 on a finding."""

import argparse
import hashlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["agent", "checks"]):
    from tests.fuzz.targets import TARGETS

WORK = Path(__file__).parents[2] / "build/fuzz"
SLOW_SECONDS = 1  # of CPU for one input; most parsers run on the agent's event loop
# Where parsers often go wrong, and mutation seldom arrives.
WORDS = ["null", "NaN", "1e999", "-1", "9" * 20, "[]", "{}", '""', "\\ud800", "\\u0000", "²", "٣"]


def too_slow(*_):
    raise SystemError(f"one input took over {SLOW_SECONDS} s")


def fuzz(name, seconds):
    """Carries on past a finding, and keeps the first input for each line that raised."""
    target, seeds = TARGETS[name]
    corpus, places, count = WORK / name, set(), 0
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def attempt(data):
        nonlocal count
        count += 1
        signal.setitimer(signal.ITIMER_PROF, SLOW_SECONDS)
        try:
            target(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{frame.filename}:{frame.lineno}") not in places:
                places.add(place)
                file = WORK / f"{name}-{hashlib.sha256(data).hexdigest()[:8]}.finding"
                file.write_bytes(data)
                print(f"{file}: {error!r:.300} at {place}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if time.process_time() > seconds:
            print(f"{name}: {count} inputs, {len(places)} findings", flush=True)
            os._exit(bool(places))

    signal.signal(signal.SIGPROF, too_slow)
    os.dup2(os.open(WORK / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
    atheris.Setup([name, str(corpus), f"-dict={WORK}/words", f"-artifact_prefix={WORK}/"], attempt)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=10, help="of CPU for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target named {', '.join(unknown)}")
    WORK.mkdir(parents=True, exist_ok=True)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
    (WORK / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    failed = False
    for name in arguments.targets or TARGETS:
        process = multiprocessing.get_context("fork").Process(target=fuzz, args=[name, arguments.seconds])
        process.start()
        process.join()
        if process.exitcode not in (0, 1):
            print(f"{name}: the fuzzer died; see {WORK}/{name}.log")
        failed |= bool(process.exitcode)
    sys.exit(failed)


main()
