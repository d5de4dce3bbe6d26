"""Running all_reduce on a test's node, for the tests here and the fault matrices of the lab."""

import re
from pathlib import Path

from tests.standins.cuda import install_cuda
from tests.standins.nvml import install_gpus

# Where in the stand-in libraries a rank is during each stage.
POINTS = {
    "IMPORT": ("load", 0),
    "DEVICE": ("cuInit", 0),
    "PROCESS_GROUP": ("ncclCommInitRank", 0),
    "TENSOR": ("cuMemAlloc_v2", 0),
    "PRE_COLLECTIVE": ("cuCtxSynchronize", 0),
    "COLLECTIVE": ("ncclAllReduce", 2),
    "VERIFICATION": ("cuMemcpyDtoH_v2", 2),
    "TEARDOWN": ("cuStreamDestroy_v2", 0),
    "CHILD_EXIT": ("unload", 0),
}


def gpu_node(node, count=4, **options):
    return install_cuda(node, install_gpus(node, count=count), **options)


def run(node, settings="", *arguments):
    """The check's JSON, for a message of 1 MiB unless `settings` says otherwise."""
    size = "" if "message_mib" in settings else "message_mib = 1\n"
    node.configure(f"[checks.all_reduce]\n{size}{settings}")
    return node.check("all_reduce", *arguments)


def only_finding(result, reason, status="fail"):
    assert [(f["reason"], f["status"]) for f in result["findings"]] == [(reason, status)], result
    return result["findings"][0]


def log_of(finding, rank):
    return Path(re.search(r"logs in (\S+)$", finding["detail"])[1], f"rank-{rank}.log").read_text()
