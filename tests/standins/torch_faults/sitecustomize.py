"""On PYTHONPATH, this breaks one rank of a real PyTorch: TORCH_FAULT is `RANK STAGE FAULT`.

At TIMED, `slow` delays every all_reduce, and `spoils` changes what the rank adds to it.

For compute it is `RANK PRODUCT TYPE:WHICH`: one element is wrong in the nth product of that type, in `all`
of them, or in those of `fractions`. TYPE may be `any`.

In the folder TORCH_NOTES, each rank leaves `PID.pid`, and the broken one `struck`.
"""

import atexit
import gc
import os
import signal
import sys
import time
import types

# The function that a rank calls in each stage, and which call of it.
POINTS = {
    "DEVICE": ("open", 1),
    "PROCESS_GROUP": ("init_process_group", 1),
    "TENSOR": ("allocate", 1),
    "PRE_COLLECTIVE": ("reset", 1),
    "COLLECTIVE": ("all_reduce", 2),
    "TIMED": ("all_reduce", 4),  # later in COLLECTIVE, where the limit is that for a stall
    "VERIFICATION": ("read", 2),
    "TEARDOWN": ("destroy_process_group", 1),
}


def note(name):
    os.close(os.open(f"{os.environ['TORCH_NOTES']}/{name}", os.O_CREAT))


def strike():
    note("struck")
    if fault == "late":
        time.sleep(600)
    os.kill(os.getpid(), {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP}[fault])


def on_call(frame, event, argument):
    global calls
    name, nth = POINTS[stage]
    if frame.f_code.co_name == name and frame.f_code.co_filename.endswith(
        ("all_reduce/libtorch.py", "pytorch.py", "distributed_c10d.py")
    ):
        calls += 1
        ours = frame.f_code.co_filename.endswith("libtorch.py")
        if fault == "slow":
            time.sleep(0.4 * ours)
        elif (calls == nth and fault == "wrong") or (ours and fault == "spoils"):
            frame.f_locals["self"].buffers["result"][-1] += 1
        elif calls == nth and fault != "spoils":
            strike()


def miscalculate(backend):
    select, multiply = backend.select, backend.multiply
    kind, which = fault.split(":")

    def selecting(self, name):
        self.at_fault = kind in (name, "any")
        return select(self, name)

    def multiplying(self):
        global calls
        multiply(self)
        calls += self.at_fault
        if self.at_fault and (
            which in ("all", str(calls)) or (which == "fractions" and self._left[0, 0] % 1)
        ):
            self._product.view(self.torch.uint8)[-1, -self._product.element_size()] ^= 1

    backend.select, backend.multiply = selecting, multiplying


def on_event(event, arguments):
    global stage
    if event == "import" and arguments[0] == "torch" and stage == "PRODUCT":
        stage = "-"
        miscalculate(sys.modules["checks.compute.libtorch"].Torch)
    if event == "import" and arguments[0] == "torch" and stage == "IMPORT":
        strike()
    # Tracing would slow the import of PyTorch down, so it starts with the next stage.
    if event == "import" and arguments[0] == "torch" and stage in POINTS:
        rank = sys.modules["checks.ranks.inside.member"].Member
        enter = rank.enter
        rank.enter = lambda self, name: (enter(self, name), sys.settrace(on_call))


note(f"{os.getpid()}.pid")
victim, stage, fault = os.environ.get("TORCH_FAULT", "- - -").split()
calls = 0
if stage != "-":
    # Half of what importing PyTorch costs: collections, and the shape functions of its compiler.
    gc.disable()
    atexit.register(gc.freeze)
    sys.modules["torch._meta_registrations"] = types.ModuleType("torch._meta_registrations")
if victim in (os.environ["RANK"], "all"):
    if stage == "CHILD_EXIT":
        atexit.register(strike)
    sys.addaudithook(on_event)
