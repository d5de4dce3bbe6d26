"""Shifts both clocks of every Python that has this folder on its path. See `set_clocks` in ../nodes.py."""

import os
import time

_wall, _uptime = time.time, time.monotonic
_wall_shift, _uptime_shift = map(float, os.environ["SHIFT_CLOCKS"].split())
time.time = lambda: _wall() + _wall_shift
time.monotonic = lambda: _uptime() + _uptime_shift
