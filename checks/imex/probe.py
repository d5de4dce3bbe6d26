"""Asks nvidia-imex-ctl about the local daemon and the domain, on the systems that have one."""

from typing import Any, Literal

from msgspec import Struct

from checks import Context, Outcome
from checks.imex.domain import find_local, troubles
from checks.imex.host import Host, Where, inspect_host
from checks.imex.output import READY, parse_domain, parse_state
from checks.imex.settings import DEFAULT_CONFIG, Settings
from checks.readers.nvml import Gpus, observe_gpus, read_gpus
from checks.rules.gpus import in_rack_tray, readable

System = Literal["multi_node", "single_node", "no_fabric", "no_gpu", "unknown"]


class Observation(Struct):
    system: System = "unknown"  # looked up in auto mode only
    daemon: Outcome[Any] | None = None  # of -q
    domain: Outcome[Any] | None = None  # of -N, if the daemon is ready
    host: Outcome[Host] | None = None  # if those two leave a question open


async def probe(context: Context, settings: Settings) -> Observation:
    seen = Observation()
    if settings.mode == "auto":
        # A rack stays a rack, so a hung NVML need not use up this check's time.
        seen.system = _system(context.last(read_gpus) or {})
        if seen.system != "multi_node":
            seen.system = _system(await observe_gpus(context))
        if seen.system in ("single_node", "no_fabric", "no_gpu"):
            return seen

    config = [] if settings.config_path == DEFAULT_CONFIG else ["-c", settings.config_path]

    async def ask(option: str) -> Outcome[Any]:
        # Half of what is left, so that a tool that hangs leaves time to look at the host.
        timeout = min(settings.query_timeout_seconds, context.remaining() / 2)
        argv = [settings.ctl_path, option, *config]
        return await context.execute(argv, lease=f"imex{option}", timeout=timeout, keep_bytes=1 << 20)

    seen.daemon = await ask("-q")
    if is_ready(seen.daemon):
        # Text, since JSON does not mark the local node; and without -H, which waits for DNS.
        seen.domain = await ask("-N")
        domain = parse_domain(seen.domain.stdout)
        if domain is None or find_local(domain, ()) is not None or not troubles(domain, None):
            return seen
    seen.host = await context.call(
        inspect_host, Where(settings.config_path, context.paths.procfs), lease="imex-host"
    )
    return seen


def is_ready(daemon: Outcome[Any]) -> bool:
    return daemon.end == "done" and daemon.exit_code == 0 and parse_state(daemon.stdout) == READY


def _system(outcomes: Gpus) -> System:
    """A cluster UUID marks multi-node NVLink. A GPU has none until it has registered with the fabric."""
    if not outcomes:
        return "no_gpu"
    if any(gpu.fabric and gpu.fabric.cluster for gpu in readable(outcomes)):
        return "multi_node"
    gpus = readable({address: outcome for address, outcome in outcomes.items() if outcome.end == "done"})
    for gpu in gpus:
        if gpu.fabric.registered if gpu.fabric else "fabric" not in gpu.failures:
            return "no_fabric" if not gpu.fabric and in_rack_tray(gpu, gpus) else "single_node"
    # With its links off, a GPU in MIG mode may never register.
    return "no_fabric" if sum(bool(gpu.mig) for gpu in gpus) == len(outcomes) else "unknown"
