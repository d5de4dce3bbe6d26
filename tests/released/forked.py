"""Runs many commands from one interpreter, since each would spend most of its time importing."""

import contextlib
import json
import subprocess
import sys

from tests.node import HEALTHCTL

_SERVER = """
import importlib, json, os, pkgutil, sys
import agent.cli, checks

healthctl, folder = sys.argv[1:]
for package in (agent, checks):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
for line in sys.stdin:
    if not (pid := os.fork()):
        for number, name in enumerate([os.devnull, f"{folder}/stdout", f"{folder}/stderr"]):
            os.dup2(os.open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC), number)
        sys.argv = [healthctl, *json.loads(line)]
        agent.cli.main()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@contextlib.contextmanager
def commands(node):
    """Gives a function like `node.healthctl`."""
    argv = [sys.executable, "-c", _SERVER, HEALTHCTL, node.root]
    with subprocess.Popen(
        argv, env=node.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def healthctl(*arguments):
            print(json.dumps(list(map(str, arguments))), file=server.stdin, flush=True)
            code = int(server.stdout.readline())
            stdout, stderr = ((node.root / name).read_text() for name in ("stdout", "stderr"))
            return subprocess.CompletedProcess(arguments, code, stdout, stderr)

        try:
            yield healthctl
        finally:
            server.kill()
