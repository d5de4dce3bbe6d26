"""Runs in the guest: asks the gate over the socket and TCP, a line for each answer, until a file appears."""

import os
import socket
import sys
import threading
import time

WAYS = {
    "socket": (socket.AF_UNIX, "/run/healthctl/agent.sock", b"POST"),
    "tcp": (socket.AF_INET, ("127.0.0.1", 19400), b"GET"),
}


def ask(family, address, method):
    try:
        with socket.socket(family) as connection:
            connection.settimeout(300)
            connection.connect(address)
            connection.sendall(method + b" /gate/prolog HTTP/1.0\r\n\r\n")
            return connection.makefile("rb").read().partition(b"\r\n\r\n")[2].strip() or b"no reply"
    except OSError as error:
        return repr(error).encode()


def keep_asking(way):
    while True:
        last = os.path.exists(sys.argv[1])
        os.write(1, b"%s %s\n" % (way.encode(), ask(*WAYS[way])))
        if last:
            return
        time.sleep(0.2)


for name in WAYS:
    threading.Thread(target=keep_asking, args=[name]).start()
