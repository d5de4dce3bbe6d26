"""A node of a test's own: its config, /proc, /sys, kernel log and state, and the real healthctl."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

HEALTHCTL = str(Path(sys.executable).with_name("healthctl"))
REPOSITORY = Path(__file__).parent.parent


def eventually(condition, timeout=30):
    """The first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.03)
    return value


def markers(result):
    """The `CODE[REASON]` of each finding in one check's JSON."""
    return [f"{finding['code']}[{finding['reason']}]" for finding in result["findings"]]


class Node:
    def __init__(self, root):
        self.root = Path(root)
        self.procfs, self.sysfs, self.devfs = (self.root / name for name in ("proc", "sys", "dev"))
        self.kmsg = self.devfs / "kmsg"
        self.config = self.root / "etc/config.toml"
        self.socket = self.root / "run/agent.sock"
        self.state_dir = self.root / "state"
        self.log_file = self.root / "agent.log"
        # aiohttp loads the system's certificates when it is imported, which takes a sixth of an agent's start.
        self.env = {**os.environ, "HEALTHCTL_CONFIG": str(self.config), "SSL_CERT_FILE": os.devnull}
        self.agent = None
        self.port = 0
        self.patience = 60  # seconds for one command
        self.boots = 0
        self.sequence = 0
        self.write("proc/self/mountinfo", "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n")
        (self.sysfs / "bus/pci/devices").mkdir(parents=True)
        self.devfs.mkdir()
        os.mkfifo(self.kmsg)
        self._kmsg = os.open(self.kmsg, os.O_RDWR)
        self.reboot()
        self.configure()

    def write(self, path, text):
        """Replace a file below the node's root, such as `sys/class/nvme/nvme0/state`."""
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(".draft")
        draft.write_text(text)
        draft.replace(file)
        return file

    def configure(self, text="", agent="autodetect = false"):
        """Write the config: `agent` holds keys of `[agent]`, and `text` any other tables."""
        self.write(
            self.config,
            f'{text}\n[agent]\nlisten = "127.0.0.1:0"\n{agent}\n'
            f'[paths]\nsocket = "{self.socket}"\nstate_dir = "{self.state_dir}"\nprocfs = "{self.procfs}"\n'
            f'sysfs = "{self.sysfs}"\ndevfs = "{self.devfs}"\nkmsg = "{self.kmsg}"\n',
        )

    def reboot(self):
        self.stop()
        self.boots += 1
        self.sequence = 0
        self.write("proc/sys/kernel/random/boot_id", f"boot-{self.boots}\n")

    def log_kernel(self, text, priority=4):
        """Append a record to the kernel log, which is a FIFO: whoever reads it first consumes it."""
        stamp = int(time.monotonic() * 1e6)
        os.write(self._kmsg, f"{priority},{self.sequence},{stamp},-;{text}\n".encode())
        self.sequence += 1

    def healthctl(self, *arguments, stdin=None, timeout=None):
        done = subprocess.run(
            [HEALTHCTL, *map(str, arguments)],
            env=self.env,
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=timeout or self.patience,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def check(self, name, *arguments):
        """One check's JSON, through the agent if it runs."""
        done = self.healthctl("check", name, "--json", *arguments)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["checks"][0]

    def start(self):
        with self.log_file.open("w") as log:
            self.agent = subprocess.Popen(
                [HEALTHCTL, "serve"], env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def serve(self, settled=True):
        """Start the agent, and wait until it listens and, if `settled`, has its first results."""
        self.start()

        def listening():
            assert self.agent.poll() is None, self.log()
            return self.log().partition("127.0.0.1:")[2].partition("/")[0]

        self.port = int(eventually(listening, self.patience))
        if settled:
            eventually(lambda: "has no result yet" not in self.request("/v1/report")[1], self.patience)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.agent:
            agent, self.agent = self.agent, None
            agent.send_signal(how)
            try:
                return agent.wait(15)
            finally:
                agent.kill()
        return None

    def close(self):
        self.stop()
        os.close(self._kmsg)

    def log(self):
        return self.log_file.read_text()

    def request(self, path, method="GET", *, tcp=False, headers=None, body=None):
        """The status and text of a reply, over the socket unless `tcp`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            if not tcp:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(60)
                connection.sock.connect(str(self.socket))
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        finally:
            connection.close()

    def gate(self, name="prolog", job=None):
        """`ADMIT` or `DENY ...`. With a job it is the prolog's POST."""
        path, method = (f"/gate/{name}?job={job}", "POST") if job else (f"/gate/{name}", "GET")
        return self.request(path, method)[1].strip()

    def report(self):
        """The agent's latest results, by check."""
        return {check["name"]: check for check in json.loads(self.request("/v1/report")[1])["checks"]}

    def metric(self, name, **labels):
        """The value of the one series of `healthctl_NAME` with these labels, or None."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.request("/metrics", tcp=True)[1])
            for sample in family.samples
            if sample.name == f"healthctl_{name}" and labels.items() <= sample.labels.items()
        ]
        assert len(values) <= 1, values
        return values[0] if values else None
