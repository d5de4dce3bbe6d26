class UsageError(Exception):
    """Something that the operator can put right. Its text is shown as it is, and the exit code is 3."""


class SlurmError(UsageError):
    """One of Slurm's commands failed or gave no answer."""


def error_text(error: Exception) -> str:
    """What went wrong, without the number and the path that an OSError adds."""
    return getattr(error, "strerror", None) or str(error)
