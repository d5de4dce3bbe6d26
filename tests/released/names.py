"""The public names of the healthctl that is installed, as lines that begin with their kind."""

import inspect
import json
import os
import re
import sys
import typing

import msgspec
from prometheus_client.parser import text_string_to_metric_families

import checks
import checks.testing
from checks.catalog import ALIASES, built_in, built_in_types
from tests.node import REPOSITORY
from tests.released import forked
from tests.released.nodes import Slurm
from tests.standins.benchmarks import Tool
from tests.standins.cuda import install_cuda
from tests.standins.dcgm import Dcgm
from tests.standins.nvme import devices_key
from tests.standins.tray import install_tray

# Objects whose keys are data, and those whose insides belong to a check or to the site's config.
_KEYED_BY_DATA = (".labels", ".grid[].checks", ".nodes[].stages", ".figures")
_OPAQUE = (".case.settings", ".case.observation", ".case.memory", ".case.severity", ".config")
_NEEDS = " needs no more than "
_GET = ("/", "/healthz", "/metrics", "/v1/report", "/v1/history", "/gate/prolog", "/gate/validate")
_POST = (
    "burnin",
    "check",
    "clear",
    "drill",
    "pause",
    "resume",
    "silence",
    "slurm/sync",
    "snapshot",
)


class LoadedNode:
    """A small tray on which every built-in check can run."""

    def __init__(self, node):
        self.tray, self.dcgm, self.slurm = install_tray(node), Dcgm(node), Slurm(node)
        for number in (3, 2):
            self.tray.gpus.remove(number)
        del self.tray.gpus.addresses[2:]
        install_cuda(node, self.tray.gpus)
        Tool(node, "fio")
        share = self.tray.share
        node.configure(
            f"{share.table}[checks.all_reduce]\nmessage_mib = 1\n[checks.dcgm]\n"
            "[checks.disk]\nwarn_free_percent = 0\nmin_free_percent = 0\n"
            f"[checks.nvme_fio]\n{devices_key(self.tray.drives[:1])}\n"
            f"[checks.nvme_selftest]\n{devices_key(self.tray.drives[:1])}\npoll_seconds = 0.01\n"
            f'[checks.storage_bench]\ndata_dir = "{share.path}"\ntool = "fio"\nthreads = 1\nfile_mib = 4\n'
            '[checks.command]\ncommand = ["/bin/echo", "OK | time=1s size=1B used=1% count=1"]\nformat = "nagios"\n'
            f"{self.slurm.table}",
            agent="",
        )


def of_the_command(node):
    """Two lists, each with its file's stem. The first needs no command to work, so it comes first."""
    loaded = LoadedNode(node)
    with forked.commands(node) as healthctl:
        yield "command_line", _from_help(healthctl)
        yield "running_agent", _from_use(node, loaded, healthctl)


def _from_help(healthctl):
    listing = healthctl("--help").stdout
    found = {f"flag {flag}" for flag in _flags(listing)}
    for command in re.findall(r"^    ([a-z-]+)(?:  |$)", listing, re.MULTILINE):
        text = healthctl(command, "--help").stdout
        choices = ",".join(re.findall(r"\{([a-z,-]+)\}", text)).split(",")
        found |= {f"command {command} {choice}".strip() for choice in ["", *choices]}
        found |= {f"flag {command} {flag}" for flag in _flags(text)}
    reasons = json.loads(healthctl("explain", "--json").stdout)
    return found | _fields("explain", reasons) | {f"reason {r['code']}[{r['name']}]" for r in reasons}


def _flags(help_text):
    """From the list of options, and not from a description that mentions one."""
    entries = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    return re.findall(r"(?:^|, )(--?[a-z][a-z-]*)", ", ".join(entries))


