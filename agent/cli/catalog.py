"""Every command, under its heading in the help and in the order shown."""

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
