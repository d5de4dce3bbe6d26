import subprocess
import sys

HEAP = """
import psutil
from agent.engine import heap
blocks = [bytearray(b"x" * 50_000) for _ in range(400)]
del blocks[:-1]  # the last keeps malloc from shrinking its heap
before = psutil.Process().memory_info().rss
heap.give_back()
print((before - psutil.Process().memory_info().rss) >> 20)
"""


def python(code):
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_holes_in_the_heap_go_back_to_the_node():
    assert int(python(HEAP)) >= 10