def _from_use(node, loaded, healthctl):
    """Exit codes, JSON, routes, metrics, config keys and leases, from one node's burn-in and first fault."""
    found = set()

    def ask(label, *arguments, exit_code=True):
        done = healthctl(*arguments)
        found.update([f"exit {label}: {done.returncode}"] if exit_code else [])
        if "--json" in arguments and done.stdout:
            source = " ".join(word for word in arguments if word in (arguments[0], "--list", "--replay"))
            found.update(_fields(source, json.loads(done.stdout)))
        return done.stdout

    ask("a wrong flag", "status", "--no-such-flag")
    ask("gate with no agent", "gate", "prolog")
    node.serve()
    ask("gate that admits", "gate", "prolog", "--json")
    ask("check that passes", "check", "host", "--json")
    found |= {f"route GET {path}: {node.request(path, tcp=True)[0]}" for path in _GET}
    for path in ("/gate/prolog?job=1", "/v1/epilog?job=1"):
        found.add(f"route POST {path}: {node.request(path, 'POST')[0]}")
    for path in (f"/v1/{name}" for name in _POST):  # a GET does nothing, and is told what the route takes
        found.add(f"route POST {path}: a GET gives {node.request(path)[0]}")
    if node.request("/v1/history", "POST")[0] == 200:  # this one has gained a GET, so it is asked directly
        found.add("route POST /v1/history: a GET gives 405")

    loaded.tray.drives[1].set(percentage_used=104)
    results = node.root / "results"
    ask("burnin --list", "burnin", "--list", "--json")
    ask("burnin that warns", "burnin", "--skip", "all_reduce_ib", "--output", results, "--json")
    ask("report that lacks a node", "report", results, "--expect", "gpu002", "--json")

    healthctl("check", "hbm")  # waits for the probe that follows a burn-in, which the next check could join
    loaded.tray.break_memory(1)
    node.log_kernel("EDAC MC0: 1 UE memory read error on CPU_SrcID#0_MC#0_Chan#0_DIMM#0")
    ask("check that fails", "check", "hbm", "--json")
    ask("silence", "silence", "kernel", "--for", "1h", "--why", "a test", "--json")
    ask("gate that denies", "gate", "prolog", "--json")
    ask("status that fails", "status", "--json")
    ask("slurm sync", "slurm", "sync", "--json")
    ask("history", "history", "--json")
    ask("fleet", "fleet", f"127.0.0.1:{node.port}", "127.0.0.1:1", "--json")
    found.add(f"route GET /gate/prolog that denies: {node.request('/gate/prolog', tcp=True)[0]}")
    for path in ("/gate/prolog", "/v1/report"):
        found |= _fields(path, json.loads(node.request(path, headers={"Accept": "application/json"})[1]))
    found |= _series(node.request("/metrics")[1])

    ask("drill", "drill", "--for", "1h", "--json")
    snapshot = node.write("snapshot.json", ask("snapshot", "snapshot", "-o", "-"))
    found |= _fields("snapshot", json.loads(snapshot.read_text()))
    stricter = node.write("stricter.toml", "[checks.nvme]\nmax_percentage_used = 1\n")
    ask("replay of a missing file", "check", "--replay", snapshot, "/missing", "--config", stricter, "--json")
    ask("clear that leaves a fault", "clear", "hbm", "--why", "a test", "--json")
    ask("resume", "resume", "--json")
    ask("pause", "pause", "--for", "1h", "--json")
    real_procfs = node.write("real.toml", f'[paths]\nsocket = "{node.socket}"\n')
    ask("diagnose", "diagnose", os.getpid(), "--watch", "0.01", "--config", real_procfs, "--json")
    ask("doctor", "doctor", "--json", exit_code=False)
    ask("setup", "setup", "--root", node.root / "image", "--json")
    ask("config validate", "config", "validate", "--json")
    found |= _config_keys(json.loads(healthctl("config", "show", "--json").stdout))
    leases = (node.socket.parent / "leases").iterdir()
    # The name of a share's lease holds its path, and load.wanted is there only if a load was in the way.
    found |= {f"lease {file.name}" for file in leases if not file.name.startswith(("mount_", "load."))}
    return found


