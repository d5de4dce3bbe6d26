import os
import platform
import sys

from benchmarks import commands, culprits, events, fleet, footprint, rules, scale

SUITES = {
    "commands": commands.whole_processes,
    "init": commands.slow_init,
    "events": events.to_closed_gate,
    "footprint": footprint.beside_node_exporter,
    "overshoot": events.overshoot,
    "storm": events.storm,
    "scale": scale.tenfold,
    "fleet": fleet.simulated_month,
    "culprits": culprits.in_288_nodes,
    "rules": rules.on_a_large_fleet,
}
USUAL = [name for name in SUITES if name != "rules"]  # that one measures Prometheus, and needs much memory

if unknown := set(sys.argv[1:]) - SUITES.keys():
    sys.exit(f"no suite {', '.join(unknown)}; there are: {', '.join(SUITES)}")
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
print("| Figure | Measured | Must reach | Goal | Verdict |\n| --- | --- | --- | --- | --- |")
figures = []
for name in sys.argv[1:] or USUAL:
    for figure in SUITES[name]():
        print(figure, flush=True)
        figures.append(figure)
print("\nFor docs/performance.md:\n\n| Figure | Measured |\n| --- | --- |")
print("\n".join(f"| {figure.name} | {figure.measured} |" for figure in figures))
sys.exit(any(figure.missed for figure in figures))
