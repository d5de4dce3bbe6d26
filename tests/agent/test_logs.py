import subprocess
import sys

WRITER = """
import logging, sys
from agent import logs
logs.start(logging.INFO)
for number in range(3000):
    logging.info("line %d %s", number, "x" * 200)
print("not held up", flush=True)
sys.stdin.readline()
logs.finish()
logging.info("the last")
logs.finish()
"""


def test_a_log_that_nobody_reads_holds_nothing_up_and_says_what_it_dropped():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(["timeout", "60", sys.executable, "-c", WRITER], text=True, **pipes) as writer:
        assert writer.stdout.readline() == "not held up\n"
        first = [writer.stderr.readline() for _ in range(900)]
        writer.stdin.close()
        lines = first + writer.stderr.readlines()
    assert "line 0 " in lines[0]
    assert any("lines were dropped, since nothing read this log" in line for line in lines)
    assert lines[-1].endswith("the last\n")
