"""Inside the guest: run each JSON line from the host as a bash command, and reply with its outcome."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time

# The checkout's healthctl comes last, so that an installed package wins.
ENV = {"PATH": "/usr/sbin:/usr/bin:/opt/lab/bin", "HOME": "/root", "LANG": "C.UTF-8"}
PORT = os.open("/dev/virtio-ports/shell", os.O_RDWR)
REPLYING = threading.Lock()


def memory_file(text=""):
    # Files, not pipes: a hung child would hold a pipe open.
    file = os.fdopen(os.memfd_create("lab"), "w+", encoding="utf-8", errors="replace", newline="")
    file.write(text)
    file.seek(0)
    return file


def run(request):
    with memory_file(request["stdin"]) as stdin, memory_file() as stdout, memory_file() as stderr:
        process = subprocess.Popen(
            ["bash", "-ec", request["command"]],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=ENV,
            cwd="/",
            start_new_session=True,
        )
        try:
            status = process.wait(request["timeout"])
        except subprocess.TimeoutExpired:
            status = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        stdout.seek(0)
        stderr.seek(0)
        reply = {"id": request["id"], "status": status, "stdout": stdout.read(), "stderr": stderr.read()}
    with REPLYING, open(PORT, "wb", closefd=False) as port:
        port.write(b"\n" + json.dumps(reply).encode() + b"\n")


def main():
    with open(PORT, "rb", closefd=False) as port:
        while True:
            try:
                request = json.loads(port.readline())
            except ValueError:  # The host is not connected, or a reset cut the line short.
                time.sleep(0.1)
            else:
                threading.Thread(target=run, args=[request], daemon=True).start()


main()
