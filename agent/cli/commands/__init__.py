"""One module for each command, with `add_arguments(parser)` and `run(arguments) -> exit code`.

A module's docstring is its help: a summary line, any paragraphs, and `Examples:`, each a `# comment` line and
a command line. `healthctl --help` imports all the modules, so heavy imports go inside `run`.
"""

# Every command, under its heading in the help and in the order shown.
GROUPS = {
    "See how nodes are doing": ("status", "check", "gate", "fleet"),
    "Find out what went wrong": ("explain", "history", "diagnose", "snapshot"),
    "Repair and maintain a node": ("pause", "resume", "clear", "silence"),
    "Test new or repaired hardware": ("accept", "burnin", "collective", "report"),
    "Install and run the agent": (
        "setup",
        "init",
        "config",
        "serve",
        "doctor",
        "drill",
        "slurm",
        "completion",
    ),
}
NAMES = tuple(name for group in GROUPS.values() for name in group)
