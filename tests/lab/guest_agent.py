"""The checkout's agent in the guest, on paths of its own, with the methods of `tests.node.Node`."""

import json
import shlex

from tests.node import eventually


class GuestAgent:
    config = "/etc/lab-agent/config.toml"
    socket = "/run/lab-agent/agent.sock"
    state_dir = "/var/lib/lab-agent"
    log_file = "/var/log/lab-agent.log"
    # `healthctl`, for a shell command.
    command = f"env HEALTHCTL_CONFIG={config} /opt/lab/bin/healthctl"

    def __init__(self, guest):
        self.guest = guest
        self.configure()

    def configure(self, text="", agent="autodetect = false"):
        """Write the config: `agent` holds keys of `[agent]`, and `text` any other tables."""
        self.guest.write(
            self.config,
            f'{text}\n[agent]\nlisten = "127.0.0.1:0"\n{agent}\n'
            f'[paths]\nsocket = "{self.socket}"\nstate_dir = "{self.state_dir}"\n',
        )

    def healthctl(self, *arguments, timeout=90):
        done = self.guest.run(f"{self.command} {shlex.join(arguments)}", check=False, timeout=timeout)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def check(self, name, *arguments):
        """One check's JSON, through the agent if it runs."""
        done = self.healthctl("check", name, "--json", *arguments)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["checks"][0]

    def serve(self):
        """Start the agent, and wait until it answers."""
        # The first wait is in the guest, since every request takes the one CPU away from the start.
        self.guest.run(
            f""": >{self.log_file}; {self.command} serve >{self.log_file} 2>&1 & echo $! >/run/lab-agent.pid
            while kill -0 $! && [[ $(<{self.log_file}) != *"is listening"* ]]; do sleep 1; done""",
            timeout=200,
        )

        def answers():
            assert self._signal("0"), self.log()
            return self.request("/healthz")[0] == 200

        eventually(answers, 90)
        return self

    def reload(self):
        assert self._signal("HUP")

    def stop(self, how="TERM"):
        """Signal the agent, if it runs, and wait for its end. `stop("KILL")` is `kill -9`."""
        if self._signal(how):
            eventually(lambda: not self._signal("0"))
        self.guest.run("rm -f /run/lab-agent.pid")

    def _signal(self, name):
        return self.guest.succeeds(f"read pid </run/lab-agent.pid; kill -{name} $pid")

    def close(self):
        self.stop()
        self.guest.run(f"rm -rf /etc/lab-agent /run/lab-agent {self.state_dir} {self.log_file}")

    def log(self):
        return self.guest.read(self.log_file)

    def request(self, path, method="GET"):
        """The status and text of a reply over the socket; status 0 if there was none."""
        curl = f"curl -s -m 60 -w '%{{http_code}}' --unix-socket {self.socket} -X {method}"
        reply = self.guest.run(f"{curl} 'http://localhost{path}'", check=False).stdout
        return int(reply[-3:]), reply[:-3]

    def gate(self, name="prolog"):
        """`ADMIT` or `DENY ...`."""
        return self.request(f"/gate/{name}")[1].strip()

    def report(self):
        """The agent's latest results, by check."""
        return {check["name"]: check for check in json.loads(self.request("/v1/report")[1])["checks"]}

    def fresh(self, name):
        """One check's JSON from a new probe, without the seconds that starting `healthctl` takes here."""
        self.gate("validate")
        return self.report()[name]
