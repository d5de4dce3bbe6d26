"""Running compute on a test's node, for the tests here and in the lab."""

QUICK = "seconds = 0.01\nmatrix_size = 48\n"


def run(node, settings="", *arguments):
    node.configure(f"[checks.compute]\n{'' if 'matrix_size' in settings else QUICK}{settings}")
    return node.check("compute", *arguments)


def named(result):
    """Each finding's reason, status and subject."""
    return [(finding["reason"], finding["status"], finding["subject"]) for finding in result["findings"]]