def _fields(source, value, path=""):
    found = {f"json {source} {path}"} if path and not path.endswith(("[]", "*")) else set()
    if isinstance(value, list):
        return found.union(*(_fields(source, item, f"{path}[]") for item in value))
    if isinstance(value, dict) and not path.endswith(_OPAQUE):
        for key, item in value.items():
            found |= _fields(source, item, f"{path}.{'*' if path.endswith(_KEYED_BY_DATA) else key}")
    return found


def _series(page):
    found = set()
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            found.add(f"metric {sample.name} is a {family.type}")
            found |= {f"metric {sample.name} has the label {label}" for label in sample.labels}
    return found


def _config_keys(shown):
    tables = {name: shown[name] for name in ("agent", "paths", "slurm")}
    tables |= {f"gates.{name}": table for name, table in shown["gates"].items()}
    tables |= {f"checks.{name}": table for name, table in shown["checks"].items()}
    return {f"config {name}.{key}" for name, table in tables.items() for key in table}


def of_the_package():
    """The plugin API, and what the built-in checks declare, whether or not a run shows it."""
    found = {f"config preset {file.stem}" for file in (REPOSITORY / "config/presets").glob("*.toml")}
    found |= {f"config checks.{alias} means {name}" for alias, name in ALIASES.items()}
    for name in built_in_types():
        found |= _settings(f"checks.{name}", msgspec.inspect.type_info(built_in(name).settings))
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("checks.") else ():
            values = value.values() if isinstance(value, dict) else [value]
            metrics = [each for each in values if isinstance(each, checks.Metric)]
            found |= {f"metric healthctl_{metric.name} is declared" for metric in metrics}
    for module in (checks, checks.testing):
        for name in module.__all__:
            found |= _api(f"{module.__name__}.{name}", getattr(module, name))
    bench = checks.testing.Bench(built_in("disk"))
    return found | {f"api checks.testing.Bench.{name}" for name in vars(bench)}


def _settings(path, kind):
    """Keys at any depth, and the words that a key takes."""
    found = {f"config {path} = {word}" for word in getattr(kind, "values", ())}
    for field in getattr(kind, "fields", ()):
        key = f"{path}.{field.encode_name}"
        found |= {f"config {key}"} | _settings(key, field.type)
    inner = [getattr(kind, name, None) for name in ("type", "item_type", "value_type")]
    return found.union(*(_settings(path, each) for each in [*inner, *getattr(kind, "types", ())] if each))


def _api(name, value):
    found = {f"api {name}"}
    if typing.get_origin(value) is typing.Literal:
        found |= {f"api {name} allows {word}" for word in typing.get_args(value)}
    elif inspect.isfunction(value):
        found |= _parameters(name, value)
    elif inspect.isclass(value) and not typing.get_origin(value):
        if typing.Protocol not in value.__bases__:
            found |= _parameters(name, value)
        for member, inside in inspect.getmembers(value):
            public = not (member.startswith("_") or member in (*dir(Exception), *dir(tuple)))
            if public or (member == "__call__" and inspect.isfunction(inside)):
                found |= _api(f"{name}.{member}", inside)
    return found


def _parameters(name, function):
    """A caller relies on each one's name and place, and on no more of them being required."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    found, required = set(), []
    for place, each in enumerate(parameters, 1):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            found.add(f"api {name}() takes {each.name} in place {place}")
        if each.kind != each.POSITIONAL_ONLY:
            found.add(f"api {name}() takes {'**' if each.kind == each.VAR_KEYWORD else ''}{each.name}")
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            required.append(each.name)
    return found | {f"api {name}(){_NEEDS}{' '.join(required) or 'nothing'}"}


def gone(released, found):
    """The released lines that no longer hold. A call may come to need less than it did."""
    needs = dict(line.split(_NEEDS) for line in found if _NEEDS in line)

    def holds(line):
        call, _, enough = line.partition(_NEEDS)
        return line in found or (call in needs and set(needs[call].split()) <= {*enough.split(), "nothing"})

    return [line for line in released if not holds(line)]
