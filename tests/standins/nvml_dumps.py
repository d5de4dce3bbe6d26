"""Sets the stand-in for NVML from what nvidia-smi printed on a real machine.

gpus = load_dump(node, text)   # of nvidia-smi -q or -q -x, perhaps followed by nvlink -s
gpus = load_links(node, text)  # of nvidia-smi nvlink -s or topo -m

nvidia-smi prints values and not NVML's return codes, so whatever is no value, such as N/A, is unsupported.
"""

import re
from xml.etree import ElementTree

from checks.contract.subjects import pci_address
from tests.standins.nvml import DRIVER, Gpus, install_gpus

_RELEASES = (470, 535, 550, 570, 580)  # those that the stand-in tells apart
_WORDS = {"Enabled": 1, "Disabled": 0, "Yes": 1, "No": 0, "Active": 1, "Not Active": 0}
_REASONS = r"clocks_(event|throttle)_reasons/(clocks_\w+_reason_)?"
_COUNTERS = r"clocks_event_reasons_counters/(clocks_event_reasons_counters_)?"

# Each of the stand-in's keys, by the end of its path in the XML or in the text.
_NUMBERS = {
    "mig": r"mig_mode/current(_mig)?",
    "ecc": r"ecc_mode/current(_ecc)?",
    "c2c": r"c2c_mode",
    "reset_required": r"reset_status/reset_required",
    "drain_and_reset": r"reset_status/drain_and_reset_recommended",
    "pcie_generation": r"pcie_gen/current_link_gen|pcie_generation/current",
    "max_pcie_generation": r"pcie_gen/max_link_gen|pcie_generation/max",
    "pcie_width": r"current_link_width|link_width/current",
    "max_pcie_width": r"max_link_width|link_width/max",
    "pcie_replays": r"replay_counter|replays_since_reset",
    "performance_state": r"performance_state",
    "utilization_percent": r"utilization/gpu(_util)?",
    "temperature": r"/gpu_temp|/gpu_current_temp",
    "memory_temperature": r"/memory_temp|/memory_current_temp",
    "slowdown_temperature": r"gpu_temp_slow_threshold|gpu_slowdown_temp",
    "max_temperature": r"gpu_temp_max_gpu_threshold|gpu_max_operating_temp",
    "max_memory_temperature": r"gpu_temp_max_mem_threshold|memory_max_operating_temp",
    "temperature_margin": r"gpu_temp_tlimit|gpu_t_limit_temp",
    "slowdown_margin": r"gpu_temp_slow_tlimit_threshold|gpu_slowdown_t_limit_temp",
    "remapped_correctable": r"remapped_row_corr|remapped_rows/correctable_error",
    "remapped_uncorrectable": r"remapped_row_unc|remapped_rows/uncorrectable_error",
    "remap_pending": r"remapped_row_pending|remapped_rows/pending",
    "remap_failed": r"remapped_row_failure|remapping_failure_occurred",
    "banks_max": r"histogram[/_]max",
    "banks_none": r"histogram[/_]none",
    "sram_threshold_exceeded": r"sram_threshold_exceeded",
    "channel_repair_pending": r"channel_repair_pending",
    "tpc_repair_pending": r"tpc_repair_pending",
    "unrepairable": r"unrepairable_memory",
    "retirement_pending": r"retired_pages/pending_(retirement|page_blacklist|blacklist)",
    "retired_single_bit": r"single_bit_retirement/retired_count|retired_pages/single_bit_ecc",
    "retired_double_bit": r"double_bit_retirement/retired_count|retired_pages/double_bit_ecc",
    "clique": r"fabric/cliqueid",
}
_SUMS = {
    "corrected": r"^/ecc_errors/volatile/([sd]ram_correctable|single_bit/total)",
    "uncorrected": r"^/ecc_errors/volatile/([sd]ram_uncorrectable\w*|double_bit/total)",
    "uncorrected_lifetime": r"^/ecc_errors/aggregate/([sd]ram_uncorrectable\w*|double_bit/total)",
}
_THOUSANDFOLD = {
    "power_limit_milliwatts": r"^/(gpu_)?power_readings/(current|enforced)_power_limit",
    "software_thermal_ns": _COUNTERS + r"sw_therm(al)?_slowdown",
    "hardware_thermal_ns": _COUNTERS + r"hw_therm(al)?_slowdown",
    "power_brake_ns": _COUNTERS + r"hw_power_brak(e|ing)",
}
_EVENTS = {
    0x1: "(gpu_)?idle",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x20: "sw_thermal_slowdown",
    0x40: "(hw_slowdown/)?hw_thermal_slowdown",
    0x80: "(hw_slowdown/)?hw_power_brake_slowdown",
}
_RECOVERIES = {"None": 0, "Reset": 1, "Reboot": 2, "Drain P2P": 3, "Drain and Reset": 4}
_STATES = {"Not Started": 1, "In Progress": 2, "Completed": 3}
_SUMMARIES = {"Healthy": 1, "Unhealthy": 2, "Limited Capacity": 3}
_MASK = {"bandwidth": 0, "route_recovery_in_progress": 2, "route_unhealthy": 4, "access_timeout_recovery": 6}
_TRUTHS = {"True": 1, "Degraded": 1, "False": 2, "Full": 2}


