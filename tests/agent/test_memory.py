import subprocess
import sys

IMPORTS = """
import sys
from agent import memory
memory.import_aiohttp_server()
import agent.daemon
print("aiohttp.client" in sys.modules)
from aiohttp import ClientSession, web
print(ClientSession.__name__, web.Server is agent.http.listeners.Server)
"""
HEAP = """
import psutil
from agent import memory
blocks = [bytearray(b"x" * 50_000) for _ in range(400)]
del blocks[:-1]  # the last keeps malloc from shrinking its heap
before = psutil.Process().memory_info().rss
memory.give_back()
print((before - psutil.Process().memory_info().rss) >> 20)
"""


def python(code):
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_http_client_is_loaded_only_for_whoever_asks():
    assert python(IMPORTS) == "False\nClientSession True\n"


def test_holes_in_the_heap_go_back_to_the_node():
    assert int(python(HEAP)) >= 10