def load_dump(node, text):
    """A GPU that is in a fabric, in a dump that does not list links, is given 18 that are up."""
    version, dumps = _from_xml(text) if text.lstrip().startswith("<") else _from_text(text)
    links = _links(text)
    addresses = [pci_address(_find(dump, "bus_id") or f"{n + 1:02x}:00.0") for n, dump in enumerate(dumps)]
    release = max(r for r in _RELEASES if r <= max(int((version or "0").split(".")[0]), _RELEASES[0]))
    gpus = Gpus(node, "h100", addresses, release)
    gpus.set(DRIVER, version=version)
    for number, dump in enumerate(dumps):
        readings = _readings(dump)
        readings["links"] = links[number] or None if links else "1" * 18 if readings["fabric_state"] else None
        gpus.replace(number, **readings)
    return gpus


def load_links(node, text):
    """Such a listing shows no fabric state, and the rest of each GPU is that of a healthy A100."""
    rows = re.findall(r"^GPU\d+\s+(.*)", text, re.MULTILINE)
    links = _links(text) or ["1" * sum(map(int, re.findall(r"\bNV(\d+)", row))) for row in rows]
    gpus = install_gpus(node, "a100", count=len(links))
    names = re.findall(r"^GPU \d+: (.*) \(UUID", text, re.MULTILINE)
    for number, states in enumerate(links):
        gpus.set(number, links=states, name=names[number] if names else "NVIDIA GPU")
    return gpus


def _links(text):
    return [
        "".join("0" if "inactive" in speed else "1" for speed in re.findall(r"Link \d+: (.*)", part))
        for part in re.split(r"^GPU \d+: .*", text, flags=re.MULTILINE)[1:]
    ]


def _from_xml(text):
    def leaves(element, path=""):
        for child in element:
            here = f"{path}/{child.tag.lower()}"
            if child.tag != "supported_clocks":
                yield from leaves(child, here) if len(child) else [(here, (child.text or "").strip())]

    root = ElementTree.fromstring(text.strip())
    return root.findtext("driver_version"), [dict(leaves(gpu)) for gpu in root.findall("gpu")]


def _from_text(text):
    dumps = []
    for part in re.split(r"^GPU [0-9A-F]+:[0-9A-F:.]+\s*$", text, flags=re.MULTILINE)[1:]:
        dump, above = {}, {}
        for indent, name, value in re.findall(r"^( +)(\S.*?)(?: +: (.*?))? *$", part, re.MULTILINE):
            above = {depth: word for depth, word in above.items() if depth < len(indent)}
            above[len(indent)] = re.sub(r"\W+", "_", name.lower())
            dump["/" + "/".join(above.values())] = value
        dumps.append(dump)
    return re.search(r"Driver Version +: (\S+)", text)[1], dumps


def _values(dump, pattern):
    path = re.compile(f"({pattern})$")
    return [value for key, value in dump.items() if path.search(key) and value != "N/A"]


def _find(dump, pattern):
    return next(iter(_values(dump, pattern)), None)


def _number(value):
    digits = re.fullmatch(r"P?(-?\d+)(\.\d+)?(x| \S+)?", value or "")
    return int(digits[1]) if digits else _WORDS.get(value)


def _readings(dump):
    readings = {key: _number(_find(dump, path)) for key, path in _NUMBERS.items()}
    for key, path in (_SUMS | _THOUSANDFOLD).items():
        numbers = [n for n in map(_number, _values(dump, path)) if n is not None]
        readings[key] = (sum(numbers) if key in _SUMS else 1000 * numbers[0]) if numbers else None
    events = {bit: _number(_find(dump, _REASONS + name)) for bit, name in _EVENTS.items()}
    mask = sum(_TRUTHS.get(_find(dump, f"health/{name}"), 0) << shift for name, shift in _MASK.items())
    configuration = {None: 0, "None": 1}.get(_find(dump, "health/incorrect_configuration"), 2)
    return readings | {
        "name": _find(dump, "^/product_name"),
        "uuid": _find(dump, "^/(gpu_)?uuid"),
        "serial": _find(dump, "^/serial(_number)?"),
        "pids": [],
        "clock_events": sum(bit for bit, on in events.items() if on)
        if set(events.values()) != {None}
        else None,
        "recovery_action": _RECOVERIES.get(_find(dump, "gpu_recovery_action")),
        "fabric_state": _STATES.get(_find(dump, "fabric/state")),
        "fabric_status": {None: 0, "Success": 0, "Not Supported": 3}.get(_find(dump, "fabric/status"), 999),
        "cluster": int(bool((_find(dump, "fabric/clusteruuid") or "").strip("0-"))),
        "health_summary": _SUMMARIES.get(_find(dump, "health/summary")),
        "health_mask": mask | configuration << 8,
    }
